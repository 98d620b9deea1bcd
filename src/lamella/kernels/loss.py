"""The language head and its loss."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    max_targets: int | None = None,
    vocab_group: ProcessGroup | None = None,
    vocab_start: int = 0,
    chunk_bytes: int = 0,
) -> Tensor:
    if vocab_group is not None:
        raise NotImplementedError
    logits = F.linear(hidden, weight).float()
    return -F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none").view_as(targets)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    token_weights: Tensor | None = None,
    max_targets: int | None = None,
    *,
    vocab_group: ProcessGroup | None = None,
    vocab_start: int = 0,
    chunk_bytes: int = 0,
) -> tuple[Tensor, Tensor]:
    losses = -linear_log_probs(hidden, weight, targets, vocab_group=vocab_group)
    return torch.sum(losses if token_weights is None else losses * token_weights), losses.detach()
