# mypy: allow-untyped-defs
"""Triton kernels that turn a chunk of logits into losses and, in place, into their own gradient."""

import math

import triton
import triton.language as tl
from torch import Tensor

from lamella.kernels import backend
from lamella.kernels.scores_triton import LOG2_E, logits_of
from lamella.kernels.sizes import ceil_div

# By the largest vocabulary that they serve: elements a step, and threads.
ROWS = {4096: (1024, 128), 65536: (16384, 512), math.inf: (32768, 1024)}


@triton.jit
def _load_logits(row, start, transform, VOCAB: tl.constexpr, BLOCK: tl.constexpr, EVICT: tl.constexpr):
    # Rows are padded, so the load is masked in whole groups of 8 and stays wide.
    column = start + tl.arange(0, BLOCK)
    x = tl.load(row + column, column < (VOCAB + 7) // 8 * 8, -float("inf"), eviction_policy=EVICT)
    x, slope = logits_of(x, column, transform, VOCAB)
    if VOCAB % 8 != 0 or transform[2] is not None:
        x = tl.where(column < VOCAB, x, -float("inf"))
    return x, slope


@triton.jit
def cross_entropy_rows(
    logits, targets, scales, lse, picked, transform,
    STRIDE: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """Given `picked`, store a row's log-sum-exp and target logit. Given `scales`, write its gradient over it."""
    STEPS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    token = tl.program_id(0)
    row = logits + token.to(tl.int64) * STRIDE
    target = tl.load(targets + token)
    here = (target >= 0) & (target < VOCAB)
    target = tl.where(here, target, 0)
    target_logit, target_slope = logits_of(tl.load(row + target), target, transform, VOCAB)

    if picked is None:
        log_mass = tl.load(lse + token)
    else:
        # Each thread keeps a running maximum and sum of its own, so that the loop needs no barrier.
        top = tl.full((THREADS,), -1e30, tl.float32)
        mass = tl.zeros((THREADS,), tl.float32)
        for step in range(STEPS):
            x = _load_logits(row, step * BLOCK, transform, VOCAB, BLOCK, "")[0]
            x = x.reshape(BLOCK // THREADS // 8, THREADS, 8)
            new_top = tl.maximum(top, tl.max(tl.max(x, 2), 0) * LOG2_E)
            mass = mass * tl.exp2(top - new_top) + tl.sum(tl.sum(tl.exp2(x * LOG2_E - new_top[None, :, None]), 2), 0)
            top = new_top
        row_top = tl.max(top)
        log_mass = (row_top + tl.log2(tl.sum(mass * tl.exp2(top - row_top)))) / LOG2_E
        tl.store(lse + token, log_mass)
        tl.store(picked + token, tl.where(here, target_logit, -float("inf")))

    if scales is not None:
        scale = tl.load(scales + token)
        tl.debug_barrier()  # every thread has read the target's logit
        # Backwards, since the end of the row is the likeliest to be in the cache still.
        for step in range(STEPS):
            start = (STEPS - 1 - step) * BLOCK
            x, slope = _load_logits(row, start, transform, VOCAB, BLOCK, "evict_first")
            column = start + tl.arange(0, BLOCK)
            gradient = tl.exp2(x * LOG2_E - log_mass * LOG2_E) * (scale * slope)
            tl.store(row + column, gradient, column < (VOCAB + 7) // 8 * 8, eviction_policy="evict_first")
        tl.debug_barrier()
        tl.store(row + target, (tl.exp(target_logit - log_mass) - 1) * (scale * target_slope), here)


@triton.jit(do_not_specialize=["size"])
def scale_copy(source, factor, out, size: tl.int64, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    index = start + tl.arange(0, BLOCK)
    if start + BLOCK <= size:
        tl.store(out + index, tl.load(source + index).to(tl.float32) * tl.load(factor))
    else:
        tl.store(out + index, tl.load(source + index, index < size).to(tl.float32) * tl.load(factor), index < size)


def rows_(
    logits: Tensor,
    targets: Tensor,
    scales: Tensor | None,
    lse: Tensor,
    picked: Tensor | None,
    bias: Tensor | None,
    scale: float | None,
    soft_cap: float | None,
) -> None:
    tokens, vocab = logits.shape
    block, threads = next(config for largest, config in ROWS.items() if vocab <= largest)
    cross_entropy_rows[(tokens,)](
        logits, targets, scales, lse, picked, (bias, scale, soft_cap), logits.stride(0), vocab, block, threads,
        num_warps=threads // backend.warp_size(logits.device),
    )  # fmt: skip


def scale(source: Tensor, factor: Tensor, *, out: Tensor) -> None:
    scale_copy[(ceil_div(source.numel(), 2048),)](source, factor, out, source.numel(), BLOCK=2048, num_warps=8)
