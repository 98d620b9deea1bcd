# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Casts the operands of grouped matmuls to fp8, reading them once.

A search for an expert's peak would read its rows twice. So a small launch guesses its scale from its first rows, the
cast notes any value that is too large for that, and another small launch casts only such experts again.

An operand is stored in slabs of 128 along the side that its matmul sums over: `[slabs, rows, 128]` as it is, and
`[tiles of rows, width, 128]` transposed. A program's stores and a matmul's loads are then contiguous. Its scales are
`[2, experts]`, the guess and the correction, of which the larger holds.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamella.kernels.mlp.swiglu_triton import swiglu, swiglu_backward, unpack
from lamella.kernels.moe.permute import TILE_ROWS
from lamella.kernels.quant.fp8_operands import EXPERT_PEAK, GRADIENTS, SMALLEST_SCALE, VALUES, Operand
from lamella.kernels.quant.fp8_triton import to_fp8
from lamella.kernels.sizes import ceil_div

SLAB = tl.constexpr(TILE_ROWS)


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    band: int = 1 << 20
    """All rows are done for this many columns before the next, so that a token that is copied stays in the cache."""


TILINGS = {
    "weight": Tiling(128, 128, 8),
    "rows": Tiling(128, 128, 8, band=256),
    "activation": Tiling(64, 64, 4),
    "gradient": Tiling(64, 128, 8),
    "by expert": Tiling(32, 128, 4),
}


@triton.jit
def _scale_for(values, PEAK: tl.constexpr):
    """Positive floats order as their bits do, with NaN on top. An infinity or a NaN makes the scale infinite."""
    peak = tl.max(tl.abs(values).to(tl.int32, bitcast=True))
    return (peak & 0x7F800000).to(tl.float32, bitcast=True) * (1 / PEAK), peak.to(tl.float32, bitcast=True)


