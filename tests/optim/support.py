"""Shared by the tests of the optimizers and of their kernels."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

from lamella.kernels.backend import use_backend

GPU = torch.cuda.is_available()
# (backend, device). Without a GPU, Triton runs in its interpreter.
REFERENCE = pytest.param(("reference", "cpu"), id="reference")
TRITON = pytest.param(("triton", "cuda" if GPU else "cpu"), id="triton", marks=[pytest.mark.gpu] if GPU else [])
REFERENCE_ON_GPU = pytest.param(("reference", "cuda"), id="reference-on-gpu", marks=pytest.mark.gpu)


@pytest.fixture(params=[REFERENCE, TRITON, REFERENCE_ON_GPU])
def device(request):
    backend, name = request.param
    with use_backend(backend):
        yield name


def parameters(device="cpu", dtype=torch.float32, shapes=((70, 64), (33,), ())):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in shapes]


def set_grads(params, step, factor=1.0):
    """Gradients that bfloat16 holds exactly, so that each dtype sees the same ones."""
    generator = torch.Generator().manual_seed(1000 + step)
    for param in params:
        grad = torch.randn(param.shape, generator=generator).bfloat16()
        param.grad = grad.to(param.device, param.grad_dtype) * factor


def train(optimizer, params, steps, **options):
    for step in steps:
        set_grads(params, step)
        optimizer.step(**options)


def snapshot(optimizer, params):
    optimizer.state_dict()  # waits for offloaded state
    states = [{"weight": param, **optimizer.state.get(param, {})} for param in params]
    return [{key: value.detach().cpu().clone() for key, value in state.items()} for state in states]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
