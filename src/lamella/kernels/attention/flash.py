"""Attention over packed documents: its arguments, the choice of a kernel, and the operators."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamella.errors import UserError
from lamella.kernels import spmd_rules
from lamella.kernels.attention import reference
from lamella.kernels.attention.reference import Settings
from lamella.kernels.attention.tilings import has_tilings, plan_scratch, suits_gluon
from lamella.kernels.backend import current_backend, has_tensor_cores, is_hopper, wants_triton
from lamella.kernels.operators import (
    autocast,
    check_floats,
    check_positions,
    check_positive,
    check_vector,
    dense_positions,
    operator,
    refuse_second_derivative,
)
from lamella.spmd import with_rule

# The widest head of PyTorch's flash kernel.
MAX_FLASH_DIM = 256
# The widths of keys and values at which cuDNN beats our plain Triton kernels on Hopper, on long unpacked rows.
CUDNN_WIDTHS = ((96, 96), (128, 128), (192, 128), (256, 256))


@with_rule(spmd_rules.attention)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor | None = None,
    window: int | None = None,
    *,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    causal: bool = True,
) -> Tensor:
    """Attention of q `[rows, length, heads, head_dim]` over k `[rows, length, kv_heads, head_dim]` and v.

    v is like k, but may have another width, which is then the result's. A document starts wherever `positions`
    `[rows, length]` is 0, and no token sees another document; without them each row is one. A token sees those that are
    less than `window` away: itself and those before it, and with `causal=False` those after it too.

    The scores are `scale * q @ k.T`, by default with `head_dim ** -0.5`. `soft_cap` makes them
    `soft_cap * tanh(scores / soft_cap)`. `sinks` `[heads]` is one more score in each softmax, whose value is zero.
    """
    q, k, v = autocast(q), autocast(k), autocast(v)
    _check(q, k, v, positions, window)
    check_vector("attention", "sinks", sinks, q.shape[2], q)
    check_positive("attention", scale=scale, soft_cap=soft_cap)
    if window is not None and window >= q.shape[1]:
        window = None
    settings = Settings(window, scale, soft_cap, causal)
    plain = soft_cap is None and sinks is None and causal
    if plain and positions is None and window is None and _library_is_faster(q, v):
        return _library(q, k, v, settings)
    if wants_triton(q) and has_tilings(q, v) and q.numel() > 0:
        return Attention.apply(q, k, v, dense_positions(positions, q), sinks, window, scale, soft_cap, causal)
    return reference.attention(q, k, v, positions, sinks, settings)


def _check(q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None, window: int | None) -> None:
    alike = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and q.shape[:2] == k.shape[:2]
    if not alike or q.shape[3] != k.shape[3] or 0 in (*k.shape[2:], v.shape[3]) or q.shape[2] % k.shape[2]:
        raise UserError(
            "attention needs q as [rows, length, heads, head_dim], k as [rows, length, kv_heads, head_dim] and v as "
            "[rows, length, kv_heads, value_dim], where kv_heads divides heads, "
            f"not {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}."
        )
    check_floats("attention", q=q, k=k, v=v)
    check_positions("attention", positions, q)
    if window is not None and window < 1:
        raise UserError(
            f"An attention window holds at least the token itself, so {window} is too small; None is no window."
        )


def _library_is_faster(q: Tensor, v: Tensor) -> bool:
    """Whether PyTorch's kernels beat ours on unpacked rows."""
    if not q.is_cuda or current_backend() != "auto" or q.dtype not in (torch.bfloat16, torch.float16):
        return False
    if torch.are_deterministic_algorithms_enabled():
        return False
    if is_hopper(q.device):
        if q.numel() > 0 and q.shape[3] % 128 == 0 and suits_gluon(q, v) and plan_scratch(q, v, None) is not None:
            return False
        known = any(q.shape[3] == keys and v.shape[3] == values for keys, values in CUDNN_WIDTHS)
        return known and q.shape[1] > 2048 and q.shape[0] > 0
    return q.shape[3] == v.shape[3]


def _library(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
    if not has_tensor_cores(q.device) or q.shape[3] > MAX_FLASH_DIM:
        return reference.attention(q, k, v, None, None, settings)
    q, k, v = (x.contiguous().transpose(1, 2) for x in (q, k, v))
    if is_hopper(q.device):
        # Called by name, because scaled_dot_product_attention picks by global flags and may settle on a slower kernel.
        out = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True, scale=settings.scale)[
            0
        ]
    else:
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=settings.scale, enable_gqa=True)
    return out.transpose(1, 2)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor | None,
        sinks: Tensor | None,
        window: int | None,
        scale: float | None,
        soft_cap: float | None,
        causal: bool,
    ) -> Tensor:
        ctx.settings = (window, scale, soft_cap, causal)
        out, lse, bounds = _attention(q, k, v, positions, sinks, *ctx.settings)
        ctx.save_for_backward(q, k, v, sinks, out, lse, bounds)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("attention")
        dq, dk, dv, *grad_sinks = _attention_backward(grad, *ctx.saved_tensors, *ctx.settings)
        return dq, dk, dv, None, grad_sinks[0] if grad_sinks else None, *[None] * 4


def _new_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows, length, heads, _head_dim = q.shape
    lse = q.new_empty((rows, heads, length), dtype=torch.float32)
    return q.new_empty(rows, length, heads, v.shape[3]), lse, q.new_empty((rows, 2, length), dtype=torch.int32)


def _new_gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v, sinks) if x is not None]


@operator(_new_outputs)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor | None,
    sinks: Tensor | None,
    window: int | None,
    scale: float | None,
    soft_cap: float | None,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    from lamella.kernels.attention import flash_triton

    outputs = _new_outputs(q, k, v)
    sinks = None if sinks is None else sinks.contiguous()
    flash_triton.forward((q, k, v), positions, sinks, outputs, Settings(window, scale, soft_cap, causal))
    return outputs


@operator(_new_gradients)
def _attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor,
    bounds: Tensor,
    window: int | None,
    scale: float | None,
    soft_cap: float | None,
    causal: bool,
) -> list[Tensor]:
    from lamella.kernels.attention import flash_triton

    gradients = _new_gradients(grad, q, k, v, None)
    settings = Settings(window, scale, soft_cap, causal)
    means = flash_triton.backward(grad, (q, k, v), (out, lse, bounds), tuple(gradients), settings)
    if sinks is not None:
        probabilities = torch.exp2(sinks.float()[:, None] * math.log2(math.e) - lse)
        gradients.append((probabilities * means).sum((0, 2)).neg_().to(sinks.dtype))
    return gradients
