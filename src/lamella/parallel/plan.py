"""How a model is cut and sharded, declared beside it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from lamella.backward.blocks import find_blocks
from lamella.errors import UserError
from lamella.parallel.layout import Layout, Split, require_workable
from lamella.parallel.pipeline_schedules import find_schedule
from lamella.spmd import S
from lamella.spmd.types import AxisType

# The axes along which a plan shards modules. A module's styles nest in this order, from the inside out.
STYLED_AXES = ("ep", "tp", "cp")

Forward = Callable[..., Any]


class Microbatch(NamedTuple):
    """One call of the model, on whole rows. `finish` turns its outputs into the scalar to differentiate."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    finish: Callable[[Any], Tensor]


@dataclass(frozen=True)
class Style:
    """What becomes of one module along one axis.

    `parameters` maps patterns of names inside the module to SPMD types: `S(d)` shards a parameter, `R` replicates it
    and sums its gradient, and `I`, the default, replicates it as it is. `wrap(module, axis)` returns the module's new
    forward, which communicates around the old one. Modules always compute on plain local tensors.
    """

    parameters: Mapping[str, AxisType] = field(default_factory=dict)
    wrap: Callable[[Any, ProcessGroup], Forward] | None = None
    uneven: bool = False
    """Whether `wrap` copes with shards of different sizes. They are cut as by `torch.chunk`."""


@dataclass(frozen=True)
class Plan:
    """How to spread a model over a mesh. `Plan()` suits any module under `dp` and `fsdp`.

    `tp`, `cp` and `ep` map module names to styles. In a name, `*` stands for one component; the model itself is `""`.
    Where two styles give a parameter a type, the later one wins.
    """

    blocks: str | None = None
    """The name of the ModuleDict, ModuleList or Sequential whose children are the units of FSDP and of pipelining.
    Without it, FSDP takes the model's outermost stack of layers."""
    first: tuple[str, ...] = ()
    """The children that only the first pipeline stage keeps. They are None on the others."""
    last: tuple[str, ...] = ()
    """Likewise for the last stage."""
    tp: Mapping[str, Style] = field(default_factory=dict)
    cp: Mapping[str, Style] = field(default_factory=dict)
    ep: Mapping[str, Style] = field(default_factory=dict)
    splits: Sequence[Split] = ()
    """Sizes that a layout must divide, beyond those of the sharded parameters."""
    pad: Callable[[Microbatch, int], Microbatch] | None = None
    """Lengthens a microbatch's sequences to a multiple of the given number, tp × cp."""

    def check(self, model: nn.Module, layout: Layout, schedule: str = "1f1b", world_size: int | None = None) -> None:
        """Refuse a layout that cannot run this model, naming the nearest ones that can. It needs no ranks."""
        require_workable(layout, world_size or layout.world_size, self.problems(model, schedule))

    def problems(self, model: nn.Module, schedule: str = "1f1b") -> Callable[[Layout], Iterator[str]]:
        """A function that gives the reasons, if any, why a layout cannot run this model."""
        blocks = len(self.named_blocks(model))
        stages = find_schedule(schedule).stages_per_rank
        splits = [*self.splits, *self._parameter_splits(model)]

        def reasons(layout: Layout) -> Iterator[str]:
            for axis in STYLED_AXES:
                if getattr(layout, axis) > 1 and not getattr(self, axis):
                    yield f"the plan of {type(model).__name__} has no styles for {axis}"
            if layout.pp > 1 and self.blocks is None:
                yield f"the plan of {type(model).__name__} names no blocks to cut into pipeline stages"
            elif layout.pp > 1 and layout.pp * stages > blocks:
                yield f"the schedule {schedule} would cut {layout.pp * stages} stages from only {blocks} blocks"
            # The first says it best: the later ones are mostly its consequences.
            yield from [problem for split in splits for problem in split.problems(layout)][:1]

        return reasons

    def padded(self, microbatch: Microbatch, multiple: int) -> Microbatch:
        return microbatch if self.pad is None or multiple == 1 else self.pad(microbatch, multiple)

    def named_blocks(self, model: nn.Module) -> dict[str, nn.Module]:
        if self.blocks is None:
            return find_blocks(model)
        try:
            children = model.get_submodule(self.blocks).named_children()
            return {f"{self.blocks}.{name}".removeprefix("."): child for name, child in children}
        except AttributeError:
            raise UserError(f"The plan's blocks, {self.blocks!r}, are no module of {type(model).__name__}.") from None

    def styled_modules(self, model: nn.Module, axis: str) -> Iterator[tuple[str, nn.Module, Style]]:
        """The modules of the whole model that have a style along an axis, in the plan's order."""
        modules = [(name, name.split("."), module) for name, module in model.named_modules(remove_duplicate=False)]
        for pattern, style in getattr(self, axis).items():
            parts = pattern.split(".")
            matches = [
                (name, module, style)
                for name, path, module in modules
                if len(path) == len(parts) and bool(name) == bool(pattern) and all(map(fnmatchcase, path, parts))
            ]
            if not matches:
                close = get_close_matches(pattern, [name for name, _, _ in modules], n=1)
                raise UserError(
                    f"The plan's {axis} styles name {pattern!r}, which matches no module of {type(model).__name__}. "
                    + (f"The closest is {close[0]!r}." if close else "Use the names from named_modules().")
                )
            yield from matches

    def parameter_types(self, model: nn.Module, axis: str) -> dict[str, AxisType]:
        """The SPMD types that the styles give to parameters along an axis."""
        return {name: kind for name, kind, _ in self._typed_parameters(model, axis)}

    def _typed_parameters(self, model: nn.Module, axis: str) -> Iterator[tuple[str, AxisType, Style]]:
        for prefix, module, style in self.styled_modules(model, axis):
            for name, _ in module.named_parameters(remove_duplicate=False):
                for pattern, kind in style.parameters.items():
                    if fnmatchcase(name, pattern):
                        yield f"{prefix}.{name}".removeprefix("."), kind, style

    def _parameter_splits(self, model: nn.Module) -> list[Split]:
        splits: dict[tuple[int, str], Split] = {}
        for axis in STYLED_AXES:
            for name, kind, style in self._typed_parameters(model, axis):
                if isinstance(kind, S) and not style.uneven:
                    shape = model.get_parameter(name).shape
                    if not -len(shape) <= kind.dim < len(shape):
                        raise UserError(f"The plan makes {name} {kind} along {axis}, but its shape is {list(shape)}.")
                    what = f"entries along dimension {kind.dim} of {name}"
                    splits.setdefault((shape[kind.dim], axis), Split(what, shape[kind.dim], (axis,)))
        return list(splits.values())
