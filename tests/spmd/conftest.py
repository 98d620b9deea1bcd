import pytest
import torch

from lamella import spmd


@pytest.fixture
def mesh():
    with spmd.fake_mesh(dp=2, tp=2, rank=1) as device_mesh:
        yield device_mesh


@pytest.fixture
def tp():
    with spmd.fake_mesh(tp=2) as device_mesh:
        yield device_mesh.get_group()


def typed(type_, *shape, grad=True, dtype=torch.float32):
    """A fresh tensor of this type. A bare type holds for every axis."""
    with spmd.no_typecheck():
        tensor = torch.rand(shape or (4, 4)).to(dtype).requires_grad_(grad and dtype.is_floating_point)
    return spmd.assert_type(tensor, type_)


def on(tensor, axis="tp"):
    """The tensor's type on the axis, as S(dim) where that is known."""
    for dim, entry in enumerate(spmd.get_partition_spec(tensor) or ()):
        if spmd.MeshAxis.of(axis) in (entry if isinstance(entry, tuple) else (entry,)):
            return spmd.S(dim)
    return spmd.get_axis_local_type(tensor, axis)
