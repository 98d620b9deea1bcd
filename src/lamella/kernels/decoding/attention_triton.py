# mypy: allow-untyped-defs
"""Split-KV attention. A program takes the queries of one key/value head through a stretch of one sequence's cache.

Few sequences would leave most of the GPU idle, so each is then split, and a second kernel joins the splits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamella.kernels import backend
from lamella.kernels.scores_triton import LOG2_E, scale_and_cap
from lamella.kernels.sizes import ceil_div, next_power_of_2
from lamella.kernels.tiles_triton import dot, padded_width

HEADS = tl.constexpr(16)  # The fewest rows that a matmul takes.
MAX_SPLITS = tl.constexpr(32)
TILE_BYTES = 16 << 10


@triton.jit
def _columns(rows, inside, FIRST: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    """`COUNT` columns of the rows that start at the pointers `rows`, padded with zeros."""
    column = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(rows[:, None] + column, inside[:, None] & (column < WIDTH), 0.0)


@triton.jit
def _new_token(source, target, stores, FIRST: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    column = FIRST + tl.arange(0, COUNT)
    x = tl.load(source + column, column < WIDTH, 0.0)
    tl.store(target + column, x, (column < WIDTH) & stores)
    return x.to(tl.float32)[None, :]


@triton.jit
def _in_base_two(scores, scale, soft_cap):
    return scale_and_cap(scores, scale, soft_cap)[0] * LOG2_E


@triton.jit(do_not_specialize=["size"])
def attend_to_cache(
    q, k, v, keys, values, positions, sinks, out, log_sums, size, scale, soft_cap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, VALUE_STRIDE: tl.constexpr,
    MAIN: tl.constexpr, REST: tl.constexpr, PADDED_VALUE: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """A key is taken as `MAIN` columns and `REST` more, since latent attention's 576 would be padded to 1,024."""
    pair, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    member = tl.program_id(2) * HEADS + tl.arange(0, HEADS)
    head, is_head = pair * GROUP + member, member < GROUP
    position = tl.load(positions + pair // KV_HEADS).to(tl.int32)
    newest, filled = position % size, tl.minimum(position, size)
    keys += pair * size * KEY
    values += pair * size * VALUE_STRIDE

    # The new token starts the first split's softmax. No program reads its place in the cache, so one can write it.
    stores = (split == 0) & (tl.program_id(2) == 0)
    queries = _columns(q + head * KEY, is_head, 0, MAIN, KEY)
    own = tl.sum(queries.to(tl.float32) * _new_token(k + pair * KEY, keys + newest * KEY, stores, 0, MAIN, KEY), 1)
    if REST:
        rest = _columns(q + head * KEY, is_head, MAIN, REST, KEY)
        own += tl.sum(rest.to(tl.float32) * _new_token(k + pair * KEY, keys + newest * KEY, stores, MAIN, REST, KEY), 1)
    value = _new_token(v + pair * VALUE, values + newest * VALUE_STRIDE, stores, 0, PADDED_VALUE, VALUE)
    own = _in_base_two(own, scale, soft_cap)
    top, total = own, tl.zeros_like(own)
    if sinks is not None:
        sink = tl.load(sinks + head % (KV_HEADS * GROUP)).to(tl.float32) * LOG2_E
        top = tl.maximum(own, sink)
        total = tl.where(split == 0, tl.exp2(sink - top), 0.0)
    share = tl.where(split == 0, tl.exp2(own - top), 0.0)
    total += share
    summed = share[:, None] * value

    stretch = tl.cdiv(filled, splits * TOKENS) * TOKENS
    for start in range(split * stretch, tl.minimum(split * stretch + stretch, filled), TOKENS):
        token = start + tl.arange(0, TOKENS)
        visible = (token < filled) & (token != newest)
        scores = dot(queries, _columns(keys + token * KEY, visible, 0, MAIN, KEY).T)
        if REST:
            scores = dot(rest, _columns(keys + token * KEY, visible, MAIN, REST, KEY).T, scores)
        scores = tl.where(visible[None, :], _in_base_two(scores, scale, soft_cap), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        tile = _columns(values + token * VALUE_STRIDE, visible, 0, PADDED_VALUE, VALUE)
        summed = dot(weights, tile, summed * kept[:, None])
        top, total = new_top, total * kept + tl.sum(weights, 1)

    row, column = head * splits + split, tl.arange(0, PADDED_VALUE)[None, :]
    divisor = tl.where(total == 0, 1.0, total)  # A split may be empty.
    tl.store(out + row[:, None] * VALUE + column, summed / divisor[:, None], is_head[:, None] & (column < VALUE))
    if log_sums is not None:
        tl.store(log_sums + row, tl.where(total == 0, -float("inf"), top + tl.log2(divisor)), is_head)


@triton.jit(do_not_specialize=["splits"])
def join_splits(parts, log_sums, out, splits, VALUE: tl.constexpr, PADDED_VALUE: tl.constexpr):
    head, split, column = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_VALUE)
    sums = tl.load(log_sums + head * splits + split, split < splits, -float("inf"))
    weights = tl.exp2(sums - tl.max(sums, 0))
    found = _columns(parts + (head * splits + split) * VALUE, split < splits, 0, PADDED_VALUE, VALUE)
    tl.store(out + head * VALUE + column, tl.sum(found * weights[:, None], 0) / tl.sum(weights, 0), column < VALUE)


def attend(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, positions: Tensor,
    scale: float, soft_cap: float | None, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    (rows, heads, key), (_, kv_heads, size, value) = q.shape, values.shape
    main = max(16, next_power_of_2(key + 1) // 2)
    rest, padded = padded_width(key - main) if key > main else 0, padded_width(value)
    token_bytes = (main + rest + padded) * q.itemsize
    tokens = min(max(next_power_of_2(TILE_BYTES // token_bytes), 16), 64)

    blocks = ceil_div(heads // kv_heads, HEADS.value)
    processors = backend.multiprocessors(q.device)
    splits = min(ceil_div(2 * processors, rows * kv_heads * blocks), ceil_div(size, tokens), MAX_SPLITS.value)
    out = q.new_empty(rows, heads, value)
    parts = out if splits == 1 else q.new_empty(rows, heads, splits, value, dtype=torch.float32)
    log_sums = None if splits == 1 else parts.new_empty(rows, heads, splits)
    attend_to_cache[(rows * kv_heads, splits, blocks)](
        q, k, v, keys, values, positions, sinks, parts, log_sums, size, scale, soft_cap,
        kv_heads, heads // kv_heads, key, value, values.stride(2), main, rest, padded, tokens,
        num_warps=4, num_stages=min(max(3 * TILE_BYTES * 3 // 2 // (tokens * token_bytes), 1), 3),
    )  # fmt: skip
    if splits > 1:
        join_splits[(rows * heads,)](parts, log_sums, out, splits, value, padded)
    return out
