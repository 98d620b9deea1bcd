"""What frozen weights add to a plan: the cost of dequantizing them, and an embedding that can stay on the host."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from lamella.models.quantized import packed_matrices
from lamella.residency import mapped_from_host
from lamella.state.weights import tied_names


class Dequantizing(NamedTuple):
    """In elements of the packed weights."""

    at_once: int = 0
    """The most that exist as floats at a time."""
    each_pass: int = 0


def count_dequantizing(model: nn.Module) -> Dequantizing:
    packed = packed_matrices(model)
    at_once = max((each.dequantized_at_once for each in packed), default=0)
    return Dequantizing(at_once, sum(math.prod(each.shape) for each in packed))


def idle_embeddings(model: nn.Module, blocks: Sequence[str]) -> list[nn.Embedding]:
    """Those that are yet to be loaded, and of which a step only ever reads the rows of its tokens."""
    tied = {name for names in tied_names(model) for name in names}
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and module.weight.is_meta and not module.weight.requires_grad
        if f"{name}.weight" not in tied and not name.startswith(tuple(f"{block}." for block in blocks))
    ]


def keep_on_host(embeddings: Sequence[nn.Embedding], device: torch.device) -> None:
    for each in embeddings:
        each.weight = nn.Parameter(mapped_from_host(each.weight.shape, each.weight.dtype, device), requires_grad=False)
