# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Grouped matmuls of the fp8 operands that `fp8_tiles_triton.py` makes. Each step of a sum reads one slab."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lamella.kernels import backend
from lamella.kernels.moe.grouped_triton import ROWS, for_each_tile
from lamella.kernels.moe.permute import TILE_ROWS
from lamella.kernels.quant.fp8_operands import Operand
from lamella.kernels.quant.fp8_tiles_triton import cast_weight
from lamella.kernels.sizes import ceil_div
from lamella.kernels.tiles_triton import cut_columns


class Tiling(NamedTuple):
    columns: int
    pieces: int
    """A tile leaves in this many runs of columns, since they pass through shared memory."""
    run: int
    """The most tiles that a program makes in one pipeline. For `matmul`, any above 1 means a program for each SM."""
    exact: bool
    """Whether the tensor cores' sums, which have fewer bits on Hopper, move to fp32 after each slab."""
    stages: int
    warps: int = 8


PORTABLE = Tiling(64, 1, 1, True, 2)
HOPPER = {
    "matmul": Tiling(256, 4, 2, False, 4),
    "outer": Tiling(256, 4, 4, False, 4),
    "long outer": Tiling(128, 2, 1, True, 4),
}
# An expert's rows, on average, beyond which the short sums would drop a noticeable part of each term.
LONG_SUM = 8192


@triton.jit
def _scale(scales, expert, EXPERTS: tl.constexpr):
    return tl.maximum(tl.load(scales + expert), tl.load(scales + EXPERTS + expert))


@triton.jit
def _add(total, left, right, EXACT: tl.constexpr):
    return tl.dot(left, right.T, total, max_num_imprecise_acc=ROWS) if EXACT else tl.dot(left, right.T, total)


@triton.jit
def _product(operands, row, column, expert, SHAPE: tl.constexpr, TILING: tl.constexpr):
    x, weight, rows = operands
    COLUMNS: tl.constexpr = TILING[0]
    start = expert * SHAPE[3] + column
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for slab in range(SHAPE[2]):
        total = _add(total, x.load([slab * rows + row, 0]), weight.load([slab * SHAPE[4] + start, 0]), TILING[3])
    return total


