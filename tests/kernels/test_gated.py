import pytest
import torch

from lamella.errors import UserError
from lamella.kernels import silu_mul, swiglu, use_backend
from tests.kernels.compare import (
    TOLERANCE,
    assert_matches,
    everywhere,
    large,
    other_gpu_dtypes,
    relative_error,
    results,
)


def formula(gate, up):
    return gate * gate.sigmoid() * up


def interleaved_formula(x):
    return formula(x[..., ::2], x[..., 1::2])


@everywhere
@pytest.mark.parametrize("shape", [(), (1,), (0, 4), (3, 7, 211), (2, 2048)])
def test_silu_mul(backend, device, dtype, shape):
    assert_matches(silu_mul, formula, [3 * torch.randn(shape, device=device, dtype=dtype) for _ in range(2)], backend)


@everywhere
@pytest.mark.parametrize("shape", [(2,), (0, 4), (3, 7, 422)])
def test_swiglu(backend, device, dtype, shape):
    assert_matches(swiglu, interleaved_formula, [3 * torch.randn(shape, device=device, dtype=dtype)], backend)


@everywhere
def test_views_and_one_tensor_twice(backend, device, dtype):
    x = torch.randn(6, 10, device=device, dtype=dtype)
    assert_matches(lambda x: silu_mul(*x.T.chunk(2, -1)).T, lambda x: formula(*x.T.chunk(2, -1)).T, [x], backend)
    assert_matches(lambda x: silu_mul(x, x), lambda x: formula(x, x), [x], backend)


@everywhere
@pytest.mark.filterwarnings("ignore:overflow")
def test_extreme_gates(backend, device, dtype):
    gate = torch.tensor([-1e4, -100, 0, 100, 1e4], device=device, dtype=dtype)
    assert_matches(silu_mul, formula, [gate, torch.full_like(gate, 0.5)], backend)


def test_mismatched_operands_are_refused():
    with pytest.raises(UserError, match=r"\(2, 3\).*\(3,\)"):
        silu_mul(torch.ones(2, 3), torch.ones(3))
    with pytest.raises(UserError, match="pairs"):
        swiglu(torch.ones(2, 3))
    with pytest.raises(UserError, match="float64"), use_backend("triton"):
        swiglu(torch.ones(2, dtype=torch.float64))


@pytest.mark.gpu
@other_gpu_dtypes
def test_other_dtypes_on_a_gpu(dtype):
    assert_matches(swiglu, interleaved_formula, [torch.randn(33, 422, device="cuda", dtype=dtype)])


@large
def test_past_two_to_the_31_elements():
    x = torch.randn(2**18 + 3, 2**14, device="cuda", dtype=torch.bfloat16)
    (out, gradient), (grad,) = results(swiglu, [x])
    assert out.numel() > 2**31
    expected, _ = results(interleaved_formula, [x[-8:].double()], [grad[-8:]])
    assert relative_error(out[-8:], expected[0]) < TOLERANCE[x.dtype]
    assert relative_error(gradient[-8:], expected[1]) < TOLERANCE[x.dtype]
