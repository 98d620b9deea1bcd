# mypy: allow-untyped-defs
"""Matmuls for Hopper that finish each tile on the chip, which spares a trip through memory.

Each program takes every `num_programs`-th tile. Its loops are flattened, so that the operands of its next tile arrive
while it finishes this one.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lamella.kernels import backend
from lamella.kernels.mlp.swiglu_triton import swiglu, swiglu_backward, unpack
from lamella.kernels.sizes import ceil_div
from lamella.kernels.tanh_triton import scale_and_cap

LOG2_E = tl.constexpr(math.log2(math.e))
ROWS, DEPTH = tl.constexpr(128), tl.constexpr(64)


class Tiling(NamedTuple):
    columns: int
    stages: int
    pieces: int
    """A tile leaves in this many runs of columns, since they pass through shared memory."""
    persistent: bool = True
    band: int = 12


GATE_UP, SHORT_GATE_UP = Tiling(256, 4, 4), Tiling(128, 6, 2)
DOWN, SHALLOW_DOWN = Tiling(256, 3, 4), Tiling(128, 3, 2, persistent=False)
LOGITS = Tiling(256, 4, 4)
FEW_TILES, SHALLOW_DEPTH = 64, 1280


@triton.jit
def _corner(tile, tokens, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BAND: tl.constexpr):
    """Tiles go down a band of rows before they go across, so that those that run together share their operands."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    above = tile // (BAND * ACROSS) * BAND
    height = tl.minimum(BAND, tl.cdiv(tokens, ROWS) - above)
    within = tile - above * ACROSS
    return (above + within % height) * ROWS, within // height * COLUMNS


