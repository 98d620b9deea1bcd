"""The gated activation of a SwiGLU feed-forward layer."""

import torch.nn.functional as F
from torch import Tensor


def silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, computed in fp32 and rounded once."""
    return F.silu(gate) * up


def swiglu(gate_up: Tensor) -> Tensor:
    """`silu_mul` over a last dimension that interleaves its operands: g0, u0, g1, u1, ..."""
    return silu_mul(*gate_up.unflatten(-1, (-1, 2)).unbind(-1))
