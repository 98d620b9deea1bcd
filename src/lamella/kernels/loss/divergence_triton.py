# mypy: allow-untyped-defs
"""A Triton kernel that turns two models' chunks of logits into divergences and, in place, the student's gradient."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamella.kernels.scores_triton import logits_of


@triton.jit
def _load(row, column, transform, VOCAB: tl.constexpr):
    """The logits and their derivative. Those past the end are low but finite, so that their terms are 0, not NaN."""
    x, slope = logits_of(tl.load(row + column, column < VOCAB, 0.0), column, transform, VOCAB)
    return tl.where(column < VOCAB, x, -1e30), slope


@triton.jit
def _log_sum_exp(row, transform, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    top, mass = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        x = _load(row, start + tl.arange(0, BLOCK), transform, VOCAB)[0]
        new_top = tl.maximum(top, tl.max(x))
        mass = mass * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
        top = new_top
    return top + tl.log(mass)


@triton.jit
def divergence_rows(
    student, teacher, scales, divergences, ours, theirs,
    REVERSE: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    student, teacher = student + token.to(tl.int64) * VOCAB, teacher + token.to(tl.int64) * VOCAB
    our_mass, their_mass = _log_sum_exp(student, ours, VOCAB, BLOCK), _log_sum_exp(teacher, theirs, VOCAB, BLOCK)
    terms = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        column = start + tl.arange(0, BLOCK)
        log_p = _load(student, column, ours, VOCAB)[0] - our_mass
        log_q = _load(teacher, column, theirs, VOCAB)[0] - their_mass
        terms += tl.exp(log_p) * (log_p - log_q) if REVERSE else tl.exp(log_q) * (log_q - log_p)
    divergence = tl.sum(terms)
    tl.store(divergences + token, divergence)

    if scales is not None:
        scale = tl.load(scales + token)
        for start in range(0, VOCAB, BLOCK):
            column = start + tl.arange(0, BLOCK)
            x, slope = _load(student, column, ours, VOCAB)
            log_p, log_q = x - our_mass, _load(teacher, column, theirs, VOCAB)[0] - their_mass
            gradient = tl.exp(log_p) * (log_p - log_q - divergence) if REVERSE else tl.exp(log_p) - tl.exp(log_q)
            tl.store(student + column, gradient * (scale * slope), column < VOCAB)


def rows_(
    student: Tensor,
    teacher: Tensor,
    scales: Tensor | None,
    ours: tuple[Any, ...],
    theirs: tuple[Any, ...],
    reverse: bool,
) -> Tensor:
    tokens, vocab = student.shape
    divergences = student.new_empty(tokens, dtype=torch.float32)
    block = min(triton.next_power_of_2(vocab), 4096)
    with torch.cuda.device_of(student):
        divergence_rows[(tokens,)](
            student, teacher, scales, divergences, ours, theirs, reverse, vocab, block, num_warps=max(block // 256, 1)
        )
    return divergences