@triton.jit
def cut_columns(x, PIECES: tl.constexpr):
    """A tuple of equal runs of columns."""
    if PIECES == 1:
        pieces = (x,)
    else:
        left, right = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
        pieces = cut_columns(left, PIECES // 2) + cut_columns(right, PIECES // 2)
    return pieces


@triton.jit
def _multiply(
    a, b, tokens, finish: tl.constexpr, arguments,
    WIDTH: tl.constexpr, INNER: tl.constexpr, TRANSPOSED: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """Call `finish` on each fp32 tile of `a @ b`, or of `a @ b.T`."""
    COLUMNS: tl.constexpr = TILING[0]
    PERSISTENT: tl.constexpr = TILING[3]
    first, stride = tl.program_id(0), tl.num_programs(0)
    turns = tl.cdiv(tl.cdiv(tokens, ROWS) * tl.cdiv(WIDTH, COLUMNS) - first, stride) if PERSISTENT else 1
    # The two ends of a turn are in different stages of the pipeline; counting apart keeps them independent.
    finished = first - stride
    for turn in tl.range(turns, flatten=PERSISTENT):
        row, column = _corner(first + turn * stride, tokens, WIDTH, COLUMNS, TILING[4])
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, INNER, DEPTH):
            total = tl.dot(a.load([row, k]), b.load([column, k]).T if TRANSPOSED else b.load([k, column]), total)
        finished += stride
        row, column = _corner(finished, tokens, WIDTH, COLUMNS, TILING[4])
        finish(total, row, column, arguments, WIDTH, TILING[2])


@triton.jit
def _finish_gate_up(tile, row, column, arguments, WIDTH: tl.constexpr, PIECES: tl.constexpr):
    gate_up, activation = arguments[:2]
    PIECE: tl.constexpr = tile.shape[1] // PIECES
    pieces = cut_columns(tile, PIECES)
    for i in tl.static_range(PIECES):
        if gate_up is not None:
            gate_up.store([row, column + i * PIECE], pieces[i].to(tl.bfloat16))
        g, u = pieces[i].reshape(ROWS, PIECE // 2, 2).split()
        activation.store([row, (column + i * PIECE) // 2], swiglu(g, u, True, arguments[2]).to(tl.bfloat16))


@triton.jit
def _finish_down(tile, row, column, arguments, WIDTH: tl.constexpr, PIECES: tl.constexpr):
    gate_up, grad_gate_up, activation = arguments[:3]
    PIECE: tl.constexpr = tile.shape[1] // PIECES
    pieces = cut_columns(tile, PIECES)
    for i in tl.static_range(PIECES):
        g, u = unpack(gate_up.load([row, column + i * PIECE]))
        dg, du, recomputed = swiglu_backward(pieces[i], g, u, True, arguments[3])
        grad_gate_up.store([row, 2 * (column + i * PIECE)], tl.interleave(dg, du).to(tl.bfloat16))
        if activation is not None:
            # The idle `where` ties this to the tile's layout; without it Triton computes it all again in another.
            activation.store([row, column + i * PIECE], tl.where(row < 0, dg, recomputed).to(tl.bfloat16))


@triton.jit
def _finish_logits(tile, row, column, arguments, WIDTH: tl.constexpr, PIECES: tl.constexpr):
    shifts, summaries, exponentials, scale, soft_cap, tokens = arguments
    tile, slope = scale_and_cap(tile, scale, soft_cap)
    COLUMNS: tl.constexpr = tile.shape[1]
    token = row + tl.arange(0, ROWS)
    if WIDTH // COLUMNS * COLUMNS < WIDTH:
        tile = tl.where(tl.arange(0, COLUMNS)[None, :] < WIDTH - column, tile, -float("inf"))
    shift, top = tl.load(shifts + token, token < tokens, 0.0), tl.max(tile, 1)
    shift = tl.where(top > shift + 30, top, shift)
    values = tl.exp2(tile * LOG2_E - (shift * LOG2_E)[:, None])
    summary = summaries + (token.to(tl.int64) * tl.cdiv(WIDTH, COLUMNS) + column // COLUMNS) * 2
    tl.store(summary, shift, token < tokens)
    tl.store(summary + 1, tl.sum(values, 1), token < tokens)
    if exponentials is not None:
        pieces = cut_columns((values * slope).to(tl.bfloat16), PIECES)
        for i in tl.static_range(PIECES):
            exponentials.store([row, column + i * (COLUMNS // PIECES)], pieces[i])


@triton.jit(do_not_specialize=["tokens"])
def gate_up_matmul(
    x,
    weight,
    gate_up,
    activation,
    GELU: tl.constexpr,
    tokens,
    WIDTH: tl.constexpr,
    INNER: tl.constexpr,
    TILING: tl.constexpr,
):
    _multiply(x, weight, tokens, _finish_gate_up, (gate_up, activation, GELU), WIDTH, INNER, True, TILING)


@triton.jit(do_not_specialize=["tokens"])
def down_gradient_matmul(
    grad, weight, gate_up, grad_gate_up, activation, GELU: tl.constexpr, tokens,
    WIDTH: tl.constexpr, INNER: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    _multiply(
        grad, weight, tokens, _finish_down, (gate_up, grad_gate_up, activation, GELU), WIDTH, INNER, False, TILING
    )


@triton.jit(do_not_specialize=["tokens"])
def logits_matmul(
    x, weight, shifts, summaries, exponentials, scale, soft_cap, tokens,
    WIDTH: tl.constexpr, INNER: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    arguments = (shifts, summaries, exponentials, scale, soft_cap, tokens)
    _multiply(x, weight, tokens, _finish_logits, arguments, WIDTH, INNER, True, TILING)


def accepts(*matrices: Tensor) -> bool:
    """Whether these kernels can read them: on Hopper, in bf16, in rows that start on multiples of 16 bytes."""
    return backend.is_hopper(matrices[0].device) and all(
        x.dtype == torch.bfloat16
        and x.numel() > 0
        and x.is_contiguous()
        and x.shape[1] % 8 == 0
        and x.data_ptr() % 16 == 0
        for x in matrices
    )


def _blocks(x: Tensor | None, rows: int, columns: int) -> TensorDescriptor | None:
    return None if x is None else TensorDescriptor.from_tensor(x, [rows, columns])


def _launch(kernel: Any, tiling: Tiling, a: Tensor, b: Any, width: int, *rest: Any) -> None:
    tokens, inner = a.shape
    programs = ceil_div(tokens, ROWS.value) * ceil_div(width, tiling.columns)
    if tiling.persistent:
        programs = min(programs, torch.cuda.get_device_properties(a.device).multi_processor_count if a.is_cuda else 3)
    kernel[(programs,)](
        _blocks(a, ROWS.value, DEPTH.value), b, *rest, tokens, width, inner, tuple(tiling),
        num_warps=8, num_stages=tiling.stages, maxnreg=None if tiling.persistent else 128,
    )  # fmt: skip


def gate_up(x: Tensor, weight: Tensor, out: Tensor | None, activation: Tensor, gelu: bool) -> None:
    """Fill `out` with `x @ weight.T`, and `activation` with its SwiGLU."""
    # With few tiles, as when a small model decodes, half the multiprocessors would have no share in reading the weight.
    tiling = SHORT_GATE_UP if len(x) <= ROWS.value and len(weight) <= FEW_TILES * GATE_UP.columns else GATE_UP
    piece = tiling.columns // tiling.pieces
    outputs = _blocks(out, ROWS.value, piece), _blocks(activation, ROWS.value, piece // 2)
    _launch(gate_up_matmul, tiling, x, _blocks(weight, tiling.columns, DEPTH.value), len(weight), *outputs, gelu)


def down_gradient(
    grad: Tensor, weight: Tensor, gate_up: Tensor, out: Tensor, activation: Tensor | None, gelu: bool
) -> None:
    """Fill `activation`, and `out` with the gradient of `gate_up`, where that of its SwiGLU is `grad @ weight`."""
    # A shallow matmul is bound by memory, and two programs to a multiprocessor hide each other's waits.
    tiling = SHALLOW_DOWN if len(weight) <= SHALLOW_DEPTH else DOWN
    piece = tiling.columns // tiling.pieces
    rest = (
        _blocks(gate_up.view(torch.int32), ROWS.value, piece),
        _blocks(out, ROWS.value, 2 * piece),
        _blocks(activation, ROWS.value, piece),
    )
    _launch(
        down_gradient_matmul, tiling, grad, _blocks(weight, DEPTH.value, tiling.columns), weight.shape[1], *rest, gelu
    )


def exponentiate_logits(
    x: Tensor, weight: Tensor, shifts: Tensor, out: Tensor | None, scale: float | None, soft_cap: float | None
) -> Tensor:
    """Fill `out` with `exp(x @ weight.T - shifts)`, and return `[tokens, tiles, 2]`: each tile's shift and sum.

    A tile whose logits are far above the token's shift takes its own maximum instead, so nothing overflows. With
    a scale or a cap on the logits, `out` is also multiplied by their derivative.
    """
    summaries = shifts.new_empty(len(x), ceil_div(len(weight), LOGITS.columns), 2)
    rest = shifts, summaries, _blocks(out, ROWS.value, LOGITS.columns // LOGITS.pieces), scale, soft_cap
    _launch(logits_matmul, LOGITS, x, _blocks(weight, LOGITS.columns, DEPTH.value), len(weight), *rest)
    return summaries
