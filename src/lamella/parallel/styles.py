"""Styles that suit any axis."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_map_only

from lamella import spmd
from lamella.errors import UserError
from lamella.parallel.plan import Forward, Style
from lamella.spmd.types import AxisType

Change = tuple[AxisType, AxisType]


def replicated() -> Style:
    """Every rank holds the module's parameters and applies them to different values, so their gradients are summed."""
    return Style({"*": spmd.R})


def boundary(
    inputs: Mapping[str, Change] | None = None,
    *,
    output: Change | None = None,
    parameters: Mapping[str, AxisType] | None = None,
) -> Style:
    """Redistribute named arguments before a module's forward, and its output after, each as `(from, to)`.

    `parameters` are as in a `Style`.
    """
    return Style(parameters or {}, wrap=partial(_boundary, dict(inputs or {}), output))


def _boundary(inputs: dict[str, Change], output: Change | None, module: nn.Module, axis: ProcessGroup) -> Forward:
    inner = module.forward
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    if unknown := inputs.keys() - set(names):
        raise UserError(
            f"The plan redistributes {', '.join(sorted(unknown))}, which {type(module).__name__}.forward does not "
            f"take. Its arguments are {', '.join(names)}."
        )
    by_position = {names.index(name): change for name, change in inputs.items()}

    def move(value: Any, change: Change | None) -> Any:
        if change is None:
            return value
        return tree_map_only(Tensor, lambda x: spmd.redistribute(x, axis, src=change[0], dst=change[1]), value)

    def forward(*args: Any, **kwargs: Any) -> Any:
        moved_args = [move(value, by_position.get(index)) for index, value in enumerate(args)]
        moved_kwargs = {name: move(value, inputs.get(name)) for name, value in kwargs.items()}
        return move(inner(*moved_args, **moved_kwargs), output)

    return forward
