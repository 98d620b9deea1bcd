"""Splitting a fused QKV projection, with QK norm and rotary embedding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamella.errors import UserError
from lamella.kernels import spmd_rules
from lamella.kernels.backend import wants_triton
from lamella.kernels.operators import check_floats, operator, refuse_second_derivative, widen
from lamella.spmd import with_rule


@with_rule(spmd_rules.split_rope)
def split_rope(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split `qkv` into q, k and v `[rows, length, heads, head_dim]`, and rotate q and k.

    `qkv` is `[rows, length, kv_heads, group + 2, head_dim]`: for each key/value head its queries, its key, its value.
    `cos` and `sin` are `[rows or 1, length, head_dim / 2]`; element i turns with element i + head_dim / 2. Given the
    two weights `[head_dim]`, each head of q and k passes through RMSNorm first.
    """
    _check(qkv, cos, sin, q_weight, k_weight)
    # The kernel takes the angles as constants; learned ones need autograd.
    if wants_triton(qkv) and not (cos.requires_grad or sin.requires_grad):
        cos, sin = (x.float().expand(max(len(cos), len(sin)), -1, -1).contiguous() for x in (cos, sin))
        return SplitRope.apply(qkv.contiguous(), cos, sin, q_weight, k_weight, eps)
    q, k, v = qkv.split([qkv.shape[3] - 2, 1, 1], dim=3)
    q, k = rotate(q.flatten(2, 3), cos, sin, q_weight, eps), rotate(k.squeeze(3), cos, sin, k_weight, eps)
    # A view would keep all of qkv alive until the backward pass.
    return q, k, v.squeeze(3).contiguous()


def _check(qkv: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None) -> None:
    if qkv.ndim != 5 or qkv.shape[3] < 3 or qkv.shape[4] % 2 or qkv.shape[2] == 0 or qkv.shape[4] == 0:
        raise UserError(
            "split_rope needs qkv as [rows, length, kv_heads, group + 2, head_dim] with an even head_dim, "
            f"not {tuple(qkv.shape)}."
        )
    check_floats("split_rope", qkv=qkv)
    rows, length, _, _, head_dim = qkv.shape
    for x in (cos, sin):
        if x.shape[1:] != (length, head_dim // 2) or (x.shape[0] != rows and x.shape[0] != 1):
            raise UserError(
                f"split_rope needs cos and sin of shape {(rows, length, head_dim // 2)}, not {tuple(x.shape)}."
            )
    if (q_weight is None) != (k_weight is None) or any(
        w is not None and w.shape != (head_dim,) for w in (q_weight, k_weight)
    ):
        raise UserError(f"split_rope needs both q_weight and k_weight, each of shape ({head_dim},), or neither.")


def rotate(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """RoPE on `[rows, length, heads, head_dim]` in plain PyTorch, after RMSNorm if there is a `weight`."""
    wide = widen(x)
    if weight is not None:
        wide = F.rms_norm(wide, weight.shape, weight.to(wide.dtype), eps)
    low, high = wide.chunk(2, dim=-1)
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


class SplitRope(torch.autograd.Function):
    """It also takes `cos` and `sin` as transformers makes them: in any dtype, and as wide as a head."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        norm = [] if q_weight is None or k_weight is None else [qkv, q_weight, k_weight]
        ctx.save_for_backward(cos, sin, *norm)
        ctx.eps = eps
        return _split_rope(qkv, cos, sin, q_weight, k_weight, eps)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("split_rope")
        cos, sin, *norm = ctx.saved_tensors
        grad_qkv, *grad_weights = _split_rope_backward(
            dq.contiguous(), dk.contiguous(), dv.contiguous(), cos, sin, norm, ctx.eps
        )
        return grad_qkv, None, None, *(grad_weights if norm else [None, None]), None


def _new_split(qkv: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows, length, kv_heads, members, head_dim = qkv.shape
    q, k, v = (qkv.new_empty(rows, length, kv_heads * count, head_dim) for count in (members - 2, 1, 1))
    return q, k, v


def _new_fused(q: Tensor, k: Tensor) -> Tensor:
    rows, length, kv_heads, head_dim = k.shape
    return q.new_empty(rows, length, kv_heads, q.shape[2] // kv_heads + 2, head_dim)


@operator(_new_split)
def _split_rope(
    qkv: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    from lamella.kernels.attention import rope_triton

    split = _new_split(qkv)
    q_weight, k_weight = (None if weight is None else weight.contiguous() for weight in (q_weight, k_weight))
    rope_triton.forward(qkv, cos, sin, q_weight, k_weight, eps, *split)
    return split


@operator(lambda dq, dk, dv, cos, sin, norm, eps: [_new_fused(dq, dk), *(w.new_empty(w.shape) for w in norm[1:])])
def _split_rope_backward(
    dq: Tensor, dk: Tensor, dv: Tensor, cos: Tensor, sin: Tensor, norm: list[Tensor], eps: float
) -> list[Tensor]:
    from lamella.kernels.attention import rope_triton

    grad_qkv = _new_fused(dq, dk)
    return [grad_qkv, *rope_triton.backward((dq, dk, dv), cos, sin, [x.contiguous() for x in norm], eps, grad_qkv)]
