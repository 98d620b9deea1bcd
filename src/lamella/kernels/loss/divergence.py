"""The KL divergence between two language heads, fused so that neither one's logits ever exist whole."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamella.errors import UserError
from lamella.kernels.backend import wants_triton
from lamella.kernels.linear.widening import add_matmul
from lamella.kernels.loss.chunks import DEPTH, IGNORED, scaled_cat, select_tokens
from lamella.kernels.loss.cross_entropy import NO_GRADIENTS, default_chunk_tokens
from lamella.kernels.operators import check_floats, full_precision, refuse_second_derivative, widen


class Logits(NamedTuple):
    """Logits that have not been computed: `scale * (hidden @ weight.T + bias)`, and then the soft cap."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    soft_cap: float | None = None


def linear_kl(
    student: Logits,
    teacher: Logits,
    targets: Tensor,
    *,
    reverse: bool = False,
    max_targets: int | None = None,
    chunk_tokens: int | None = None,
) -> tuple[Tensor, Tensor]:
    """KL(teacher || student), or the `reverse`, where `targets` is not -100: its sum, and each token's own, detached.

    Only the student gets gradients. `max_targets` and `chunk_tokens` are those of `linear_cross_entropy`, and a chunk
    takes as much memory as it does there.
    """
    for side in (student, teacher):
        check_floats("The KL loss", hidden=side.hidden, weight=side.weight)
        if side.hidden.shape != (*targets.shape, side.weight.shape[1]) or len(side.weight) != len(student.weight):
            raise UserError(
                f"The KL loss needs hidden as {[*targets.shape, 'd']} and weight as {[len(student.weight), 'd']}, not "
                f"{list(side.hidden.shape)} and {list(side.weight.shape)}."
            )
    hidden, weight, bias = student[:3]
    chunk_tokens = chunk_tokens or default_chunk_tokens(len(weight), weight.dtype, hidden.is_cpu)
    # The kernel holds the two models' logits, and the reference several more of their size in fp32.
    chunk_tokens //= 2 if wants_triton(hidden) else 16 // weight.itemsize
    chunk_tokens = chunk_tokens // DEPTH * DEPTH or max(chunk_tokens, 1)
    wanted = tuple(x is not None and x.requires_grad and torch.is_grad_enabled() for x in student[:3])
    rest = _Rest(student.scale, student.soft_cap, teacher, targets, reverse, max_targets, chunk_tokens)
    total, divergences = _LinearKl.apply(hidden, weight, bias, wanted, rest)
    return total, divergences.detach()


class _Rest(NamedTuple):
    """The arguments that get no gradient."""

    scale: float
    soft_cap: float | None
    teacher: Logits
    targets: Tensor
    reverse: bool
    max_targets: int | None
    chunk_tokens: int


class _LinearKl(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, wanted: tuple[bool, ...], rest: _Rest
    ) -> tuple[Tensor, Tensor]:
        # In fp16, gradients made early would miss the loss scale that keeps them in range.
        is_early = hidden.dtype != torch.float16
        divergences, gradients = _run_chunks(hidden, weight, bias, wanted if is_early else NO_GRADIENTS, rest, 1.0)
        ctx.save_for_backward(*(gradients if is_early else (hidden, weight, bias)))
        ctx.later = None if is_early else (wanted, rest)
        return divergences.sum(), divergences

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("linear_kl")
        if ctx.later:
            return *_run_chunks(*ctx.saved_tensors, *ctx.later, grad)[1], None, None  # type: ignore[call-arg]
        return *(None if each is None else scaled_cat(grad, [each]) for each in ctx.saved_tensors), None, None


def _run_chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, wanted: tuple[bool, ...], rest: _Rest, factor: Tensor | float
) -> tuple[Tensor, list[Tensor | None]]:
    """Each token's divergence, and the `wanted` gradients of `factor` times their sum."""
    teacher, targets, (for_hidden, for_weight, for_bias) = rest.teacher, rest.targets.flatten(), wanted
    rows_ = _reference_rows_
    if wants_triton(hidden):
        from lamella.kernels.loss.divergence_triton import rows_

    if (tokens := select_tokens(targets, rest.max_targets)) is None:
        tokens = torch.arange(len(targets), device=targets.device)
    ours, theirs = (x.reshape(len(targets), x.shape[-1]) for x in (hidden, teacher.hidden))
    real = (targets != IGNORED).to(torch.promote_types(hidden.dtype, torch.float32))
    divergences = torch.zeros_like(real)
    grad_hidden, grad_weight = torch.zeros_like(ours) if for_hidden else None, None
    grad_bias = real.new_zeros(len(weight)) if for_bias else None
    transforms = (bias, rest.scale, rest.soft_cap), teacher[2:]
    with full_precision(hidden):
        for chunk in tokens.split(rest.chunk_tokens) if len(tokens) else ():
            x, scales = ours[chunk], real[chunk] * factor if any(wanted) else None
            logits = x @ weight.T
            divergences[chunk] = rows_(logits, theirs[chunk] @ teacher.weight.T, scales, *transforms, rest.reverse)
            if grad_hidden is not None:
                grad_hidden[chunk] = logits @ weight
            if for_weight:
                grad_weight = add_matmul(grad_weight, logits.T, x)
            if grad_bias is not None:
                grad_bias += logits.sum(0, dtype=real.dtype)
            del logits
    if for_weight:
        grad_weight = torch.zeros_like(weight) if grad_weight is None else grad_weight.to(weight.dtype)
    grad_hidden = None if grad_hidden is None else grad_hidden.view(hidden.shape)
    return divergences.masked_fill_(real == 0, 0).view(rest.targets.shape), [grad_hidden, grad_weight, grad_bias]


def _reference_rows_(
    student: Tensor,
    teacher: Tensor,
    scales: Tensor | None,
    ours: tuple[Any, ...],
    theirs: tuple[Any, ...],
    reverse: bool,
) -> Tensor:
    """Each row's divergence, from the two matmuls' results. Given `scales`, the student's becomes its gradient."""
    (log_p, slope), (log_q, _) = _log_softmax(student, *ours), _log_softmax(teacher, *theirs)
    if reverse:
        gap = log_q.neg_().add_(log_p)
        divergences = (log_p.exp_() * gap).sum(1)
        gradient = gap.sub_(divergences[:, None]).mul_(log_p)
    else:
        divergences = (log_q - log_p).mul_(log_q.exp_()).sum(1)
        gradient = log_p.exp_().sub_(log_q)
    if scales is not None:
        student.copy_(gradient.mul_(slope).mul_(scales[:, None]))
    return divergences


def _log_softmax(x: Tensor, bias: Tensor | None, scale: float, soft_cap: float | None) -> tuple[Tensor, Any]:
    """With the derivative of the logits by `x`."""
    x = widen(x) if bias is None else widen(x) + bias
    if soft_cap is None:
        return (x if scale == 1 else x * scale).log_softmax(1), scale
    squashed = (x * (scale / soft_cap)).tanh_()
    return (squashed * soft_cap).log_softmax(1), squashed.square_().neg_().add_(1).mul_(scale)
