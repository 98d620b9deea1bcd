"""A sharded parameter is a plain tensor to the model and a DTensor to the optimizer.

While the model runs, its modules hold plain local tensors, so kernels and compiled blocks never meet a DTensor.
Between runs they hold a DTensor over the same memory, which tells optimizers and checkpoints what it is a part of.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from lamella.parallel.mesh import Mesh
from lamella.parallel.placement import Placement
from lamella.residency import is_streamed


def local(tensor: Tensor) -> Tensor:
    """This rank's values, outside autograd."""
    return tensor._local_tensor.detach() if isinstance(tensor, DTensor) else tensor.detach()


def parameter_slots(stages: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module, str]]:
    """Each place that holds a parameter, tied ones included: its full name, the module and the attribute."""
    for stage in stages:
        for prefix, module in stage.named_modules():
            for attribute, _ in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                yield f"{prefix}.{attribute}".removeprefix("."), module, attribute


def replace_parameters(stages: Sequence[nn.Module], change: Callable[[str, nn.Parameter], Tensor | None]) -> None:
    """Give a parameter the values that `change` returns, if any. Unlike `Module.to_empty`, this keeps ties."""
    replacements: dict[Tensor, nn.Parameter] = {}
    for name, module, attribute in parameter_slots(stages):
        parameter = getattr(module, attribute)
        if parameter not in replacements:
            values = change(name, parameter)
            new = parameter if values is None else nn.Parameter(values, parameter.requires_grad)
            replacements[parameter] = replacements[new] = new
        setattr(module, attribute, replacements[parameter])


def own_shard(parameter: Tensor, placement: Placement, mesh: Mesh) -> Tensor | None:
    """The part of a whole parameter that this rank computes with, or None if that is all of it."""
    if not placement.shards:
        return None
    values = parameter.detach()
    for axis, dim in placement.shards:
        values = values.chunk(mesh.size(axis), dim)[mesh.index(axis)]
    return values.clone(memory_format=torch.contiguous_format)


def allocate(stages: Sequence[nn.Module], device: torch.device) -> None:
    """Move real tensors to the device, and give meta ones uninitialised memory there."""

    def onto_device(tensor: Tensor) -> Tensor:
        if is_streamed(tensor):
            return tensor
        return torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)

    replace_parameters(stages, lambda _, p: onto_device(p) if p.is_meta and not isinstance(p, DTensor) else None)
    for stage in stages:
        # Here FSDP learns where its shards are.
        stage._apply(onto_device)


def dtensor_layout(placement: Placement, mesh: Mesh) -> tuple[DeviceMesh, list[Shard] | list[Replicate]]:
    """FSDP cuts what the other axes have left, so with its dimension last every placement is a plain Shard."""
    cuts = [((axis,), dim) for axis, dim in placement.shards] + ([(placement.fsdp, 0)] if placement.fsdp else [])
    if not cuts:
        return mesh.device_mesh(("data", "cp", "tp")), [Replicate()]
    return mesh.device_mesh(*(axes for axes, _ in cuts)), [Shard(dim) for _, dim in cuts]


class LocalParameter:
    """One of this rank's parameters. If any parameter is sharded, `for_optimizer` is a DTensor."""

    def __init__(self, placement: Placement, places: list[tuple[nn.Module, str]], mesh: Mesh, wrapped: bool) -> None:
        self.placement = placement
        self.for_autograd: list[nn.Parameter] = list(dict.fromkeys(getattr(*place) for place in places))
        """What autograd sees. FSDP gives each stage a copy of its own of a parameter that two of them tie."""
        self._sharding = dtensor_layout(placement, mesh) if wrapped else None
        self._places = [(module, attribute, getattr(module, attribute)) for module, attribute in places if wrapped]
        self.for_optimizer = self.for_autograd[0]
        if wrapped:
            self.for_optimizer = nn.Parameter(self._as_dtensor(local(self.for_autograd[0])), placement.trainable)
            self.install_dtensors()

    def install_plain_tensors(self) -> None:
        for copy in self.for_autograd[1:]:
            local(copy).copy_(local(self.for_autograd[0]))
        for module, attribute, parameter in self._places:
            module._parameters[attribute] = parameter

    def install_dtensors(self) -> None:
        for module, attribute, _ in self._places:
            module._parameters[attribute] = self.for_optimizer

    def widen_gradient(self, accumulate: bool) -> None:
        """Let a parameter narrower than fp32 have the fp32 gradient that a sum over microbatches or ranks needs."""
        placement = self.placement
        if not placement.trainable or placement.dtype == placement.sum_dtype:
            return
        if accumulate or placement.types or len(placement.pp_ranks) > 1:
            for parameter in [self.for_optimizer, *self.for_autograd]:
                parameter.grad_dtype = None
        for parameter in self.for_autograd if accumulate else ():
            if is_streamed(parameter):  # Its copy on the device takes over the dtype, but no hooks.
                parameter.grad_dtype = torch.float32
            else:
                # Autograd and FSDP add later gradients to the first. An fp32 `grad_dtype` would copy each one before.
                parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad.float()))

    def clear_gradient(self) -> None:
        for parameter in [self.for_optimizer, *self.for_autograd]:
            parameter.grad = None

    def take_gradient(self) -> Tensor | None:
        """Remove what autograd has accumulated on this rank, and return it."""
        total = None
        for parameter in self.for_autograd:
            if parameter.grad is not None:
                total = local(parameter.grad) if total is None else total + local(parameter.grad)
                parameter.grad = None
        return total

    def set_gradient(self, gradient: Tensor | None) -> None:
        self.for_optimizer.grad = None if gradient is None else self._as_dtensor(gradient)

    def _as_dtensor(self, values: Tensor) -> Tensor:
        if self._sharding is None:
            return values
        shape = self.placement.shape
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(values, *self._sharding, shape=shape, stride=stride)


def local_parameters(
    stages: Sequence[nn.Module], placements: Mapping[str, Placement], mesh: Mesh
) -> list[LocalParameter]:
    """This rank's parameters in the model's order."""
    # Optimizers cannot mix DTensors with plain tensors in one call, so either all are wrapped or none.
    wrapped = any(placement.shards or placement.fsdp for placement in placements.values())
    places: dict[str, list[tuple[nn.Module, str]]] = {placement.name: [] for placement in placements.values()}
    for name, module, attribute in parameter_slots(stages):
        places[placements[name].name].append((module, attribute))
    if wrapped:
        # Groups are made by all ranks together, also for the parameters of other stages.
        for placement in placements.values():
            dtensor_layout(placement, mesh)
    return [LocalParameter(placements[name], found, mesh, wrapped) for name, found in places.items() if found]
