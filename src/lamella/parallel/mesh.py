"""The ranks of a job, arranged along named axes."""

import itertools
import math
import os
import re
import socket
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from lamella.errors import UserError
from lamella.parallel.launcher.rendezvous import exchange, fresh_store
from lamella.parallel.launcher.slurm import adopt_slurm_task
from lamella.parallel.launcher.watchdog import Watchdog
from lamella.parallel.layout import Layout, require_workable

T = TypeVar("T")

# Three ways to number the same ranks. The axes that talk most come last, where ranks share a node.
VIEWS = {
    "dense": ("pp", "dp", "fsdp", "cp", "tp"),
    "expert": ("pp", "expert_dp", "expert_fsdp", "ep", "cp", "tp"),
    "batch": ("pp", "data", "cp", "tp"),
}

# DTensor caches results by the names and ranks of a DeviceMesh, and would hand a later mesh the groups of a closed one.
_GENERATIONS = itertools.count()


class Mesh:
    """This rank's place in a layout, and the process groups along its axes. One process needs no group at all."""

    def __init__(self, layout: Layout, device: torch.device, *, timeout: float = 600) -> None:
        """Arrange the default process group, if there is one. `Mesh.start` also creates it."""
        require_workable(layout, dist.get_world_size() if dist.is_initialized() else 1)
        self.layout = layout
        self.device = device
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self._timeout = timedelta(seconds=timeout)
        self._generation = next(_GENERATIONS)
        self._owns_default_group = False
        self._watchdog: Watchdog | None = None
        self._groups: dict[tuple[Any, ...], ProcessGroup | None] = {}
        self._device_meshes: dict[tuple[tuple[str, ...], ...], DeviceMesh] = {}

        # Experts spread over the ranks that shard first, and over those that replicate only when these run out.
        expert_fsdp = layout.fsdp // math.gcd(layout.fsdp, layout.ep)
        self._sizes = vars(layout) | {
            "data": layout.data_size,
            "expert_fsdp": expert_fsdp,
            "expert_dp": layout.data_size // (layout.ep * expert_fsdp),
        }
        self.host_group: ProcessGroup | None = None
        """A gloo group over all ranks, for Python objects and flags, which then never wait for the GPU."""
        if layout.world_size > 1:
            backend = None if dist.get_backend() == "fake" else "gloo"
            with _explaining_gloo():
                self.host_group = cast(ProcessGroup, dist.new_group(backend=backend, timeout=self._timeout))
        for axis in ("pp", "data", "ep", "cp", "tp"):
            self.group(axis)

    @classmethod
    def start(cls, layout: Layout, device: str = "auto", timeout: float = 600) -> "Mesh":
        """Join the job: through the default group if it exists, else through torchrun or srun, else alone.

        `timeout` is the number of seconds after which a collective gives up.
        """
        if not dist.is_initialized():
            adopt_slurm_task(layout.world_size)
        place = _choose_device(device)
        if dist.is_initialized() or not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
            return cls(layout, place, timeout=timeout)
        require_workable(layout, int(os.environ["WORLD_SIZE"]))
        store, rank, world_size = fresh_store(timeout)
        backend = "gloo"
        if place.type == "cuda":
            backend = _gpu_backend(exchange(store, "device", _device_name(place), rank, world_size), warn=rank == 0)
        with _explaining_gloo():
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=timeout)
            )
        watchdog = Watchdog(store, rank, world_size, timeout) if world_size > 1 else None
        mesh = cls(layout, place, timeout=timeout)
        mesh._owns_default_group, mesh._watchdog = True, watchdog
        return mesh

    def close(self) -> None:
        """Free the groups that this mesh created."""
        if self._owns_default_group:
            dist.destroy_process_group()
        else:
            for group in filter(None, [*self._groups.values(), self.host_group]):
                dist.destroy_process_group(group)
        self._owns_default_group, self._groups, self._device_meshes, self.host_group = False, {}, {}, None
        # Last, since destroying a group can hang.
        if self._watchdog is not None:
            self._watchdog.stop()
            self._watchdog = None

    def __enter__(self) -> "Mesh":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Close the mesh. An error is made known to the other ranks, and a broken collective gives way to its cause."""
        cause = error if self._watchdog is None else self._watchdog.explain(error)
        self.close()
        if cause is not None and cause is not error:
            raise cause from None

    @property
    def is_main(self) -> bool:
        """True on rank 0."""
        return self.rank == 0

    @property
    def data_rank(self) -> int:
        """Which share of a batch's rows this rank reads."""
        return self.index("data")

    @property
    def data_size(self) -> int:
        """Into how many shares a batch's rows are cut."""
        return self.size("data")

    def size(self, *axes: str) -> int:
        """The number of ranks along these axes together."""
        return math.prod(self._sizes[axis] for axis in axes)

    def index(self, axis: str) -> int:
        """This rank's position along an axis."""
        view = _view_of([axis])
        return self.rank // self.size(*view[view.index(axis) + 1 :]) % self.size(axis)

    def group(self, *axes: str, pp_ranks: Sequence[int] | None = None, purpose: str = "") -> ProcessGroup | None:
        """The ranks that differ from this one only along `axes`, or None if there are none.

        All ranks must ask for a new group together; those of the single axes pp, data, ep, cp and tp already exist.
        `pp_ranks` leaves out the other positions along pp. Another `purpose` gives another group over the same ranks,
        whose collectives need no order relative to the first one's.
        """
        axes = tuple(axis for axis in _view_of(axes) if axis in axes and self.size(axis) > 1)
        key = (axes, pp_ranks and tuple(pp_ranks), purpose)
        if key not in self._groups:
            self._groups[key] = None
            for ranks in self._peers(axes, pp_ranks):
                group: Any = dist.new_group(ranks, timeout=self._timeout) if len(ranks) > 1 else None
                if self.rank in ranks:
                    self._groups[key] = group
        return self._groups[key]

    def device_mesh(self, *dims: tuple[str, ...]) -> DeviceMesh:
        """A DeviceMesh around this rank with a dimension for each tuple of axes. All ranks must ask together."""
        if dims not in self._device_meshes:
            view = _view_of([axis for dim in dims for axis in dim])
            axes = [axis for dim in dims for axis in view if axis in dim]
            ranks = next(ranks for ranks in self._peers(axes) if self.rank in ranks)
            groups: list[Any] = [self.group(*dim) for dim in dims]
            names = tuple("_".join(dim) + (f"#{self._generation}" if self._generation else "") for dim in dims)
            # DeviceMesh reads the values, also where a step is traced with fake tensors.
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                grid = torch.tensor(ranks, device="cpu").view([self.size(*dim) for dim in dims])
                self._device_meshes[dims] = DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=names)
        return self._device_meshes[dims]

    def _peers(self, axes: Sequence[str], pp_ranks: Sequence[int] | None = None) -> list[list[int]]:
        """Partition the ranks into sets that differ only along `axes`, each ordered by them."""
        view = _view_of(axes)
        grid = np.arange(self.layout.world_size).reshape([self.size(axis) for axis in view])
        if pp_ranks is not None:
            grid = grid[list(pp_ranks)]
        grid = np.moveaxis(grid, [view.index(axis) for axis in axes], range(len(view) - len(axes), len(view)))
        return grid.reshape(math.prod(grid.shape[: len(view) - len(axes)]), -1).tolist()

    def barrier(self) -> None:
        """Wait until all ranks have come here."""
        if self.host_group is not None:
            dist.barrier(self.host_group)

    def gather(self, value: T) -> list[T]:
        """Each rank's `value` in rank order, on every rank."""
        values = [value] * self.layout.world_size
        if self.host_group is not None:
            dist.all_gather_object(values, value, self.host_group)
        return values

    def any_each(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether any rank set it."""
        if self.host_group is None or dist.get_backend() == "fake":
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, self.host_group)
        return votes.bool().tolist()

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of a tensor on this rank's device over all ranks."""
        if dist.is_initialized():
            tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
            dist.all_reduce(tensor)
        return tensor


def _view_of(axes: Sequence[str]) -> tuple[str, ...]:
    for view in VIEWS.values():
        if set(axes) <= set(view):
            return view
    raise UserError(f"No view of the mesh has the axes {', '.join(axes)} together. The views are {VIEWS}.")


def _choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise UserError(f"Unknown device {name!r}. Choose auto, cpu or cuda.")
    if name == "cuda" and not torch.cuda.is_available():
        raise UserError("The device cuda was asked for, but PyTorch sees no GPU. Choose cpu, or check the driver.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    local_rank = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else torch.cuda.current_device()
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _device_name(device: torch.device) -> str:
    """The same for ranks that share a GPU. Its index does not tell: Slurm can show each task its own GPU as cuda:0."""
    properties: Any = torch.cuda.get_device_properties(device)
    return f"{socket.gethostname()} {properties.uuid} {properties.pci_domain_id}:{properties.pci_bus_id}"


def _gpu_backend(devices: Sequence[str], warn: bool) -> str:
    if len(set(devices)) == len(devices):
        return "nccl"
    if warn:
        warnings.warn(
            f"{len(devices)} ranks share {len(set(devices))} GPU(s). NCCL needs a GPU for each rank, so they use gloo, "
            "which is much slower.",
            stacklevel=1,
        )
    return "gloo"


@contextmanager
def _explaining_gloo() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not re.search("gloo", str(error), re.IGNORECASE):
            raise
        chosen = os.environ.get("GLOO_SOCKET_IFNAME")
        used = f"the interface {chosen}" if chosen else "the address of this node's host name"
        interfaces = ", ".join(name for _, name in socket.if_nameindex())
        raise UserError(
            f"The ranks cannot connect over {used}: {str(error).splitlines()[0]}. Unless a rank has died, set "
            f"GLOO_SOCKET_IFNAME on each node to an interface that the others can reach. This node has {interfaces}."
        ) from error


def uses_nccl(group: ProcessGroup | None = None) -> bool:
    """Also for a group that was made without naming a backend, or with one for each kind of device."""
    return "cuda:nccl" in dist.get_backend_config(group)


def ranks_on_device(mesh: Mesh) -> int:
    """How many ranks share this rank's GPU. All ranks must ask together."""
    if dist.is_initialized() and dist.get_backend() == "fake":  # Its gather gives copies of this rank's answer.
        return 1
    own = _device_name(mesh.device) if mesh.device.type == "cuda" else None
    return mesh.gather(own).count(own)


@contextmanager
def without_timeout(mesh: Mesh) -> Iterator[None]:
    """For work that may take one node far longer than the others, such as tokenizing. All ranks wait at its end.

    A rank that fails or dies still ends the wait, by closing its connections.
    """
    if mesh._watchdog is not None:
        mesh._watchdog.warns_of_stalls = False
    yield
    if mesh.host_group is not None:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(days=7)
        mesh.host_group.allreduce([torch.zeros(1, device="cpu")], options).wait()
    if mesh._watchdog is not None:
        mesh._watchdog.warns_of_stalls = True


def warm_up_groups(mesh: Mesh) -> None:
    """Use each of the mesh's groups once, as a step would. NCCL takes a group's GPU memory only on first use."""
    device = mesh.device if uses_nccl() else torch.device("cpu")
    for group in [dist.group.WORLD, *filter(None, mesh._groups.values())]:
        for elements in (1, 2**22 if device.type == "cuda" else 2):  # It picks its algorithm by the size.
            dist.all_reduce(torch.zeros(elements, device=device), group=group)
    for group in filter(None, [mesh.group("cp"), mesh.group("ep")]):
        sent = torch.zeros(group.size(), device=device)
        dist.all_to_all_single(torch.empty_like(sent), sent, group=group)
    if (pipeline := mesh.group("pp")) is not None:
        token, own = torch.zeros(1, device=device), mesh.index("pp")
        for first in range(pipeline.size()):
            second = (first + 1) % pipeline.size()
            for source, target in ((first, second), (second, first)):
                if own == source:
                    dist.send(token, group=pipeline, group_dst=target)
                elif own == target:
                    dist.recv(token, group=pipeline, group_src=source)
