"""The operators behind the fused loss: the head's matmuls, a chunk of tokens at a time."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lamella.errors import UserError
from lamella.kernels.backend import suits_hopper_matmul, wants_triton
from lamella.kernels.linear.waves import whole_waves
from lamella.kernels.linear.widening import add_matmul
from lamella.kernels.operators import full_precision, operator, widen

IGNORED = -100
# Matmuls are fastest on whole tiles, so the rows of logits and the weight's parts are multiples of this.
TILE = 128
# A matmul sums this many terms at a time. The weight's gradient sums over tokens, so chunks are multiples of it.
DEPTH = 64


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    scale: float | None
    """None if it is 1 and there is no cap, so that the kernels leave it out."""
    soft_cap: float | None


def _round_up(size: int) -> int:
    return (size + TILE - 1) // TILE * TILE


def _parts(weight: Tensor) -> tuple[slice, slice]:
    """The weight's gradient is summed in two parts, so that its fp32 and its rounded form never both exist whole."""
    # Unless the large part is whole waves, cuBLAS may pick tiles that accumulate into fp32 far more slowly.
    cut = whole_waves(weight.shape[0] * 15 // 16 // TILE * TILE, weight.shape[1], weight.device)
    return slice(cut), slice(cut, None)


def _require(condition: Tensor, message: str) -> None:
    if condition.is_cuda:
        torch._assert_async(condition, message)  # an exception would make the host wait
    elif not condition:
        raise UserError(message)


def select_tokens(targets: Tensor, max_targets: int | None) -> Tensor | None:
    """The tokens to compute, which include every real target; None for all."""
    real = targets != IGNORED
    if max_targets is not None:
        _require(real.sum() <= max_targets, "There are more targets than max_targets; raise it or leave it out.")
    if targets.is_cpu:
        return None if real.all() else real.nonzero().squeeze(1)
    if max_targets is None or _round_up(max_targets) >= len(targets):
        return None
    return real.to(torch.uint8).argsort(descending=True, stable=True)[: _round_up(max_targets)]


def _reference_rows_(
    logits: Tensor,
    targets: Tensor,
    scales: Tensor | None,
    lse: Tensor,
    picked: Tensor | None,
    bias: Tensor | None,
    scale: float | None,
    soft_cap: float | None,
) -> None:
    """Given `picked`, fill it and `lse`. Given `scales`, replace the matmul's result by its gradient."""
    scale = scale or 1.0
    wide = widen(logits) if bias is None else widen(logits) + bias.to(lse.dtype)
    if soft_cap is not None:
        wide = (wide * (scale / soft_cap)).tanh_().mul_(soft_cap)
    elif scale != 1:
        wide = wide * scale
    here = (targets >= 0) & (targets < logits.shape[1])
    column = (targets * here).unsqueeze(1)
    if picked is not None:
        torch.logsumexp(wide, 1, out=lse)
        picked.copy_(wide.gather(1, column).squeeze(1).masked_fill(~here, -torch.inf))
    if scales is not None:
        factor = scales.unsqueeze(1) * scale
        if soft_cap is not None:
            factor = factor * (1 - (wide / soft_cap).square_())
        wide.sub_(lse.unsqueeze(1)).exp_().scatter_add_(1, column, -here.unsqueeze(1).to(wide.dtype))
        torch.mul(wide, factor, out=logits)


def _merge_shards_(lse: Tensor, picked: Tensor, group_name: str) -> None:
    group = dist.distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
    local = torch.stack([lse, picked])
    shards = local.new_empty(group.size(), *local.shape)
    dist.all_gather(list(shards), local, group)
    torch.logsumexp(shards[:, 0], 0, out=lse)
    torch.amax(shards[:, 1], 0, out=picked)


def _logits_gradient(
    x: Tensor,
    head: Head,
    targets: Tensor,
    scales: Tensor | None,
    lse: Tensor,
    picked: Tensor,
    out: Tensor,
    group_name: str | None,
) -> None:
    """Fill `lse` and `picked` and, given `scales`, `out` with the gradient of the logits."""
    rows_ = _reference_rows_
    if wants_triton(x):
        from lamella.kernels.loss.cross_entropy_triton import rows_

    torch.mm(x, head.weight.T, out=out)
    transform = (head.bias, head.scale, head.soft_cap)
    rows_(out, targets, scales if group_name is None else None, lse, picked, *transform)
    if group_name is not None:
        _merge_shards_(lse, picked, group_name)
        if scales is not None:
            rows_(out, targets, scales, lse, None, *transform)


def _can_fuse(hidden: Tensor, head: Head) -> bool:
    return wants_triton(hidden) and head.bias is None and suits_hopper_matmul(hidden, head.weight)


def _run_chunks(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    scales: Tensor | None,
    grad_hidden: Tensor | None,
    grad_bias: Tensor | None,
    for_weight: bool,
    chunk_tokens: int,
    group_name: str | None,
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """Fill the two gradients; return each token's log-sum-exp and target logit, and the weight's gradient in parts."""
    weight = head.weight
    tokens, vocab = len(hidden), len(weight)
    wide = torch.promote_types(hidden.dtype, torch.float32)
    lse, picked = hidden.new_empty(tokens, dtype=wide), hidden.new_empty(tokens, dtype=wide)
    # A CPU's bfloat16 matmul reads past the end of a row and multiplies that by zero, which keeps a NaN.
    new = hidden.new_zeros if hidden.is_cpu else hidden.new_empty
    buffer = new(min(chunk_tokens, tokens), _round_up(vocab))[:, :vocab]
    sums: list[Tensor | None] = [None, None] if for_weight else []
    fused = group_name is None and _can_fuse(hidden, head)
    for start in range(0, tokens, chunk_tokens):
        chunk = slice(start, start + chunk_tokens)
        x, chunk_scales = hidden[chunk], None if scales is None else scales[chunk]
        logits = buffer[: len(x)]
        operands = (targets[chunk], chunk_scales, lse[chunk], picked[chunk], logits)
        if fused:
            from lamella.kernels.loss import logits_triton

            x = x.new_empty(x.shape) if grad_hidden is None else grad_hidden[chunk]  # scratch space until it is filled
            factors = logits_triton.logits_gradient(hidden[chunk], weight, *operands, x, head.scale, head.soft_cap)
        else:
            _logits_gradient(x, head, *operands, group_name)
        if grad_bias is not None:
            grad_bias += logits.sum(0, dtype=wide)
        if for_weight:
            sums = [
                logits.T[part] @ x if tokens <= chunk_tokens else add_matmul(total, logits.T[part], x)
                for total, part in zip(sums, _parts(weight), strict=True)
            ]
        if grad_hidden is not None:
            torch.mm(logits, weight, out=grad_hidden[chunk])
            if fused:
                logits_triton.scale_rows_(grad_hidden[chunk], factors)
    return lse, picked, sums


def _new_results(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scales: Tensor | None,
    for_hidden: bool,
    for_weight: bool,
    for_bias: bool,
    *_: Any,
) -> list[Tensor]:
    losses = hidden.new_empty(targets.shape, dtype=torch.promote_types(hidden.dtype, torch.float32))
    gradients = ([hidden] if for_hidden else []) + ([weight[part] for part in _parts(weight)] if for_weight else [])
    return [
        losses,
        *(x.new_empty(x.shape) for x in gradients),
        *([losses.new_empty(weight.shape[0])] if for_bias else []),
    ]


@operator(_new_results)
def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scales: Tensor | None,
    for_hidden: bool,
    for_weight: bool,
    for_bias: bool,
    max_targets: int | None,
    chunk_tokens: int,
    group_name: str | None,
    vocab_start: int,
    scale: float,
    soft_cap: float | None,
) -> list[Tensor]:
    """Each token's loss; then the gradients of `sum(scales * losses)` that are asked for, the weight's in parts."""
    tokens = len(targets)
    selected = select_tokens(targets, max_targets)
    if selected is not None:
        hidden, targets, scales = hidden[selected], targets[selected], None if scales is None else scales[selected]
    ignored = targets == IGNORED
    if for_hidden or for_weight or for_bias:
        scales = widen(~ignored) if scales is None else widen(scales).masked_fill(ignored, 0)
    else:
        scales = None
    grad_hidden = hidden.new_empty(hidden.shape) if for_hidden else None
    grad_bias = widen(weight.new_zeros(len(weight))) if for_bias else None

    bias = None if bias is None else bias.contiguous()
    head = Head(weight, bias, None if scale == 1 and soft_cap is None else scale, soft_cap)
    with full_precision(hidden):
        lse, picked, sums = _run_chunks(
            hidden, head, targets - vocab_start, scales, grad_hidden, grad_bias, for_weight, chunk_tokens, group_name
        )
    # A NaN is passed on, so that the optimizer can skip a step that diverged.
    _require(
        (ignored | (picked != -torch.inf) | ~lse.isfinite()).all(),
        f"A target is outside the vocabulary; each must be a row of the head's weight, or {IGNORED} to be ignored.",
    )

    results = [(lse - picked).masked_fill_(ignored, 0), *([] if grad_hidden is None else [grad_hidden])]
    if selected is not None:
        results = [x.new_zeros(tokens, *x.shape[1:]).index_copy_(0, selected, x) for x in results]
    rounded: list[Tensor] = []
    # The small part goes first, and makes room for the large one.
    for part in reversed(_parts(weight)) if for_weight else ():
        total = sums.pop()
        rounded.insert(0, weight.new_zeros(weight[part].shape) if total is None else total.to(weight.dtype))
        del total
    return results + rounded + ([] if grad_bias is None else [grad_bias])


def _new_joined(factor: Tensor, parts: list[Tensor]) -> Tensor:
    return parts[0].new_empty(sum(part.shape[0] for part in parts), *parts[0].shape[1:])


def _scale_in_pieces(x: Tensor, factor: Tensor, out: Tensor) -> None:
    """PyTorch multiplies mixed dtypes through two fp32 copies, which for a whole head would be a step's peak."""
    for piece, place in zip(x.chunk(16), out.chunk(16), strict=True):
        torch.mul(piece, factor, out=place)


@operator(_new_joined)
def scaled_cat(factor: Tensor, parts: list[Tensor]) -> Tensor:
    """`factor * cat(parts)` in one pass, and without rounding `factor` to the dtype of the parts."""
    scale: Any = _scale_in_pieces
    if wants_triton(parts[0]):
        from lamella.kernels.loss.cross_entropy_triton import scale

    joined = _new_joined(factor, parts)
    for part, out in zip(parts, joined.split([len(part) for part in parts]), strict=True):
        scale(part, factor.reshape(1), out=out)
    return joined
