# mypy: allow-untyped-defs
"""A chunk of the loss on Hopper, without a pass over its logits.

The matmul itself stores `exp(logit - the target's logit)`, for which bf16 has the range. With `mass` their sum, the
gradient of the logits is `(exponentials - mass at the target) * scale / mass`. Only the target's entry is changed here:
the factor belongs to a token, so it is applied to the hidden states and their gradient, which are far smaller.
"""

import triton
import triton.language as tl
from torch import Tensor

from lamella.kernels.loss import matmul_triton
from lamella.kernels.scores_triton import scale_and_cap


@triton.jit
def _load_row(x, row, WIDTH: tl.constexpr):
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    return tl.load(x + row.to(tl.int64) * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _store_row(x, row, values, WIDTH: tl.constexpr):
    column = tl.arange(0, values.shape[0])
    tl.store(x + row.to(tl.int64) * WIDTH + column, values, column < WIDTH)


@triton.jit
def target_logits(x, weight, targets, picked, scale, soft_cap, VOCAB: tl.constexpr, WIDTH: tl.constexpr):
    token = tl.program_id(0)
    # Any logit will do as the shift of a token that has no target.
    target = tl.minimum(tl.maximum(tl.load(targets + token), 0), VOCAB - 1)
    logit = tl.sum(_load_row(x, token, WIDTH) * _load_row(weight, target, WIDTH))
    tl.store(picked + token, scale_and_cap(logit, scale, soft_cap)[0])


@triton.jit
def join_tiles(
    summaries, targets, picked, lse, scales, exponentials, x, scaled_x, factors, scale, soft_cap,
    VOCAB: tl.constexpr, STRIDE: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (VOCAB + COLUMNS - 1) // COLUMNS
    token = tl.program_id(0)
    target, target_logit = tl.load(targets + token), tl.load(picked + token)
    here = (target >= 0) & (target < VOCAB)
    tile = tl.arange(0, triton.next_power_of_2(TILES))
    summary = summaries + token.to(tl.int64) * (2 * TILES)
    shifts = tl.load(summary + 2 * tile, tile < TILES, -float("inf"))
    shift = tl.max(shifts)
    mass = tl.sum(tl.load(summary + 2 * tile + 1, tile < TILES, 0.0) * tl.exp(shifts - shift))
    at_target = tl.exp(target_logit - shift)
    mass = tl.where(mass < at_target, at_target, mass)  # the two matmuls may round the target's logit differently
    tl.store(lse + token, shift + tl.log(mass))

    if scales is not None:
        row = exponentials + token.to(tl.int64) * STRIDE
        if shift > target_logit:  # rare: a loss above 30, so the tiles are on different scales
            for i in range(TILES):
                column = i * COLUMNS + tl.arange(0, COLUMNS)
                values = tl.load(row + column, column < VOCAB).to(tl.float32)
                tl.store(row + column, values * tl.exp(tl.load(summary + 2 * i) - shift), column < VOCAB)
        factor = tl.load(scales + token) / mass
        tl.store(factors + token, factor)
        _store_row(scaled_x, token, _load_row(x, token, WIDTH) * factor, WIDTH)
    tl.debug_barrier()
    if scales is not None:
        slope = 1.0 if scale is None else scale
        if soft_cap is not None:
            slope *= 1 - (target_logit / soft_cap) * (target_logit / soft_cap)
        tl.store(row + target, (at_target - mass) * slope, here)
    tl.store(picked + token, -float("inf"), ~here)


@triton.jit
def scale_rows(x, factors, WIDTH: tl.constexpr):
    token = tl.program_id(0)
    _store_row(x, token, _load_row(x, token, WIDTH) * tl.load(factors + token), WIDTH)


def logits_gradient(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    scales: Tensor | None,
    lse: Tensor,
    picked: Tensor,
    out: Tensor,
    scaled_x: Tensor,
    scale: float | None,
    soft_cap: float | None,
) -> Tensor:
    """Fill the arguments from `lse` to `scaled_x`. With the result `f`, the gradient of `x @ weight.T` is `f * out`.

    `scaled_x` is `f * x`.
    """
    (tokens, width), vocab = x.shape, len(weight)
    target_logits[(tokens,)](x, weight, targets, picked, scale, soft_cap, vocab, width)
    summaries = matmul_triton.exponentiate_logits(x, weight, picked, None if scales is None else out, scale, soft_cap)
    factors = lse.new_empty(tokens)
    columns = matmul_triton.COLUMNS.value
    join_tiles[(tokens,)](
        summaries, targets, picked, lse, scales, out, x, scaled_x, factors, scale, soft_cap,
        vocab, out.stride(0), columns, width,
    )  # fmt: skip
    return factors


def scale_rows_(x: Tensor, factors: Tensor) -> None:
    scale_rows[(len(x),)](x, factors, x.shape[1])
