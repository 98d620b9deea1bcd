"""Carries a type from one mesh to another that groups the same ranks differently."""

import math
from collections.abc import Sequence
from dataclasses import replace

from lamella.spmd.mesh import MeshAxis
from lamella.spmd.tensor_type import TensorType
from lamella.spmd.types import SpmdTypeError


def _regions(axes: Sequence[MeshAxis]) -> list[list[MeshAxis]]:
    """Groups of axes whose strides interleave, each outermost first. An axis spans [stride, stride * size)."""
    regions: list[list[MeshAxis]] = []
    end = 0
    for axis in sorted(dict.fromkeys(axes), key=lambda axis: axis.stride):
        if axis.stride >= end:
            regions.append([])
        regions[-1].insert(0, axis)
        end = max(end, axis.stride * axis.size())
    return regions


def regroup(type_: TensorType, target: Sequence[MeshAxis]) -> TensorType:
    if type_.constant and not type_.kinds:
        return type_
    source = type_.all_kinds()
    kinds, shards = {}, dict(type_.shards)
    for region in _regions([*source, *target]):
        old, new = [axis for axis in region if axis in source], [axis for axis in region if axis in target]
        if math.prod(axis.size() for axis in old) != math.prod(axis.size() for axis in new):
            raise SpmdTypeError(f"the tensor's axes {old} and the new axes {new} do not span the same ranks")
        if len({source[axis] for axis in old}) > 1:
            raise SpmdTypeError(
                f"{old} are regrouped as {new}, so they need one type, but they are {[source[axis] for axis in old]}",
                "use spmd.redistribute to give them the same type first",
            )
        kinds.update(dict.fromkeys(new, source[old[0]]))
        for dim, axes in shards.items():
            start = axes.index(old[0]) if old[0] in axes else 0
            if list(axes[start : start + len(old)]) == old:
                shards[dim] = (*axes[:start], *new, *axes[start + len(old) :])
            else:  # not one cut of one dimension, so the new axes are just V
                shards[dim] = tuple(axis for axis in axes if axis not in old)
    return replace(type_, kinds=kinds, shards={dim: axes for dim, axes in shards.items() if axes}, constant=False)
