# mypy: allow-untyped-defs
"""Adding up the partial sums that the programs of another kernel left, in a fixed order, and rounding once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamella.kernels.sizes import ceil_div

# Parts and columns a step: for a few long parts, for many long ones, for many short ones, and for thousands.
FEW, MANY, NARROW, TALL = (8, 512), (32, 256), (256, 32), (1024, 8)


@triton.jit(do_not_specialize=["count", "groups"])
def add_parts(parts, out, count, groups: tl.int64, GROUP: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr):
    # A size that is known to be whole groups keeps the loads wide, without a kernel for each size.
    size = groups * GROUP
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((PARTS, COLUMNS), tl.float32)
    for start in range(0, count, PARTS):
        part = start + tl.arange(0, PARTS)[:, None]
        total += tl.load(parts + part * size + column, (part < count) & (column < size), 0.0).to(tl.float32)
    tl.store(out + column, tl.sum(total, 0), column < size)


def add_partial_sums(parts: Tensor, dtype: torch.dtype, tile: tuple[int, int]) -> Tensor:
    """`parts.sum(0).to(dtype)`"""
    out = parts.new_empty(parts.shape[1:], dtype=dtype)
    group = parts.shape[-1]
    add_parts[(ceil_div(out.numel(), tile[1]),)](parts, out, len(parts), out.numel() // group, group, *tile)
    return out
