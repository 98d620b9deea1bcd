import pytest
import torch

from lamella.errors import UserError
from lamella.kernels import split_rope
from tests.kernels.compare import (
    TOLERANCE,
    assert_matches,
    everywhere,
    large,
    other_gpu_dtypes,
    relative_error,
    results,
)


def formula(qkv, angles, *weights):
    """A rotation is a product of complex numbers."""
    q, k, v = qkv[:, :, :, :-2].flatten(2, 3), qkv[:, :, :, -2], qkv[:, :, :, -1]
    if weights:
        q, k = (x / (x.square().mean(-1, keepdim=True) + 1e-2).sqrt() * w for x, w in zip((q, k), weights, strict=True))
    turned = (torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles.double()[:, :, None]) for x in (q, k))
    return *(torch.cat([z.real, z.imag], -1) for z in turned), v


def check(shape, norm, backend, device, dtype, angle_rows=None):
    rows, length, *_, head_dim = shape
    angles = 6 * torch.rand(angle_rows or rows, length, head_dim // 2, device=device)
    inputs = [torch.randn(size, device=device, dtype=dtype) for size in [shape, *[(head_dim,)] * (2 * norm)]]
    assert_matches(
        lambda qkv, *weights: split_rope(qkv, angles.cos(), angles.sin(), *weights, eps=1e-2),
        lambda qkv, *weights: formula(qkv, angles, *weights),
        inputs,
        backend,
    )


@everywhere
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("shape", [(2, 19, 3, 5, 64), (3, 5, 1, 3, 20)])
def test_split_rope(backend, device, dtype, shape, norm):
    check(shape, norm, backend, device, dtype)


@everywhere
def test_one_row_of_angles_serves_all(backend, device, dtype):
    check((2, 19, 3, 5, 64), False, backend, device, dtype, angle_rows=1)


@everywhere
def test_learned_angles_get_their_gradient(backend, device, dtype):
    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in [(2, 5, 2, 4, 8), (2, 5, 4)]]
    assert_matches(lambda qkv, a: split_rope(qkv, a.float().cos(), a.float().sin()), formula, inputs, backend)


def test_wrong_shapes_are_refused():
    qkv, angles = torch.ones(2, 5, 2, 4, 8), torch.ones(2, 5, 4)
    with pytest.raises(UserError, match="kv_heads"):
        split_rope(qkv.flatten(2, 3), angles, angles)
    with pytest.raises(UserError, match=r"\(2, 5, 4\), not \(2, 5, 8\)"):
        split_rope(qkv, angles, angles.repeat(1, 1, 2))
    with pytest.raises(UserError, match="both"):
        split_rope(qkv, angles, angles, torch.ones(8))


@pytest.mark.gpu
@other_gpu_dtypes
def test_other_dtypes_on_a_gpu(dtype):
    check((2, 190, 2, 6, 128), True, "auto", "cuda", dtype)


@large
def test_past_two_to_the_31_elements():
    qkv = torch.randn(2, 2**20, 3, 8, 64, device="cuda", dtype=torch.bfloat16)
    angles = 6 * torch.rand(2, 2**20, 32, device="cuda")
    actual, grads = results(lambda qkv: split_rope(qkv, angles.cos(), angles.sin()), [qkv])
    assert actual[0].numel() > 2**31
    tail = (slice(-1, None), slice(-8, None))
    expected, _ = results(lambda qkv: formula(qkv, angles[tail]), [qkv[tail].double()], [g[tail] for g in grads])
    assert all(relative_error(a[tail], b) < TOLERANCE[qkv.dtype] for a, b in zip(actual, expected, strict=True))
