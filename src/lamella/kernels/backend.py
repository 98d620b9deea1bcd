"""The choice between a Triton kernel and its PyTorch reference."""

import importlib.metadata
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch
from torch import Tensor

from lamella.errors import UserError

Backend = Literal["auto", "triton", "reference"]

_HAS_TRITON = importlib.util.find_spec("triton") is not None
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# Gluon still changes between releases of Triton. These compile our kernels, and others get the plain ones.
_HAS_GLUON = not _INTERPRETED and any(
    found.version.startswith(("3.6.", "3.7.", "3.8.", "3.9."))
    for found in importlib.metadata.distributions(name="triton")
)
# A plain global, so that autograd's threads see it and torch.compile guards on it.
_backend: Backend = "auto"


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Run the kernels called inside with Triton, with their references, or (`auto`) with Triton on a GPU."""
    global _backend
    if backend not in get_args(Backend):
        raise UserError(f"Unknown kernel backend {backend!r}; choose one of {', '.join(get_args(Backend))}.")
    previous, _backend = _backend, backend
    try:
        yield
    finally:
        _backend = previous


def current_backend() -> Backend:
    return _backend


def wants_triton(tensor: Tensor) -> bool:
    """Whether a kernel over `tensor` runs in Triton. A demand for Triton that cannot be met is an error."""
    if _backend != "triton":
        return _backend == "auto" and _HAS_TRITON and tensor.is_cuda and tensor.dtype != torch.float64
    if tensor.dtype == torch.float64:
        raise UserError("Triton kernels compute in float32, but the tensor is float64; use 'auto' or 'reference'.")
    if not _HAS_TRITON:
        raise UserError("Triton kernels were asked for, but Triton is not installed: pip install triton")
    if not (tensor.is_cuda or tensor.is_meta or _INTERPRETED):
        raise UserError(f"Triton kernels need a GPU, but the tensor is on {tensor.device}; use 'auto' or 'reference'.")
    return True


def is_hopper(device: torch.device) -> bool:
    """Whether it is an H100 or its kin: the cards that the kernels are tuned on."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == 9


def has_gluon(device: torch.device) -> bool:
    """Whether our kernels in Gluon, which are all for Hopper, run on it."""
    return _HAS_GLUON and is_hopper(device)


def suits_hopper_matmul(*matrices: Tensor) -> bool:
    """Whether our matmuls for Hopper can read them: in bf16, in rows that start on multiples of 16 bytes."""
    return is_hopper(matrices[0].device) and all(
        x.dtype == torch.bfloat16
        and x.numel() > 0
        and x.is_contiguous()
        and x.shape[-1] % 8 == 0
        and x.data_ptr() % 16 == 0
        for x in matrices
    )


def multiprocessors(device: torch.device) -> int:
    """A few on a CPU, so that an interpreted program takes several tiles too."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3


def warp_size(device: torch.device) -> int:
    """64 on AMD's CDNA cards. A program may have at most 1,024 threads, whatever their size."""
    return torch.cuda.get_device_properties(device).warp_size if device.type == "cuda" else 32


def has_tensor_cores(device: torch.device) -> bool:
    """Whether Triton uses them: it does not on NVIDIA's cards before Ampere."""
    return device.type != "cuda" or torch.version.hip is not None or torch.cuda.get_device_capability(device)[0] >= 8
