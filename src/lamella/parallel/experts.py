"""Styles for a module that is called with `x, choices, weights`, and whose parameters have a slice for each expert."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from lamella import spmd
from lamella.errors import UserError
from lamella.parallel.dispatch import Routed, Transport, all_to_all_transport
from lamella.parallel.plan import Forward, Style
from lamella.spmd import P, R, S, V

SEQUENCE = S(1)


def over_experts(*, chunks: int = 2, transport: Transport = all_to_all_transport) -> Style:
    """Expert parallelism: each rank holds some of the experts, and the tokens travel to them and back.

    They go in `chunks`, so that the experts work on one while the others travel.
    """
    if chunks < 1:
        raise UserError(f"The tokens travel to their experts in at least 1 chunk, not {chunks}.")
    return Style({"*": S(0)}, wrap=_OverExperts(chunks, transport))


@dataclass(frozen=True)
class _OverExperts:
    chunks: int
    transport: Transport

    def __call__(self, experts: nn.Module, axis: ProcessGroup) -> Forward:
        inner = experts.forward
        # The parameters are cut only after this.
        count = len(next(experts.parameters()))

        # The number of rows that arrive changes with each call, and the compiler would start again for each.
        @torch.compiler.disable
        def forward(x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
            pieces = (each.flatten(0, -2).tensor_split(self.chunks) for each in (x, choices, weights))
            with ExitStack() as stack:
                started = self.transport(list(map(Routed, *pieces)), count, axis)
                dispatches = [stack.enter_context(closing(dispatch)) for dispatch in started]
                for dispatch in dispatches:
                    dispatch.send_back(inner(*dispatch.receive()))
                return torch.cat([dispatch.combine() for dispatch in dispatches]).view(x.shape)

        return forward


def within_experts(width_dims: Mapping[str, int]) -> Style:
    """Tensor parallelism: each rank holds a part of every expert's width, and applies it to the gathered sequence."""
    return Style({name: S(dim) for name, dim in width_dims.items()}, wrap=_within_experts)


def _within_experts(experts: nn.Module, axis: ProcessGroup) -> Forward:
    inner = experts.forward

    def forward(x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        gathered = [spmd.all_gather(each, axis, src=SEQUENCE, dst=R) for each in (x, choices, weights)]
        with spmd.local(axis):
            partial = spmd.reinterpret(inner(*gathered), axis, src=V, dst=P)
        return spmd.reduce_scatter(partial, axis, dst=SEQUENCE)

    return forward


def on_own_tokens() -> Style:
    """Each rank applies the same experts to its own tokens. Only the type checker needs to be told."""
    return Style(wrap=_on_own_tokens)


def _on_own_tokens(experts: nn.Module, axis: ProcessGroup) -> Forward:
    inner = experts.forward

    def forward(x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        with spmd.local(axis):
            out = inner(x, choices, weights)
        return spmd.assert_type_like(out, x)

    return forward