@triton.jit
def _finish(total, row, column, arguments, SHAPE: tl.constexpr, TILING: tl.constexpr):
    x_scales, weight_scales, owners, out = arguments
    expert = tl.load(owners + row // ROWS)
    scale = _scale(x_scales, expert, SHAPE[0]) * _scale(weight_scales, expert, SHAPE[0])
    pieces = cut_columns((total * scale).to(out.dtype), TILING[1])
    for i in tl.static_range(len(pieces)):
        out.store([row, column + i * pieces[0].shape[1]], pieces[i])


@triton.jit(do_not_specialize=["rows"])
def fp8_grouped_matmul(
    x, x_scales, weight, weight_scales, ends, owners, out, rows, SHAPE: tl.constexpr, TILING: tl.constexpr
):
    """`SHAPE` ends with how far apart the weight's experts and its slabs lie."""
    arguments = (x_scales, weight_scales, owners, out)
    for_each_tile(ends, owners, _product, (x, weight, rows), _finish, arguments, SHAPE, TILING, TILING[2] > 1)


@triton.jit
def fp8_grouped_outer(left, left_scales, right, right_scales, ends, out, SHAPE: tl.constexpr, TILING: tl.constexpr):
    """A program makes a run of tiles of one expert, so that their sums are equally long and can share a pipeline."""
    COLUMNS: tl.constexpr = TILING[0]
    PIECE: tl.constexpr = COLUMNS // TILING[1]
    RUN: tl.constexpr = TILING[2]
    ACROSS: tl.constexpr = (SHAPE[2] + COLUMNS - 1) // COLUMNS
    TILES: tl.constexpr = (SHAPE[1] + ROWS - 1) // ROWS * ACROSS
    first, expert = tl.program_id(0) * RUN, tl.program_id(1)
    start = tl.load(ends + expert - 1, expert > 0, 0) // ROWS
    slabs = tl.load(ends + expert) // ROWS - start
    scale = _scale(left_scales, expert, SHAPE[0]) * _scale(right_scales, expert, SHAPE[0])
    finished = first - 1
    for turn in tl.range(tl.minimum(first + RUN, TILES) - first if RUN > 1 else 1, flatten=RUN > 1):
        row = start * SHAPE[1] + (first + turn) // ACROSS * ROWS
        column = start * SHAPE[2] + (first + turn) % ACROSS * COLUMNS
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for slab in range(slabs):
            total = _add(
                total, left.load([slab * SHAPE[1] + row, 0]), right.load([slab * SHAPE[2] + column, 0]), TILING[3]
            )
        finished += 1
        pieces = cut_columns((total * scale).to(out.dtype), TILING[1])
        for i in tl.static_range(len(pieces)):
            top, edge = finished // ACROSS * ROWS, finished % ACROSS * COLUMNS + i * PIECE
            out.store([expert, top, edge], pieces[i].reshape(1, ROWS, PIECE))


def _tiling(kernel: str, out: Tensor) -> Tiling:
    return HOPPER[kernel] if out.itemsize == 2 and backend.is_hopper(out.device) else PORTABLE


def _slabs(tiles: Tensor, rows: int) -> TensorDescriptor:
    """A block may reach into the next slab. That only changes results beyond the edge, which are not stored."""
    return TensorDescriptor.from_tensor(tiles.view(-1, TILE_ROWS), [rows, TILE_ROWS])


def _options(tiling: Tiling) -> dict[str, Any]:
    return {"TILING": tuple(tiling[:4]), "num_warps": tiling.warps, "num_stages": tiling.stages}


def matmul(x: Operand, weight: Tensor, ends: Tensor, owners: Tensor, along_rows: bool, halves: bool = False) -> Tensor:
    """`x @ weight.mT` if the sums run `along_rows` of the weight, or else `x @ weight`. It casts the weight."""
    weight8, (slabs, rows, _) = cast_weight(weight, not along_rows, halves), x.straight.shape
    experts, width = len(weight), weight.shape[1 if along_rows else 2]
    if along_rows:
        right, strides = weight8.straight, (weight8.straight.shape[1] // experts, weight8.straight.shape[1])
    else:
        right, strides = weight8.transposed, (slabs * width, width)
    out = weight.new_empty(rows, width)
    tiling = _tiling("matmul", out)
    programs = len(owners) * ceil_div(width, tiling.columns)
    if tiling.run > 1:
        programs = min(programs, backend.multiprocessors(out.device))
    fp8_grouped_matmul[(programs,)](
        _slabs(x.straight, TILE_ROWS), x.scale, _slabs(right, tiling.columns), weight8.scale, ends, owners,
        TensorDescriptor.from_tensor(out, [TILE_ROWS, tiling.columns // tiling.pieces]), rows,
        SHAPE=(experts, width, slabs, *strides), **_options(tiling),
    )  # fmt: skip
    return out


def weight_gradient(grad: Operand, x: Operand, ends: Tensor, weight: Tensor, by_output: bool) -> Tensor:
    left, right = (grad, x) if by_output else (x, grad)
    out = weight.new_empty(weight.shape)
    tiling = _tiling("long outer" if len(x.transposed) * TILE_ROWS > LONG_SUM * len(out) else "outer", out)
    tiles = ceil_div(out.shape[1], TILE_ROWS) * ceil_div(out.shape[2], tiling.columns)
    fp8_grouped_outer[ceil_div(tiles, tiling.run), len(out)](
        _slabs(left.transposed, TILE_ROWS), left.scale, _slabs(right.transposed, tiling.columns), right.scale, ends,
        TensorDescriptor.from_tensor(out, [1, TILE_ROWS, tiling.columns // tiling.pieces]),
        SHAPE=tuple(out.shape), **_options(tiling),
    )  # fmt: skip
    return out
