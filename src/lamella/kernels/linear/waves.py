"""Large matmuls, cut so that cuBLAS takes its most frugal tiles.

cuBLAS picks the tile that leaves the fewest multiprocessors idle in the last wave. A card at its power limit loses
little to those, and up to 8% to a tile that moves more data. A part that is whole waves of the best tile gets that one.
"""

import math

import torch
from torch import Tensor

from lamella.kernels import backend
from lamella.kernels.operators import operator
from lamella.kernels.sizes import ceil_div

LONG, SHORT = 256, 128
# Cutting smaller matmuls makes no measurable difference, and costs the host a launch.
MIN_WAVES = 8


def whole_waves(length: int, across: int, device: torch.device) -> int:
    """How much of a matmul's longer side goes first."""
    if not backend.is_hopper(device):
        return length
    wave = backend.multiprocessors(device)
    tiles_across = ceil_div(across, SHORT)
    if length // LONG * tiles_across < MIN_WAVES * wave:
        return length
    step = LONG * wave // math.gcd(wave, tiles_across)
    return length // step * step or length


def multiply_in_waves(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for use inside an operator."""
    out = x.new_empty(len(x), len(weight))
    cut = whole_waves(max(out.shape), min(out.shape), x.device)
    if cut == max(out.shape):
        return torch.mm(x, weight.T, out=out)
    for part in (slice(cut), slice(cut, None)):
        if len(x) >= len(weight):
            torch.mm(x[part], weight.T, out=out[part])
        else:
            torch.mm(x, weight[part].T, out=out[:, part])
    return out


@operator(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]))
def linear_in_waves(x: Tensor, weight: Tensor) -> Tensor:
    return multiply_in_waves(x, weight)
