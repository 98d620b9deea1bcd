# mypy: allow-untyped-defs
"""A program takes one token."""

import triton
import triton.language as tl
from torch import Tensor

from lamella.kernels.sizes import next_power_of_2


@triton.jit
def add_and_norm_row(x, branch, weight, total, normed, eps, offset, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    column = tl.arange(0, PADDED)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    row, scale = tl.load(x + at, inside, 0.0), tl.load(weight + column, inside, 0.0)
    if branch is not None:
        row = (row.to(tl.float32) + tl.load(branch + at, inside, 0.0).to(tl.float32)).to(row.dtype)
        tl.store(total + at, row, inside)
    wide = row.to(tl.float32)
    tl.store(
        normed + at, wide * tl.rsqrt(tl.sum(wide * wide, 0) / WIDTH + eps) * (scale.to(tl.float32) + offset), inside
    )


def forward(x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    total, normed, width = x if branch is None else x.new_empty(x.shape), x.new_empty(x.shape), len(weight)
    padded = next_power_of_2(width)
    add_and_norm_row[(x.numel() // width,)](
        x,
        branch,
        weight.contiguous(),
        total,
        normed,
        eps,
        offset,
        width,
        padded,
        num_warps=min(max(padded // 256, 1), 8),
    )
    return total, normed
