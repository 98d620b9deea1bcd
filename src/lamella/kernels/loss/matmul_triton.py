# mypy: allow-untyped-defs
"""The head's matmul for Hopper, which turns each tile of logits into exponentials on the chip.

Each program takes every `num_programs`-th tile. Its loops are flattened, so that the operands of its next tile arrive
while it finishes this one.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lamella.kernels import backend
from lamella.kernels.scores_triton import LOG2_E, scale_and_cap
from lamella.kernels.sizes import ceil_div
from lamella.kernels.tiles_triton import corner_in_bands, cut_columns

ROWS, COLUMNS, DEPTH = tl.constexpr(128), tl.constexpr(256), tl.constexpr(64)
# A tile leaves in this many runs of columns, since they pass through shared memory.
PIECES = tl.constexpr(4)


@triton.jit
def _corner(tile, tokens, VOCAB: tl.constexpr):
    row, column = corner_in_bands(tile, tl.cdiv(tokens, ROWS), (VOCAB + COLUMNS - 1) // COLUMNS)
    return row * ROWS, column * COLUMNS


@triton.jit
def _finish(tile, row, column, arguments, VOCAB: tl.constexpr):
    shifts, summaries, exponentials, scale, soft_cap, tokens = arguments
    tile, slope = scale_and_cap(tile, scale, soft_cap)
    token = row + tl.arange(0, ROWS)
    if VOCAB // COLUMNS * COLUMNS < VOCAB:
        tile = tl.where(tl.arange(0, COLUMNS)[None, :] < VOCAB - column, tile, -float("inf"))
    shift, top = tl.load(shifts + token, token < tokens, 0.0), tl.max(tile, 1)
    # Far above the target's logit, the exponentials could overflow. Such a tile takes a shift of its own.
    shift = tl.where(top > shift + 30, top, shift)
    values = tl.exp2(tile * LOG2_E - (shift * LOG2_E)[:, None])
    summary = summaries + (token.to(tl.int64) * tl.cdiv(VOCAB, COLUMNS) + column // COLUMNS) * 2
    tl.store(summary, shift, token < tokens)
    tl.store(summary + 1, tl.sum(values, 1), token < tokens)
    if exponentials is not None:
        pieces = cut_columns((values * slope).to(tl.bfloat16), PIECES)
        for i in tl.static_range(PIECES):
            exponentials.store([row, column + i * (COLUMNS // PIECES)], pieces[i])


@triton.jit(do_not_specialize=["tokens"])
def logits_matmul(
    x, weight, shifts, summaries, exponentials, scale, soft_cap, tokens, VOCAB: tl.constexpr, INNER: tl.constexpr
):
    first, stride = tl.program_id(0), tl.num_programs(0)
    # The two ends of a turn are in different stages of the pipeline; counting apart keeps them independent.
    finished = first - stride
    for turn in tl.range(tl.cdiv(tl.cdiv(tokens, ROWS) * tl.cdiv(VOCAB, COLUMNS) - first, stride), flatten=True):
        row, column = _corner(first + turn * stride, tokens, VOCAB)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, INNER, DEPTH):
            total = tl.dot(x.load([row, k]), weight.load([column, k]).T, total)
        finished += stride
        row, column = _corner(finished, tokens, VOCAB)
        _finish(total, row, column, (shifts, summaries, exponentials, scale, soft_cap, tokens), VOCAB)


def exponentiate_logits(
    x: Tensor, weight: Tensor, shifts: Tensor, out: Tensor | None, scale: float | None, soft_cap: float | None
) -> Tensor:
    """Fill `out` with `exp(x @ weight.T - shifts)`, and return `[tokens, tiles, 2]`: each tile's shift and sum.

    A tile whose logits are far above the token's shift takes its own maximum instead, so nothing overflows. With
    a scale or a cap on the logits, `out` is also multiplied by their derivative.
    """
    rows, columns, depth, blocks = ROWS.value, COLUMNS.value, DEPTH.value, TensorDescriptor.from_tensor
    summaries = shifts.new_empty(len(x), ceil_div(len(weight), columns), 2)
    programs = min(ceil_div(len(x), rows) * summaries.shape[1], backend.multiprocessors(x.device))
    logits_matmul[(programs,)](
        blocks(x, [rows, depth]), blocks(weight, [columns, depth]), shifts, summaries,
        None if out is None else blocks(out, [rows, columns // PIECES.value]), scale, soft_cap, len(x), *weight.shape,
        num_warps=8, num_stages=4,
    )  # fmt: skip
    return summaries
