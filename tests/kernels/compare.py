"""Compare a kernel, and its gradients, with a plain formula in float64."""

import pytest
import torch

from lamella.kernels import use_backend

TOLERANCE = {torch.float64: 1e-12, torch.float32: 5e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}

# Triton interprets on the CPU only where there is no GPU.
_interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")
everywhere = pytest.mark.parametrize(
    ("backend", "device", "dtype"),
    [
        pytest.param("reference", "cpu", torch.float32, id="reference-fp32"),
        pytest.param("reference", "cpu", torch.bfloat16, id="reference-bf16"),
        pytest.param("triton", "cpu", torch.float32, id="interpreter-fp32", marks=_interpreted),
        pytest.param("triton", "cpu", torch.float16, id="interpreter-fp16", marks=_interpreted),
        pytest.param("triton", "cuda", torch.bfloat16, id="gpu-bf16", marks=pytest.mark.gpu),
    ],
)
other_gpu_dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["fp16", "fp32"])
on_hopper = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=_interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def large(test):
    """For tests that take tens of GiB: they run one after the other, and give the memory back."""
    for mark in (pytest.mark.gpu, pytest.mark.xdist_group("large"), pytest.mark.usefixtures("freed_memory")):
        test = mark(test)
    return test


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def results(function, inputs, grads=None):
    """The outputs of `function`, then the gradients of `inputs`; and the gradients of the outputs that were used."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    grads = grads or [torch.randn_like(output) for output in outputs]
    gradients = torch.autograd.grad(outputs, inputs, [g.to(y.dtype) for g, y in zip(grads, outputs, strict=True)])
    return [*(output.detach() for output in outputs), *gradients], grads


def assert_matches(function, formula, inputs, backend="auto"):
    with use_backend(backend):
        actual, grads = results(function, inputs)
    expected, _ = results(formula, [x.double() for x in inputs], grads)
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(error < TOLERANCE[inputs[0].dtype] for error in errors), errors
