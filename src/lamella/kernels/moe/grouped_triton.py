# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Grouped matmuls over tiled routes. Each tile of rows has one expert, so they are dense matmuls with a lookup."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lamella.kernels import backend
from lamella.kernels.mlp.swiglu_triton import swiglu, swiglu_backward, unpack
from lamella.kernels.moe.permute import TILE_ROWS
from lamella.kernels.sizes import ceil_div
from lamella.kernels.tiles_triton import cut_columns

ROWS = tl.constexpr(TILE_ROWS)


class Tiling(NamedTuple):
    columns: int
    depth: int
    stages: int
    pieces: int
    """A tile leaves in this many runs of columns, since they pass through shared memory."""
    persistent: bool
    warps: int = 8
    registers: int | None = None


PORTABLE = Tiling(64, 32, 2, 1, persistent=False)
# For bf16 on Hopper. With None, PyTorch's kernel is the faster.
HOPPER: dict[str, Tiling | None] = {
    "gate_up": Tiling(256, 64, 4, 4, persistent=True),
    "down_gradient": Tiling(256, 64, 3, 4, persistent=True),
    "matmul": None,
    "outer": None,
}


@triton.jit
def for_each_tile(
    ends, owners, product: tl.constexpr, operands, finish: tl.constexpr, arguments,
    SHAPE: tl.constexpr, TILING: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """Call `finish` on the fp32 `product` of each tile. `SHAPE` starts with the experts and the result's width."""
    COLUMNS: tl.constexpr = TILING[0]
    ACROSS: tl.constexpr = (SHAPE[1] + COLUMNS - 1) // COLUMNS
    first, stride = tl.program_id(0), tl.num_programs(0)
    tiles = tl.load(ends + SHAPE[0] - 1) // ROWS * ACROSS
    if first < tiles:
        # The two ends of a turn are in different stages of the pipeline; counting apart keeps them independent.
        finished = first - stride
        for turn in tl.range(tl.cdiv(tiles - first, stride) if PERSISTENT else 1, flatten=PERSISTENT):
            tile = first + turn * stride
            row, column, expert = tile // ACROSS * ROWS, tile % ACROSS * COLUMNS, tl.load(owners + tile // ACROSS)
            total = product(operands, row, column, expert, SHAPE, TILING)
            finished += stride
            finish(total, finished // ACROSS * ROWS, finished % ACROSS * COLUMNS, arguments, SHAPE, TILING)


@triton.jit
def _product(operands, row, column, expert, SHAPE: tl.constexpr, TILING: tl.constexpr):
    x, weight = operands
    TRANSPOSED: tl.constexpr = SHAPE[3]
    COLUMNS: tl.constexpr = TILING[0]
    DEPTH: tl.constexpr = TILING[1]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, SHAPE[2], DEPTH):
        if len(weight.block_shape) == 4:
            right = weight.load([expert, column // 2, 0, k]).reshape(COLUMNS, DEPTH).T
        elif TRANSPOSED:
            right = weight.load([expert, column, k]).reshape(COLUMNS, DEPTH).T
        else:
            right = weight.load([expert, k, column]).reshape(DEPTH, COLUMNS)
        total = tl.dot(x.load([row, k]), right, total, input_precision="ieee")
    return total


@triton.jit
def _multiply(x, weight, ends, owners, finish: tl.constexpr, arguments, SHAPE: tl.constexpr, TILING: tl.constexpr):
    for_each_tile(ends, owners, _product, (x, weight), finish, arguments, SHAPE, TILING, TILING[4])


@triton.jit
def _finish_matmul(total, row, column, out, SHAPE: tl.constexpr, TILING: tl.constexpr):
    pieces = cut_columns(total, TILING[3])
    for i in tl.static_range(len(pieces)):
        out.store([row, column + i * pieces[0].shape[1]], pieces[i].to(out.dtype))


@triton.jit
def _finish_gate_up(total, row, column, arguments, SHAPE: tl.constexpr, TILING: tl.constexpr):
    pieces = cut_columns(total, TILING[3])
    scales, pairs, activation = arguments[0], arguments[1], arguments[2]
    PIECE: tl.constexpr = pieces[0].shape[1]
    scale = tl.load(scales + row + tl.arange(0, ROWS))[:, None]
    for i in tl.static_range(len(pieces)):
        pairs.store([row, column + i * PIECE], pieces[i].to(pairs.dtype))
        g, u = pieces[i].reshape(ROWS, PIECE // 2, 2).split()
        activation.store([row, (column + i * PIECE) // 2], (swiglu(g, u, arguments[3]) * scale).to(pairs.dtype))


@triton.jit
def _finish_down_gradient(total, row, column, arguments, SHAPE: tl.constexpr, TILING: tl.constexpr):
    pieces = cut_columns(total, TILING[3])
    scales, pairs, grad_pairs, grad_scales, rows = arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]
    PIECE: tl.constexpr = pieces[0].shape[1]
    scale = tl.load(scales + row + tl.arange(0, ROWS))[:, None]
    grad_scale = tl.zeros((ROWS,), tl.float32)
    for i in tl.static_range(len(pieces)):
        if pairs.dtype == tl.int32:
            g, u = unpack(pairs.load([row, column + i * PIECE]))
        else:
            g, u = pairs.load([row, 2 * (column + i * PIECE)]).to(tl.float32).reshape(ROWS, PIECE, 2).split()
        dg, du, activation = swiglu_backward(pieces[i] * scale, g, u, pairs.dtype == tl.int32)
        grad_scale += tl.sum(pieces[i] * activation, 1)
        if len(grad_pairs.block_shape) == 3:
            grad_pairs.store([0, row, column + i * PIECE], dg.to(grad_pairs.dtype).reshape(1, ROWS, PIECE))
            grad_pairs.store([1, row, column + i * PIECE], du.to(grad_pairs.dtype).reshape(1, ROWS, PIECE))
        else:
            grad_pairs.store([row, 2 * (column + i * PIECE)], tl.interleave(dg, du).to(grad_pairs.dtype))
    tl.store(grad_scales + column // (PIECE * len(pieces)) * rows + row + tl.arange(0, ROWS), grad_scale)


@triton.jit
def grouped_matmul(x, weight, ends, owners, out, SHAPE: tl.constexpr, TILING: tl.constexpr):
    _multiply(x, weight, ends, owners, _finish_matmul, out, SHAPE, TILING)


@triton.jit
def grouped_gate_up(
    x, weight, ends, owners, scales, pairs, activation, FAST: tl.constexpr, SHAPE: tl.constexpr, TILING: tl.constexpr
):
    _multiply(x, weight, ends, owners, _finish_gate_up, (scales, pairs, activation, FAST), SHAPE, TILING)


@triton.jit
def grouped_down_gradient(
    grad, weight, ends, owners, scales, pairs, grad_pairs, grad_scales, rows, SHAPE: tl.constexpr, TILING: tl.constexpr
):
    arguments = (scales, pairs, grad_pairs, grad_scales, rows)
    _multiply(grad, weight, ends, owners, _finish_down_gradient, arguments, SHAPE, TILING)


@triton.jit
def grouped_outer(left, right, ends, out, TILING: tl.constexpr):
    COLUMNS: tl.constexpr = TILING[0]
    PIECE: tl.constexpr = COLUMNS // TILING[3]
    column, row, expert = tl.program_id(0) * COLUMNS, tl.program_id(1) * ROWS, tl.program_id(2)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert), TILING[1]):
        total = tl.dot(left.load([k, row]).T, right.load([k, column]), total, input_precision="ieee")
    pieces = cut_columns(total.to(out.dtype), TILING[3])
    for i in tl.static_range(len(pieces)):
        out.store([expert, row, column + i * PIECE], pieces[i].reshape(1, ROWS, PIECE))


def _is_tuned(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and backend.is_hopper(x.device)


def _tiling(kernel: str, x: Tensor) -> Any:
    return HOPPER[kernel] if _is_tuned(x) else PORTABLE


def _blocks(x: Tensor, *shape: int) -> TensorDescriptor:
    # A parameter can be a view at any place in a larger buffer.
    return TensorDescriptor.from_tensor(x.clone() if x.data_ptr() % 16 else x, list(shape))


def _options(tiling: Tiling) -> dict[str, Any]:
    options = {"TILING": tuple(tiling[:5]), "num_warps": tiling.warps, "num_stages": tiling.stages}
    return options if tiling.registers is None else options | {"maxnreg": tiling.registers}


def _launch(
    kernel: Any, tiling: Tiling, x: Tensor, weight: Tensor, transposed: bool, *rest: Any, halves: bool = False
) -> None:
    width = weight.shape[1 if transposed else 2]
    programs = len(x) // TILE_ROWS * ceil_div(width, tiling.columns)
    if tiling.persistent:
        programs = min(programs, backend.multiprocessors(x.device))
    if halves:  # The copy engine interleaves them as it loads.
        right = _blocks(weight.unflatten(1, (2, -1)).transpose(1, 2), 1, tiling.columns // 2, 2, tiling.depth)
    else:
        right = _blocks(weight, 1, *((tiling.columns, tiling.depth) if transposed else (tiling.depth, tiling.columns)))
    operands = _blocks(x, TILE_ROWS, tiling.depth), right
    kernel[(programs,)](*operands, *rest, SHAPE=(len(weight), width, x.shape[1], transposed), **_options(tiling))


def matmul(x: Tensor, weight: Tensor, ends: Tensor, owners: Tensor, transposed: bool) -> Tensor:
    if (tiling := _tiling("matmul", x)) is None:
        return torch._grouped_mm(x, weight.mT if transposed else weight, ends)
    out = x.new_empty(len(x), weight.shape[1 if transposed else 2])
    blocks = _blocks(out, TILE_ROWS, tiling.columns // tiling.pieces)
    _launch(grouped_matmul, tiling, x, weight, transposed, ends, owners, blocks)
    return out


def outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if (tiling := _tiling("outer", left)) is None:
        return torch._grouped_mm(left.T, right, ends)
    out = left.new_empty(len(ends), left.shape[1], right.shape[1])
    grid = (ceil_div(right.shape[1], tiling.columns), ceil_div(left.shape[1], TILE_ROWS), len(ends))
    operands = _blocks(left, tiling.depth, TILE_ROWS), _blocks(right, tiling.depth, tiling.columns)
    grouped_outer[grid](
        *operands, ends, _blocks(out, 1, TILE_ROWS, tiling.columns // tiling.pieces), **_options(tiling)
    )
    return out


def gate_up(
    x: Tensor, weight: Tensor, scales: Tensor, ends: Tensor, owners: Tensor, halves: bool
) -> tuple[Tensor, Tensor]:
    """The matmul with `weight`'s transpose, always in pairs of a gate and its up; and its SwiGLU times `scales`."""
    tiling = _tiling("gate_up", x)
    piece = tiling.columns // tiling.pieces
    pairs, activation = x.new_empty(len(x), weight.shape[1]), x.new_empty(len(x), weight.shape[1] // 2)
    outputs = _blocks(pairs, TILE_ROWS, piece), _blocks(activation, TILE_ROWS, piece // 2)
    _launch(grouped_gate_up, tiling, x, weight, True, ends, owners, scales, *outputs, _is_tuned(x), halves=halves)
    return pairs, activation


def down_gradient(
    grad: Tensor, weight: Tensor, pairs: Tensor, scales: Tensor, ends: Tensor, owners: Tensor, halves: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of `pairs` and `scales`, where that of the scaled SwiGLU is the matmul of `grad` and `weight`.

    With `halves`, a row of the first has all its gates before its ups, as the weight that made `pairs` has.
    """
    tiling = _tiling("down_gradient", grad)
    piece = tiling.columns // tiling.pieces
    grad_pairs = torch.empty_like(pairs)
    grad_scales = scales.new_empty(ceil_div(weight.shape[2], tiling.columns), len(scales))
    blocks = (
        _blocks(pairs.view(torch.int32), TILE_ROWS, piece) if _is_tuned(grad) else _blocks(pairs, TILE_ROWS, 2 * piece)
    )
    if halves:
        out = _blocks(grad_pairs.unflatten(1, (2, -1)).transpose(0, 1), 1, TILE_ROWS, piece)
    else:
        out = _blocks(grad_pairs, TILE_ROWS, 2 * piece)
    outputs = out, grad_scales, len(scales)
    _launch(grouped_down_gradient, tiling, grad, weight, False, ends, owners, scales, blocks, *outputs)
    return grad_pairs, grad_scales.sum(0)
