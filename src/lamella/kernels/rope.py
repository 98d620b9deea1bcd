"""Splitting a fused QKV product, with QK norm and rotary embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if weight is not None:
        wide = F.rms_norm(wide, weight.shape, weight.to(wide.dtype), eps)
    low, high = wide.chunk(2, dim=-1)
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


def split_rope(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.split([qkv.shape[3] - 2, 1, 1], dim=3)
    return (
        _rotate(q.flatten(2, 3), cos, sin, q_weight, eps),
        _rotate(k.squeeze(3), cos, sin, k_weight, eps),
        v.squeeze(3),
    )
