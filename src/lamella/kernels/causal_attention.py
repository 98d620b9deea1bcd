"""Causal attention over packed documents."""

import torch
import torch.nn.functional as F
from torch import Tensor


def attention(q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None = None, window: int | None = None) -> Tensor:
    length = q.shape[1]
    mask = None
    if positions is not None or (window is not None and window < length):
        index = torch.arange(length, device=q.device)
        first = torch.zeros_like(index)[None] if positions is None else (index * (positions == 0)).cummax(1).values
        if window is not None:
            first = torch.maximum(first, index - window + 1)
        mask = ((index >= first[..., None]) & (index <= index[:, None])).unsqueeze(1)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True).transpose(1, 2)
