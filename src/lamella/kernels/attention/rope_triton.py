# mypy: allow-untyped-defs
"""Triton kernels that split a fused QKV projection, with QK norm and rotary embedding.

The fused tensor is a list of slots, each one head of one token. A program takes consecutive slots, whichever of q, k
and v they belong to, as two tiles `[SLOTS, head_dim / 2]`: the halves that the rotation mixes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamella.kernels.partial_sums_triton import TALL, add_partial_sums
from lamella.kernels.sizes import ceil_div, next_power_of_2

# Elements in half a tile, and warps.
TILE, WARPS = 1024, 4
# With QK norm, a program of the backward pass takes this many tiles, so that there are few partial sums to add up.
NORM_TILES = 8


@triton.jit
def _locate(tile, slots, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HALF: tl.constexpr, SLOTS: tl.constexpr):
    """Offsets in the fused tensor, the token, offsets in q, k or v, and which of those it is: below 0, 0 or 1."""
    slot = tile.to(tl.int64) * SLOTS + tl.arange(0, SLOTS)[:, None]
    column = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    kv_head = slot // (GROUP + 2)
    member = (slot - kv_head * (GROUP + 2)).to(tl.int32)
    kind = member - GROUP
    head = tl.where(kind < 0, kv_head * GROUP + member, kv_head)
    inside = (slot < slots) & (column < HALF)
    return slot * (2 * HALF) + column, kv_head // KV_HEADS, head * (2 * HALF) + column, kind, inside


@triton.jit
def _load_halves(pointers, inside, HALF: tl.constexpr):
    return tl.load(pointers, inside, 0.0).to(tl.float32), tl.load(pointers + HALF, inside, 0.0).to(tl.float32)


@triton.jit
def _load_table(table, token, table_tokens, inside, HALF: tl.constexpr, TABLE: tl.constexpr):
    """The factors of both halves. One row of the table may serve all rows, and one half both halves."""
    row = token.to(tl.int32) % table_tokens
    pointers = table + row.to(tl.int64) * TABLE + tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    low = tl.load(pointers, inside, 0.0).to(tl.float32)
    return low, low if TABLE == HALF else tl.load(pointers + HALF, inside, 0.0).to(tl.float32)


@triton.jit
def _gather(q, k, v, offsets, kind, inside):
    values = tl.load(q + offsets, inside & (kind < 0), 0.0)
    values = tl.where(kind == 0, tl.load(k + offsets, inside & (kind == 0), 0.0), values)
    return tl.where(kind == 1, tl.load(v + offsets, inside & (kind == 1), 0.0), values).to(tl.float32)


@triton.jit
def _scatter(q, k, v, offsets, kind, inside, values):
    tl.store(q + offsets, values, inside & (kind < 0))
    tl.store(k + offsets, values, inside & (kind == 0))
    tl.store(v + offsets, values, inside & (kind == 1))


@triton.jit
def _norm_weights(q_weight, k_weight, kind, HALF: tl.constexpr):
    # A whole tile of weights is laid out as the heads are. One long row would have to move between threads.
    column, kind = tl.broadcast(tl.arange(0, triton.next_power_of_2(HALF))[None, :], kind)
    q_low, q_high = _load_halves(q_weight + column, column < HALF, HALF)
    k_low, k_high = _load_halves(k_weight + column, column < HALF, HALF)
    return tl.where(kind < 0, q_low, k_low), tl.where(kind < 0, q_high, k_high)


@triton.jit
def _inverse_rms(low, high, eps, HALF: tl.constexpr):
    return tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)


@triton.jit(do_not_specialize=["slots", "table_tokens"])
def rope_forward(
    qkv, cos, sin, q_weight, k_weight, q, k, v, eps, slots: tl.int64, table_tokens,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HALF: tl.constexpr, SLOTS: tl.constexpr, TABLE: tl.constexpr,
):  # fmt: skip
    fused, token, split, kind, inside = _locate(tl.program_id(0), slots, KV_HEADS, GROUP, HALF, SLOTS)
    x_low, x_high = _load_halves(qkv + fused, inside, HALF)
    c_low, c_high = _load_table(cos, token, table_tokens, inside, HALF, TABLE)
    s_low, s_high = _load_table(sin, token, table_tokens, inside, HALF, TABLE)
    low, high = x_low, x_high
    if q_weight is not None:
        w_low, w_high = _norm_weights(q_weight, k_weight, kind, HALF)
        scale = _inverse_rms(low, high, eps, HALF)
        low, high = low * scale * w_low, high * scale * w_high
    _scatter(q, k, v, split, kind, inside, tl.where(kind == 1, x_low, low * c_low - high * s_low))
    _scatter(q, k, v, split + HALF, kind, inside, tl.where(kind == 1, x_high, high * c_high + low * s_high))


@triton.jit(do_not_specialize=["slots", "table_tokens"])
def rope_backward(
    dq, dk, dv, cos, sin, qkv, q_weight, k_weight, grad_qkv, weight_sums, eps, slots: tl.int64, table_tokens,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HALF: tl.constexpr, SLOTS: tl.constexpr, TABLE: tl.constexpr,
    TILES: tl.constexpr,
):  # fmt: skip
    q_low = tl.zeros((SLOTS, triton.next_power_of_2(HALF)), tl.float32)
    q_high, k_low, k_high = q_low, q_low, q_low
    for step in range(TILES):
        tile = tl.program_id(0) * TILES + step
        fused, token, split, kind, inside = _locate(tile, slots, KV_HEADS, GROUP, HALF, SLOTS)
        g_low, g_high = _gather(dq, dk, dv, split, kind, inside), _gather(dq, dk, dv, split + HALF, kind, inside)
        c_low, c_high = _load_table(cos, token, table_tokens, inside, HALF, TABLE)
        s_low, s_high = _load_table(sin, token, table_tokens, inside, HALF, TABLE)
        low, high = g_low * c_low + g_high * s_high, g_high * c_high - g_low * s_low
        if q_weight is not None:
            x_low, x_high = _load_halves(qkv + fused, inside & (kind < 1), HALF)
            scale = tl.where(inside, _inverse_rms(x_low, x_high, eps, HALF), 0.0)
            x_low, x_high = x_low * scale, x_high * scale
            q_low += tl.where(kind < 0, low * x_low, 0.0)
            q_high += tl.where(kind < 0, high * x_high, 0.0)
            k_low += tl.where(kind == 0, low * x_low, 0.0)
            k_high += tl.where(kind == 0, high * x_high, 0.0)
            w_low, w_high = _norm_weights(q_weight, k_weight, kind, HALF)
            low, high = low * w_low, high * w_high
            along = tl.sum(low * x_low + high * x_high, 1, keep_dims=True) / (2 * HALF)
            low, high = (low - along * x_low) * scale, (high - along * x_high) * scale
        tl.store(grad_qkv + fused, tl.where(kind == 1, g_low, low), inside)
        tl.store(grad_qkv + fused + HALF, tl.where(kind == 1, g_high, high), inside)
    if q_weight is not None:
        column = tl.arange(0, triton.next_power_of_2(HALF))
        sums = weight_sums + tl.program_id(0).to(tl.int64) * (4 * HALF) + column
        for part in tl.static_range(4):
            tl.store(sums + part * HALF, tl.sum((q_low, q_high, k_low, k_high)[part], 0), column < HALF)


def _layout(qkv: Tensor, cos: Tensor) -> dict[str, int]:
    *_, kv_heads, members, head_dim = qkv.shape
    return {
        "slots": qkv.numel() // head_dim,
        "table_tokens": cos.shape[0] * cos.shape[1],
        "TABLE": cos.shape[2],
        "KV_HEADS": kv_heads,
        "GROUP": members - 2,
        "HALF": head_dim // 2,
        "SLOTS": max(1, TILE // next_power_of_2(head_dim // 2)),
        "num_warps": WARPS,
    }


def forward(
    qkv: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, eps: float, *split: Tensor
) -> None:
    layout = _layout(qkv, cos)
    rope_forward[(ceil_div(layout["slots"], layout["SLOTS"]),)](
        qkv, cos, sin, q_weight, k_weight, *split, eps, **layout
    )


def backward(
    grads: tuple[Tensor, ...], cos: Tensor, sin: Tensor, norm: list[Tensor], eps: float, out: Tensor
) -> list[Tensor]:
    """Fill `out` with the fused gradient. `norm` is empty, or qkv and the two weights, whose gradients are returned."""
    layout = _layout(out, cos)
    tiles = NORM_TILES if norm else 1
    programs = ceil_div(layout["slots"], layout["SLOTS"] * tiles)
    sums = out.new_empty((programs, 2, out.shape[-1]), dtype=torch.float32) if norm else None
    rope_backward[(programs,)](*grads, cos, sin, *(norm or (None,) * 3), out, sums, eps, TILES=tiles, **layout)
    if sums is None:
        return []
    totals = add_partial_sums(sums, torch.float32, TALL)
    return [total.to(weight.dtype, copy=True) for total, weight in zip(totals, norm[1:], strict=True)]
