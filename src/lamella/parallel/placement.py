"""Where each parameter lives and over which ranks its gradient is summed. Both follow from its SPMD types."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from lamella.errors import UserError
from lamella.parallel.mesh import VIEWS, Mesh
from lamella.parallel.plan import STYLED_AXES, Plan
from lamella.spmd import I, R, S
from lamella.spmd.types import AxisType

Axes = tuple[str, ...]


@dataclass(frozen=True)
class Placement:
    """One parameter of the whole model. Every rank computes the same placement for it."""

    name: str
    """The first of its names, if it is tied."""
    shape: torch.Size
    dtype: torch.dtype
    trainable: bool
    types: Mapping[str, AxisType]
    """Its type while the model computes, along each axis but pp that has several ranks."""
    fsdp: Axes
    """The axes over which FSDP shards its first dimension at rest, and so also sums its gradient."""
    block: str | None
    unit: str
    """The name of the module with whose forward FSDP gathers it."""
    pp_ranks: tuple[int, ...]
    """The positions along pp that hold it."""
    stage_count: int
    """How many pipeline stages use it."""

    @property
    def shards(self) -> list[tuple[str, int]]:
        """The axes that cut it while the model computes, outermost first, each with the dimension that it cuts."""
        return [(axis, kind.dim % len(self.shape)) for axis, kind in self.types.items() if isinstance(kind, S)]

    @property
    def summed(self) -> Axes:
        """The axes along which its gradient is still a partial sum after the backward pass."""
        axes = tuple(axis for axis, kind in self.types.items() if kind is R and axis not in self.fsdp)
        return ("pp", *axes) if len(self.pp_ranks) > 1 else axes

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def is_first_copy(self, mesh: Mesh) -> bool:
        """True on exactly one of the ranks that hold the same values."""
        copied = [axis for axis, kind in self.types.items() if not isinstance(kind, S) and axis not in self.fsdp]
        return mesh.index("pp") == self.pp_ranks[0] and all(mesh.index(axis) == 0 for axis in copied)


def place_parameters(
    model: nn.Module, plan: Plan, mesh: Mesh, stages: Sequence[tuple[int, nn.Module]]
) -> dict[str, Placement]:
    """The placement of each of the model's parameters, under all of its names. `stages` come with their pp rank."""
    declared = {axis: plan.parameter_types(model, axis) for axis in STYLED_AXES if mesh.size(axis) > 1}
    aliases: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases[parameter].append(name)
    holders: dict[str, list[int]] = defaultdict(list)
    for index, (_, stage) in enumerate(stages):
        for name, _ in stage.named_parameters(remove_duplicate=False):
            holders[name].append(index)
    types = {parameter: _types(names, declared, mesh) for parameter, names in aliases.items()}
    # Experts are sharded over fewer ranks than the rest of their block, which takes an FSDP unit of their own.
    experts = {p for p in aliases if "ep" in types[p] and _fsdp_axes(types[p], mesh)}
    expert_units = {module for module in model.modules() if experts.intersection(module.parameters(recurse=False))}
    blocks = {block: name for name, block in plan.named_blocks(model).items()}
    block_of, unit_of = _innermost(model, set(blocks)), _innermost(model, expert_units.union(blocks))
    module_names = {module: name for name, module in model.named_modules()}
    main_dtype = _main_dtype(model)

    placements: dict[str, Placement] = {}
    for parameter, names in aliases.items():
        held_by = {index for name in names for index in holders[name]}
        unit, *other_units = {unit_of[name.rpartition(".")[0]] for name in names}
        # FSDP cannot shard a scalar, mix trainable dtypes, or share a module between units. Those stay replicated.
        shardable = (
            parameter.ndim > 0
            and (parameter.dtype == main_dtype or not parameter.requires_grad)
            and (unit in expert_units) == (parameter in experts)
            and not other_units
            and (all(len(holders[name]) == 1 for name in names) if unit is model else len(held_by) == 1)
        )
        placement = Placement(
            name=names[0],
            shape=parameter.shape,
            dtype=parameter.dtype,
            trainable=parameter.requires_grad,
            types=types[parameter],
            fsdp=_fsdp_axes(types[parameter], mesh) if shardable else (),
            block=blocks.get(block_of[names[0].rpartition(".")[0]]),
            unit=module_names[unit],
            pp_ranks=tuple(sorted({stages[index][0] for index in held_by})),
            stage_count=len(held_by),
        )
        placements |= dict.fromkeys(names, placement)
    return placements


def _innermost(model: nn.Module, units: set[nn.Module]) -> dict[str, nn.Module]:
    """For each module's name, the innermost of `units` that holds it, or else the model."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        found[name] = module if module in units or not name else found[name.rpartition(".")[0]]
    return found


def _main_dtype(model: nn.Module) -> torch.dtype | None:
    elements: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        elements[parameter.dtype] += parameter.numel() * parameter.requires_grad
    return max(elements, key=elements.__getitem__, default=None)


def _types(names: list[str], declared: Mapping[str, Mapping[str, AxisType]], mesh: Mesh) -> dict[str, AxisType]:
    styled: dict[str, AxisType] = {"cp": I, "tp": I}
    for axis, by_name in declared.items():
        kinds = {by_name.get(name, R if axis == "ep" else I) for name in names}
        if len(kinds) > 1:
            raise UserError(
                f"{' and '.join(names)} are one tied parameter, but the plan gives it the types "
                f"{' and '.join(sorted(map(str, kinds)))} along {axis}. Give every use the same one."
            )
        styled[axis] = kind = kinds.pop()
        if kind not in (R, I) and not isinstance(kind, S):
            raise UserError(f"The plan makes {names[0]} {kind} along {axis}, but a parameter is R, I or S(dim).")
    view = "expert" if isinstance(styled.get("ep"), S) else "dense"
    # Data-parallel ranks apply the same parameter to different rows: that is the type R.
    return {axis: styled.get(axis, R) for axis in VIEWS[view] if axis != "pp" and mesh.size(axis) > 1}


def _fsdp_axes(types: Mapping[str, AxisType], mesh: Mesh) -> Axes:
    """FSDP also spreads over cp, whose ranks would otherwise hold copies. It sums, so it needs the type R."""
    axes = tuple(axis for axis in ("fsdp", "expert_fsdp", "cp") if axis in types)
    return axes if mesh.size("fsdp") > 1 and all(types[axis] is R for axis in axes) else ()
