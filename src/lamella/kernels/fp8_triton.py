# mypy: allow-untyped-defs
"""Triton kernels that scale a matrix into fp8."""

import triton
import triton.language as tl
from torch import Tensor

TILE = {"ROWS": 128, "COLUMNS": 64, "num_warps": 4}


@triton.jit(do_not_specialize=["rows"])
def fp8_peak(x, peak, rows: tl.int64, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    size = tl.abs(tl.load(x + index, index < rows * WIDTH, 0.0).to(tl.float32))
    # Positive floats order as their bits do, with NaN on top.
    tl.atomic_max(peak.to(tl.pointer_type(tl.int32)), tl.max(size.to(tl.int32, bitcast=True)), sem="relaxed")


@triton.jit(do_not_specialize=["rows"])
def fp8_cast(x, scale, straight, transposed, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    # From the end, which the search for the peak has just left in the cache.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tile // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tile % ACROSS).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * WIDTH + column, inside, 0.0).to(tl.float32) * (1 / tl.load(scale))
    if straight is not None:
        tl.store(straight + row * WIDTH + column, values.to(straight.dtype.element_ty), inside)
    if transposed is not None:
        padded = tl.cdiv(rows, 16) * 16
        inside = (row < padded) & (column < WIDTH)
        tl.store(transposed + column * padded + row, values.to(transposed.dtype.element_ty), inside)


def find_peak(x: Tensor, peak: Tensor) -> None:
    fp8_peak[(triton.cdiv(x.numel(), 16384),)](x, peak, *x.shape, BLOCK=16384, num_warps=8)


def cast(x: Tensor, scale: Tensor, straight: Tensor | None, transposed: Tensor | None) -> None:
    tiles = triton.cdiv(x.shape[0], TILE["ROWS"]) * triton.cdiv(x.shape[1], TILE["COLUMNS"])
    fp8_cast[(tiles,)](x, scale, straight, transposed, *x.shape, **TILE)