@triton.jit
def _raise(scale, value):
    tl.atomic_max(scale.to(tl.pointer_type(tl.int32)), value.to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def _store(values, scale, straight, transposed, top, left, rows, WIDTH: tl.constexpr, HALVES: tl.constexpr):
    """With `HALVES`, the transpose has its even columns before its odd ones."""
    down, across = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])[None, :]
    values = to_fp8(values, scale, (transposed if straight is None else straight).dtype.element_ty)
    # With `%` in place of the subtractions, Triton forgets that the addresses are aligned, and stores single bytes.
    if straight is not None:
        slab = left // SLAB
        start = straight + (slab.to(tl.int64) * rows + top - slab) * SLAB + left
        tl.store(start + down * SLAB + across, values)
    if transposed is not None:
        slab, column = top // SLAB, left + across
        start = transposed + (slab.to(tl.int64) * WIDTH - slab) * SLAB + top
        place = column % 2 * (WIDTH // 2) + column // 2 if HALVES else column
        tl.store(start + place * SLAB + down, values, column < WIDTH)


@triton.jit(do_not_specialize=["rows", "again"])
def fp8_tiles(
    make: tl.constexpr, arguments, ends, owners, scales, straight, transposed, rows, again,
    SHAPE: tl.constexpr, RANGE: tl.constexpr, TILING: tl.constexpr, SETTINGS: tl.constexpr, HALVES: tl.constexpr,
):  # fmt: skip
    """Cast the tiles that `make` gives. A launch by expert makes the guess or, with `again`, the correction.

    Without `ends` and `owners`, all experts have `EACH` rows.
    """
    EXPERTS: tl.constexpr = SHAPE[0]
    WIDTH: tl.constexpr = SHAPE[1]
    EACH: tl.constexpr = SHAPE[2]
    ROWS: tl.constexpr = TILING[0]
    ACROSS: tl.constexpr = TILING[2]
    BY_EXPERT: tl.constexpr = TILING[3]
    place = tl.program_id(0) // ACROSS
    left = (tl.program_id(1) * ACROSS + tl.program_id(0) % ACROSS) * TILING[1]
    if left < (WIDTH + SLAB - 1) // SLAB * SLAB:
        if BY_EXPERT:
            expert, programs = place % EXPERTS, tl.num_programs(0) // (ACROSS * EXPERTS)
            if ends is None:
                start, end = expert * EACH, (expert + 1) * EACH
            else:
                start, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
            corrected = tl.load(scales + EXPERTS + expert)
            end = tl.where(again != 0, tl.where(corrected > tl.load(scales + expert), end, 0), start + ROWS)
            for tile in range(start // ROWS + place // EXPERTS, end // ROWS, programs):
                top = tl.cast(tile, tl.int32) * ROWS
                values = make(arguments, top, left, rows, SHAPE, TILING, SETTINGS)
                if again:
                    _store(values, corrected, straight, transposed, top, left, rows, WIDTH, HALVES)
                else:
                    _raise(scales + expert, _scale_for(values, RANGE[0])[0])
        else:
            top = place * ROWS
            expert = top // EACH if owners is None else tl.load(owners + top // SLAB)
            if expert < EXPERTS:
                guess = tl.load(scales + expert)
                values = make(arguments, top, left, rows, SHAPE, TILING, SETTINGS)
                _store(values, guess, straight, transposed, top, left, rows, WIDTH, HALVES)
                scale, peak = _scale_for(values, RANGE[0])
                if not peak <= guess * RANGE[1]:
                    _raise(scales + EXPERTS + expert, scale)


@triton.jit
def _load(x, row, left, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, exists=True):
    column = left + tl.arange(0, COLUMNS)[None, :]
    return tl.load(x + row.to(tl.int64) * WIDTH + column, (column < WIDTH) & exists, 0)


@triton.jit
def _make_weight(arguments, top, left, rows, SHAPE: tl.constexpr, TILING: tl.constexpr, SETTINGS: tl.constexpr):
    HEIGHT: tl.constexpr = SETTINGS[0]
    expert = top // SHAPE[2]
    row = top - expert * SHAPE[2] + tl.arange(0, TILING[0])[:, None]
    source = row % 2 * (HEIGHT // 2) + row // 2 if SETTINGS[1] else row
    return _load(arguments[0], expert * HEIGHT + source, left, SHAPE[1], TILING[1], row < HEIGHT).to(tl.float32)


@triton.jit
def _make_rows(arguments, top, left, rows, SHAPE: tl.constexpr, TILING: tl.constexpr, SETTINGS: tl.constexpr):
    row = top + tl.arange(0, TILING[0])[:, None]
    if len(arguments) > 1:
        row = tl.load(arguments[1] + row)
    return _load(arguments[0], row, left, SHAPE[1], TILING[1], row >= 0).to(tl.float32)


@triton.jit
def _pairs(x, row, left, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """`left`, `WIDTH` and `COLUMNS` count pairs."""
    # As words, the pairs lie where the activation and its gradient do.
    if x.dtype.element_ty == tl.bfloat16:
        even, odd = unpack(_load(x.to(tl.pointer_type(tl.int32)), row, left, WIDTH, COLUMNS))
    else:
        values = _load(x, row, 2 * left, 2 * WIDTH, 2 * COLUMNS).to(tl.float32)
        even, odd = values.reshape(values.shape[0], COLUMNS, 2).split()
    return even, odd


@triton.jit
def _gates_and_ups(pairs, biases, row, top, left, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    gate, up = _pairs(pairs, row, left, WIDTH, COLUMNS)
    if len(biases) > 0:
        gate_bias, up_bias = _pairs(biases[0], top // SLAB, left, WIDTH, COLUMNS)
        gate, up = gate + gate_bias, up + up_bias
    return gate, up


@triton.jit
def _clamp(gate, up, ALPHA: tl.constexpr, LIMIT: tl.constexpr):
    """The clamped activation is the SwiGLU of these two, over `ALPHA`."""
    gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    return ALPHA * gate, tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL) + 1


@triton.jit
def _make_activation(arguments, top, left, rows, SHAPE: tl.constexpr, TILING: tl.constexpr, CLAMP: tl.constexpr):
    pairs, scales, biases = arguments
    row = top + tl.arange(0, TILING[0])[:, None]
    gate, up = _gates_and_ups(pairs, biases, row, top, left, SHAPE[1], TILING[1])
    scale = tl.load(scales + row)
    if len(CLAMP) > 0:
        gate, up = _clamp(gate, up, CLAMP[0], CLAMP[1])
        scale *= 1 / CLAMP[0]
    return swiglu(gate, up, True) * scale


@triton.jit
def _make_gradient(arguments, top, left, rows, SHAPE: tl.constexpr, TILING: tl.constexpr, CLAMP: tl.constexpr):
    """Of the pairs. The cast also stores its tile's share of the gradients of the scales and the biases."""
    grad, pairs, scales, grad_scales, biases = arguments
    WIDTH: tl.constexpr = SHAPE[1]
    ROWS: tl.constexpr = TILING[0]
    COLUMNS: tl.constexpr = TILING[1]
    row, first_pair = top + tl.arange(0, ROWS)[:, None], left // COLUMNS * (COLUMNS // 2)
    gate, up = _gates_and_ups(pairs, biases, row, top, first_pair, WIDTH // 2, COLUMNS // 2)
    slope = _load(grad, row, first_pair, WIDTH // 2, COLUMNS // 2).to(tl.float32)
    scaled = slope * tl.load(scales + row)
    if len(CLAMP) > 0:
        clamped_gate, clamped_up = _clamp(gate, up, CLAMP[0], CLAMP[1])
        grad_gate, grad_up, activation = swiglu_backward(scaled, clamped_gate, clamped_up, True)
        grad_gate = tl.where(gate > CLAMP[1], 0.0, grad_gate)
        grad_up = tl.where(tl.abs(up) > CLAMP[1], 0.0, grad_up * (1 / CLAMP[0]))
        activation *= 1 / CLAMP[0]
    else:
        grad_gate, grad_up, activation = swiglu_backward(scaled, gate, up, True)
    values = tl.interleave(grad_gate, grad_up)
    if not TILING[3]:
        part = (left // COLUMNS).to(tl.int64) * rows
        tl.store(grad_scales + part + row, tl.sum(slope * activation, 1, keep_dims=True))
        if len(biases) > 0:
            column = left + tl.arange(0, COLUMNS)
            tl.store(biases[1] + (top // ROWS).to(tl.int64) * WIDTH + column, tl.sum(values, 0), column < WIDTH)
    return values


def _cast(
    kind: str,
    make: Any,
    arguments: tuple[Any, ...],
    shape: tuple[int, int, int],
    routing: tuple[Tensor | None, Tensor | None],
    dtype: torch.dtype,
    layouts: tuple[bool, bool],
    settings: tuple[Any, ...] = (),
    halves: bool = False,
) -> Operand:
    (experts, rows, width), like = shape, arguments[0]
    slabs = ceil_div(width, TILE_ROWS)
    out = Operand(
        like.new_full((2, experts), SMALLEST_SCALE, dtype=torch.float32),
        like.new_empty(slabs, rows, TILE_ROWS, dtype=dtype) if layouts[0] else None,
        like.new_empty(rows // TILE_ROWS, width, TILE_ROWS, dtype=dtype) if layouts[1] else None,
    )

    def launch(places: int, tiling: Tiling, by_expert: bool, again: int = 0) -> None:
        tiles = slabs * TILE_ROWS // tiling.columns
        across = min(tiles, tiling.band // tiling.columns)
        fp8_tiles[places * across, ceil_div(tiles, across)](
            make, arguments, *routing, *out, rows, again,
            SHAPE=(experts, width, rows // experts if routing[0] is None else 0),
            RANGE=(EXPERT_PEAK[dtype], torch.finfo(dtype).max),
            TILING=(tiling.rows, tiling.columns, across, by_expert),
            SETTINGS=settings, HALVES=halves, num_warps=tiling.warps,
        )  # fmt: skip

    launch(experts, TILINGS["by expert"], True)
    launch(rows // TILINGS[kind].rows, TILINGS[kind], False)
    launch(experts * ceil_div(rows // experts, 1024), TILINGS["by expert"], True, again=1)
    return out


def cast_weight(weight: Tensor, transposed: bool, halves: bool) -> Operand:
    """Each expert's rows are padded to whole tiles. With `halves`, the rows of its two halves take turns."""
    experts, height, width = weight.shape
    shape, layouts = (experts, experts * ceil_div(height, TILE_ROWS) * TILE_ROWS, width), (not transposed, transposed)
    return _cast("weight", _make_weight, (weight,), shape, (None, None), VALUES, layouts, (height, halves))


def cast_rows(
    x: Tensor,
    sources: Tensor | None,
    ends: Tensor,
    owners: Tensor,
    dtype: torch.dtype,
    *,
    straight: bool = False,
    transposed: bool = False,
) -> Operand:
    """`x` has the rows, or the tokens of which `sources` `[rows]` names one for each. There, -1 stands for zeros."""
    arguments, shape = (x,) if sources is None else (x, sources), (len(ends), len(owners) * TILE_ROWS, x.shape[1])
    return _cast("rows", _make_rows, arguments, shape, (ends, owners), dtype, (straight, transposed))


def cast_activation(
    pairs: Tensor,
    biases: Tensor | None,
    scales: Tensor,
    clamp: list[float],
    ends: Tensor,
    owners: Tensor,
    *,
    transposed: bool,
) -> Operand:
    """That of `pairs` plus their tile's `biases`, times `scales`."""
    arguments = pairs, scales, () if biases is None else (biases,)
    shape, layouts = (len(ends), len(pairs), pairs.shape[1] // 2), (True, transposed)
    return _cast("activation", _make_activation, arguments, shape, (ends, owners), VALUES, layouts, tuple(clamp))


def cast_pair_gradients(
    grad: Tensor,
    pairs: Tensor,
    biases: Tensor | None,
    scales: Tensor,
    clamp: list[float],
    ends: Tensor,
    owners: Tensor,
    halves: bool,
    *,
    straight: bool,
    transposed: bool,
) -> tuple[Any, ...]:
    """The gradients of the arguments of `cast_activation`: `pairs`, any `biases`, and `scales`.

    With `halves`, the transpose has all gates before all ups, as the weight that made `pairs` has.
    """
    tiling, (rows, width) = TILINGS["gradient"], pairs.shape
    grad_scales = scales.new_empty(ceil_div(width, TILE_ROWS) * TILE_ROWS // tiling.columns, rows)
    bias = () if biases is None else (biases, biases.new_empty(len(biases), TILE_ROWS // tiling.rows, width))
    arguments, layouts = (grad, pairs, scales, grad_scales, bias), (straight or not transposed, transposed)
    shape = len(ends), rows, width
    out = _cast("gradient", _make_gradient, arguments, shape, (ends, owners), GRADIENTS, layouts, tuple(clamp), halves)
    return out, *(parts.sum(1) for parts in bias[1:]), grad_scales.sum(0)
