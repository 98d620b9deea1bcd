"""The one mover between host and device. Activations, optimizer state and weights all travel through it."""

import math
import mmap
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lamella.errors import UserError

Pairs = Iterable[tuple[Tensor, Tensor]]  # (on the host, on the device)


class Transfer(NamedTuple):
    """Copies in flight. Until `wait`, their tensors must not be freed, and their targets must not be used."""

    compute: torch.cuda.Stream | None = None
    done: torch.cuda.Event | None = None

    def wait(self) -> None:
        """Make the device wait, not the host. Unlike `record_stream`, this lets memory be freed at a known point."""
        if self.compute is not None and self.done is not None:
            self.compute.wait_event(self.done)


class Mover:
    """Copies beside the compute stream, with a stream for each direction.

    A transfer starts after the work that is queued on the compute stream, including any transfer that was waited for.
    On a device other than a GPU it copies at once.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.inbound, self.outbound = (torch.cuda.Stream(device) if device.type == "cuda" else None for _ in range(2))

    def to_device(self, pairs: Pairs) -> Transfer:
        return self._copy(pairs, self.inbound)

    def to_host(self, pairs: Pairs) -> Transfer:
        return self._copy(((device, host) for host, device in pairs), self.outbound)

    def _copy(self, pairs: Pairs, stream: torch.cuda.Stream | None) -> Transfer:
        if stream is None:
            for source, target in pairs:
                target.copy_(source)
            return Transfer()
        compute = torch.cuda.current_stream(self.device)
        stream.wait_stream(compute)
        with torch.cuda.stream(stream):
            for source, target in pairs:
                target.copy_(source, non_blocking=True)
        return Transfer(compute, stream.record_event())

    def synchronize(self) -> None:
        """Make the host wait, so that it can read what was sent to it."""
        if self.outbound is not None:
            torch.cuda.synchronize(self.device)


@cache
def mover(device: torch.device) -> Mover:
    return Mover(device)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without waiting for it. Only a copy from pinned memory is asynchronous."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or a plain tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def host_parameter(like: Tensor, device: torch.device) -> nn.Parameter:
    """A parameter that lives on the host and is streamed to `device`, with the values of `like` if it has any."""
    values = host_zeros(like.shape, like.dtype, device)
    parameter = nn.Parameter(values if like.is_meta else values.copy_(like.detach()), like.requires_grad)
    vars(parameter)["_streamed_to"] = device
    return parameter


def is_streamed(parameter: Tensor) -> bool:
    return hasattr(parameter, "_streamed_to")


def compute_device(parameter: Tensor) -> torch.device:
    """Where it is used and updated."""
    return getattr(parameter, "_streamed_to", local(parameter).device)


def host_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Long-lived host memory, pinned if `device` is a GPU. torch's allocator would round it to a power of two."""
    size = math.prod(shape) * dtype.itemsize
    if not size or device.type != "cuda":
        return torch.zeros(shape, dtype=dtype, device="cpu")
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Huge pages are quicker to pin, and a forked data worker would get its own copy of each pinned page.
    for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK):
        with suppress(OSError):
            pages.madvise(advice)
    array = np.frombuffer(pages, dtype=np.uint8)
    # Writing maps the pages on all cores; the driver would map them on one.
    tensor = torch.from_numpy(array).zero_()
    if error := int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), size, 1)):  # 1: for all devices
        raise UserError(
            f"Could not pin {size / 2**30:.2f} GiB more of host memory (CUDA error {error}); "
            "free some, use a smaller state dtype, or turn offload off."
        )
    weakref.finalize(array, _unpin, tensor.data_ptr(), pages).atexit = False
    return tensor.view(dtype).view(tuple(shape))


def mapped_from_host(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor of `device` that lies in pinned host memory. Kernels read what they need of it across the bus."""
    if device.type != "cuda":
        return torch.empty(shape, dtype=dtype, device=device)
    with torch.cuda.device(device):
        pinned = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8, device="cpu", pin_memory=True)
        interface = {"shape": (len(pinned),), "typestr": "|u1", "data": (pinned.data_ptr(), False), "version": 2}
        # The result keeps this object alive, and so the memory.
        mapped = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, pinned=pinned), device=device)
    return mapped.view(dtype).view(tuple(shape))


def _unpin(address: int, pages: mmap.mmap) -> None:
    """Holding `pages` keeps them mapped until no copy can touch them."""
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(address)


@contextmanager
def parked_on_host(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Free the tensors' GPU memory, and restore it afterwards.

    Their storages are emptied in place, so views, ties, FSDP and the optimizer go on seeing the same objects.
    """
    storages = (shard.untyped_storage() for shard in map(local, tensors) if shard.is_cuda)
    parked = []
    try:
        for storage in {each.data_ptr(): each for each in storages}.values():
            device = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            host = torch.empty_like(device, device="cpu")
            mover(device.device).to_host([(host, device)]).wait()
            parked.append((host, device))
            storage.resize_(0)
        torch.cuda.empty_cache()
        yield
    finally:
        for host, device in parked:
            device.untyped_storage().resize_(host.nbytes)
            mover(device.device).to_device([(host, device)]).wait()
