"""A residual sum and its RMS norm in one launch. In a decoding step a launch costs more than the work that it does."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lamella.kernels.backend import wants_triton


def add_and_norm(
    x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`x + branch`, and the norm of that sum once it is rounded, with a gain of `weight + offset`."""
    if not wants_triton(x):
        x = x if branch is None else x + branch
        return x, F.rms_norm(x, weight.shape, weight + offset if offset else weight, eps)
    from lamella.kernels.residual_norm_triton import LATENCY, forward

    with torch.cuda.device_of(x):
        *total, normed = forward(x, branch, None, weight, eps, offset, LATENCY)
    return total[0] if total else x, normed
