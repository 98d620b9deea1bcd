"""Types for the plain collectives of `torch.distributed`, which write in place and have no backward."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor

from lamella.spmd import mesh
from lamella.spmd.operations import write
from lamella.spmd.tensor_type import Value, tensors_in
from lamella.spmd.transitions import expect, type_transition
from lamella.spmd.types import AxisType, I, P, R, S, SpmdTypeError, V

if TYPE_CHECKING:
    from lamella.spmd.checker import Checker

# Each takes its output first and then its input, but for all_reduce, where they are one tensor.
COLLECTIVES = {
    "all_reduce": "all_reduce P→R",
    "all_gather": "all_gather X→R",
    "all_gather_into_tensor": "all_gather X→R",
    "all_gather_single": "all_gather X→R",
    "reduce_scatter": "reduce_scatter P→X",
    "reduce_scatter_tensor": "reduce_scatter P→X",
    "reduce_scatter_single": "reduce_scatter P→X",
    "all_to_all": "all_to_all X→X",
    "all_to_all_single": "all_to_all X→X",
}


def is_raw_collective(function: Any) -> bool:
    return (
        getattr(function, "__module__", None) == "torch.distributed.distributed_c10d"
        and function.__name__ in COLLECTIVES
    )


def _ends(row: str, source: Value, target: Tensor, listed: bool) -> tuple[AxisType, AxisType]:
    piece: AxisType = V if listed or source.ndim != target.ndim else S(0)
    ends: dict[str, tuple[AxisType, AxisType]] = {
        "all_reduce": (P, R),
        "all_gather": (piece, R),
        "reduce_scatter": (P, piece),
        "all_to_all": (V, V),
    }
    return ends[row.split()[0]]


def type_raw_collective(checker: "Checker", function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
    row = COLLECTIVES[function.__name__]
    input_at = 0 if function.__name__ == "all_reduce" else 1
    bound = inspect.signature(function).bind(*args, **kwargs).arguments
    ordered = list(bound.values())
    sources, targets = tensors_in(ordered[input_at]), tensors_in(ordered[0])
    group, op = bound.get("group") or dist.group.WORLD, bound.get("op", dist.ReduceOp.SUM)
    axes, scope = mesh.factors(group), checker.scope()
    for source in sources:
        value = checker.value(source)
        if axes and value.live and scope.gradients:
            raise SpmdTypeError(
                f"dist.{function.__name__} has no backward, so the gradient would skip it",
                f"use spmd.{row.split()[0]}, or detach the tensor",
            )
        src, dst = _ends(row, value, targets[0], any(isinstance(ordered[at], list) for at in (0, input_at)))
        if op != dist.ReduceOp.SUM:
            # A mean takes anything. A maximum or a product is fine on all but P, whose addends mean nothing.
            for axis in axes:
                if op != dist.ReduceOp.AVG and value.type.kind(axis) is P:
                    expect(value, axis, V)
                value = value._replace(type=value.type.changed(axis, P))
        elif row.startswith("all_gather"):
            for axis in axes:
                if value.type.kind(axis) in (R, I) or (src is V and value.type.sharded_dim(axis) is not None):
                    value = value._replace(type=value.type.changed(axis, V))
        result = type_transition(row, value, group, src, dst, targets[0].ndim, 0, scope)
    for target in targets:
        write(target, replace(result, live=False))
