# mypy: allow-untyped-defs
"""Triton kernels that scale a matrix into fp8: one that is given, or SwiGLU or its gradient, made on the way."""

import triton
import triton.language as tl
from torch import Tensor

from lamella.kernels.mlp.swiglu_triton import swiglu, swiglu_backward
from lamella.kernels.sizes import ceil_div

Operand = tuple[Tensor, Tensor | None, Tensor | None]  # the scale, the matrix and its transpose
TILE = {"ROWS": 128, "COLUMNS": 64, "num_warps": 4}
GATED_TILE = {"ROWS": 64, "COLUMNS": 64, "num_warps": 8}
GATED_BLOCK = {"BLOCK": 4096, "num_warps": 8}


@triton.jit
def _raise_peak(peak, values):
    # Positive floats order as their bits do, with NaN on top.
    size = tl.abs(values).to(tl.int32, bitcast=True)
    tl.atomic_max(peak.to(tl.pointer_type(tl.int32)), tl.max(size), sem="relaxed")


@triton.jit
def _place(WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows and first column: from the end, which the search for the peak has just left in the cache."""
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    return (tile // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], (tile % ACROSS).to(tl.int64) * COLUMNS


@triton.jit
def _load_tile(x, row, left, rows, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    column = left + tl.arange(0, COLUMNS)[None, :]
    return tl.load(x + row * WIDTH + column, (row < rows) & (column < WIDTH), 0.0)


@triton.jit
def to_fp8(values, scale, dtype: tl.constexpr):
    """By way of bf16, so that Triton transposes 16-bit values and converts them afterwards.

    Where it transposes the bytes of a value that is also stored straight, Triton 3.6's ptxas garbles every fourth.
    """
    return (values.to(tl.bfloat16).to(tl.float32) * (1 / scale)).to(dtype)


@triton.jit
def _store_tile(values, scale, straight, transposed, row, left, rows, WIDTH: tl.constexpr):
    column = left + tl.arange(0, values.shape[1])[None, :]
    values = to_fp8(values, tl.load(scale), (transposed if straight is None else straight).dtype.element_ty)
    if straight is not None:
        tl.store(straight + row * WIDTH + column, values, (row < rows) & (column < WIDTH))
    if transposed is not None:
        padded = tl.cdiv(rows, 16) * 16
        inside = (row < padded) & (column < WIDTH)
        tl.store(transposed + column * padded + row, values, inside)


@triton.jit
def _gated(pairs, grad):
    """SwiGLU and, given its gradient, that of `pairs`. The first is rounded as if it had been stored.

    The second is not: it could overflow float16, and its scale, being a bound, would not show that.
    """
    g, u = pairs.to(tl.float32).reshape(pairs.shape[0], pairs.shape[1] // 2, 2).split()
    if grad is None:
        activation, gradient = swiglu(g, u), pairs
    else:
        dg, du, activation = swiglu_backward(grad.to(tl.float32), g, u)
        gradient = tl.interleave(dg, du)
    return activation.to(pairs.dtype), gradient


@triton.jit(do_not_specialize=["rows"])
def fp8_peak(x, peak, rows: tl.int64, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    _raise_peak(peak, tl.load(x + index, index < rows * WIDTH, 0.0).to(tl.float32))


@triton.jit(do_not_specialize=["rows"])
def fp8_cast(x, scale, straight, transposed, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, left = _place(WIDTH, ROWS, COLUMNS)
    _store_tile(_load_tile(x, row, left, rows, WIDTH, COLUMNS), scale, straight, transposed, row, left, rows, WIDTH)


@triton.jit(do_not_specialize=["rows"])
def fp8_gated_peak(gate_up, peak, pairs_peak, rows: tl.int64, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * (2 * BLOCK) + tl.arange(0, 2 * BLOCK)[None, :]
    pairs = tl.load(gate_up + index, index < rows * (2 * WIDTH), 0.0)
    _raise_peak(peak, _gated(pairs, None)[0].to(tl.float32))
    _raise_peak(pairs_peak, pairs.to(tl.float32))


@triton.jit(do_not_specialize=["rows"])
def fp8_gated_cast(
    gate_up, scale, straight, transposed, grad, gradient_scale, gradient, gradient_transposed, rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, left = _place(WIDTH, ROWS, COLUMNS)
    pairs = _load_tile(gate_up, row, 2 * left, rows, 2 * WIDTH, 2 * COLUMNS)
    if grad is None:
        activation, _ = _gated(pairs, None)
    else:
        activation, slopes = _gated(pairs, _load_tile(grad, row, left, rows, WIDTH, COLUMNS))
        _store_tile(slopes, gradient_scale, gradient, gradient_transposed, row, 2 * left, rows, 2 * WIDTH)
    _store_tile(activation, scale, straight, transposed, row, left, rows, WIDTH)


def find_peak(x: Tensor, peak: Tensor) -> None:
    fp8_peak[(ceil_div(x.numel(), 16384),)](x, peak, *x.shape, BLOCK=16384, num_warps=8)


def cast(x: Tensor, out: Operand) -> None:
    tiles = ceil_div(x.shape[0], TILE["ROWS"]) * ceil_div(x.shape[1], TILE["COLUMNS"])
    fp8_cast[(tiles,)](x, *out, *x.shape, **TILE)


def find_gated_peaks(gate_up: Tensor, peak: Tensor, pairs_peak: Tensor) -> None:
    """Of the SwiGLU of `gate_up`, and of `gate_up` itself."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    programs = ceil_div(rows * width, GATED_BLOCK["BLOCK"])
    fp8_gated_peak[(programs,)](gate_up, peak, pairs_peak, rows, width, **GATED_BLOCK)


def gated_cast(gate_up: Tensor, activation: Operand, grad: Tensor | None = None, out: Operand | None = None) -> None:
    """Fill `activation` and, given its gradient `grad`, `out` with the gradient of `gate_up`."""
    rows, width = len(gate_up), gate_up.shape[1] // 2
    tiles = ceil_div(rows, GATED_TILE["ROWS"]) * ceil_div(width, GATED_TILE["COLUMNS"])
    fp8_gated_cast[(tiles,)](gate_up, *activation, grad, *(out or [None] * 3), rows, width, **GATED_TILE)
