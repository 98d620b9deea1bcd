"""Moves tokens to their experts and back, in fixed shapes and without a wait for the device."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamella.kernels.backend import wants_triton
from lamella.kernels.operators import operator, refuse_second_derivative, widen
from lamella.spmd import rules, with_rule

TILE_ROWS = 128


class Routes(NamedTuple):
    """Where the copies of each token lie once they are sorted by expert.

    Tiled routes pad each expert's rows with zeros to whole tiles, and to one at least, so that no tile of a grouped
    matmul has two experts. What lies in the rows after the last expert's is undefined.
    """

    slots: Tensor
    """`[tokens, choices]`: the row of each copy."""
    filled: Tensor
    """`[experts]`: where each expert's tokens end."""
    ends: Tensor
    """`[experts]`: where its padding ends."""
    owners: Tensor | None
    """`[tiles]`: the expert of each tile, if they are tiled."""

    @property
    def rows(self) -> int:
        return self.slots.numel() if self.owners is None else len(self.owners) * TILE_ROWS

    def arrange(self, values: Tensor) -> Tensor:
        """`[tokens, choices]` to `[rows]`."""
        return values.new_zeros(self.rows).scatter(0, self.slots.flatten(), values.flatten())


def expert_runs(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert and its rows. The host waits for `ends`."""
    return enumerate(slice(*bounds) for bounds in pairwise([0, *ends.tolist()]))


def routes_type(routes: Routes) -> Any:
    """For a rule: the type of `[rows]` that were sorted by these routes."""
    rules.ignore(*routes)
    return rules.einsum("__->_", routes.slots)


def _top_rule(*, scores: Tensor) -> Any:
    return rules.einsum("..._->..._", scores)._replace(live=False)


@with_rule(_top_rule)
def top_experts(scores: Tensor, count: int) -> Tensor:
    """The places of the `count` highest scores along the last dimension."""
    scores = scores.detach()
    return _top_experts(scores.contiguous(), count) if wants_triton(scores) else scores.topk(count).indices


def _sort_rule(*, choices: Tensor) -> Any:
    by_expert = rules.einsum("__->_", choices)
    return rules.einsum("__->__", choices), by_expert, by_expert, by_expert


@with_rule(_sort_rule)
def sort_by_expert(choices: Tensor, experts: int, tiled: bool) -> Routes:
    """The routes for `choices` `[tokens, choices]`. Within an expert, tokens keep their order."""
    slots, filled, ends, owners = _grouped_order(choices, experts, tiled)
    return Routes(slots, filled, ends, owners if tiled else None)


def _permute_rule(*, x: Tensor, routes: Routes) -> Any:
    return rules.einsum("_d,_->_d", x, routes_type(routes), linear_in=(0,))


@with_rule(_permute_rule)
def permute(x: Tensor, routes: Routes) -> Tensor:
    """Copy `[tokens, width]` to `[rows, width]`."""
    if wants_triton(x):
        return Permute.apply(x.contiguous(), routes.slots, routes.filled, routes.ends, routes.rows)
    copies = widen(x)[:, None].expand(*routes.slots.shape, x.shape[1]).flatten(0, 1).to(x.dtype)
    return x.new_zeros(routes.rows, x.shape[1]).index_copy(0, routes.slots.flatten(), copies)


@with_rule(_permute_rule)
def combine(x: Tensor, routes: Routes) -> Tensor:
    """Sum each token's rows in fp32, from `[rows, width]` to `[tokens, width]`: the transpose of `permute`."""
    if wants_triton(x):
        return Combine.apply(x.contiguous(), routes.slots, routes.filled, routes.ends)
    return widen(x.index_select(0, routes.slots.flatten())).unflatten(0, routes.slots.shape).sum(1).to(x.dtype)


class Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: Tensor, filled: Tensor, ends: Tensor, rows: int) -> Tensor:
        ctx.save_for_backward(slots)
        return _permute(x, slots, filled, ends, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("permute")
        return _combine(grad.contiguous(), *ctx.saved_tensors), None, None, None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: Tensor, filled: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(slots, filled, ends)
        ctx.rows = x.shape[0]
        return _combine(x, slots)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("combine")
        slots, filled, ends = ctx.saved_tensors
        return _permute(grad.contiguous(), slots, filled, ends, ctx.rows), None, None, None


def _new_choices(scores: Tensor, count: int) -> Tensor:
    return scores.new_empty((*scores.shape[:-1], count), dtype=torch.int64)


@operator(_new_choices)
def _top_experts(scores: Tensor, count: int) -> Tensor:
    from lamella.kernels.moe import permute_triton

    permute_triton.top(scores, choices := _new_choices(scores, count))
    return choices


def _new_order(choices: Tensor, experts: int, tiled: bool) -> tuple[Tensor, ...]:
    sizes = (experts, experts, choices.numel() // TILE_ROWS + experts)
    return choices.new_empty(choices.shape), *(choices.new_empty(size, dtype=torch.int32) for size in sizes)


@operator(_new_order)
def _grouped_order(choices: Tensor, experts: int, tiled: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """An operator, so that selective recomputation keeps the order along with the matmuls that were made in it."""
    # A radix sort takes a pass for each byte.
    keys, order = choices.flatten().to(torch.uint8 if experts <= 256 else torch.int32).sort(stable=True)
    keys = keys.int()
    steps = torch.arange(max(len(keys), experts + 1, tiles := len(keys) // TILE_ROWS + experts), device=keys.device)
    bounds = torch.searchsorted(keys, steps[: experts + 1].int())
    counts = bounds.diff()
    sizes = ((counts + TILE_ROWS - 1) // TILE_ROWS).clamp(min=1) * TILE_ROWS if tiled else counts
    ends = sizes.cumsum(0)
    starts = ends - sizes
    rows = steps[: len(keys)] + (starts - bounds[:-1]).index_select(0, keys)
    slots = torch.empty_like(order).scatter_(0, order, rows).view(choices.shape)
    owners = torch.searchsorted(ends, steps[:tiles] * TILE_ROWS, right=True, out_int32=True)
    return slots, (starts + counts).int(), ends.int(), owners


@operator(lambda x, slots, filled, ends, rows: x.new_empty(rows, x.shape[1]))
def _permute(x: Tensor, slots: Tensor, filled: Tensor, ends: Tensor, rows: int) -> Tensor:
    from lamella.kernels.moe import permute_triton

    permute_triton.permute(x, slots, filled, ends, out := x.new_empty(rows, x.shape[1]))
    return out


@operator(lambda x, slots: x.new_empty(slots.shape[0], x.shape[1]))
def _combine(x: Tensor, slots: Tensor) -> Tensor:
    from lamella.kernels.moe import permute_triton

    permute_triton.combine(x, slots, out := x.new_empty(len(slots), x.shape[1]))
    return out
