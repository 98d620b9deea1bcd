import pytest
import torch
from torch import nn

from lamella.kernels import use_backend
from lamella.kernels.residual_norm import ResidualNorm
from lamella.models.decoder import branch_off
from tests.kernels.compare import TOLERANCE, TRITON_DEVICE, assert_matches, large, on_hopper, relative_error, results
from tests.kernels.compiling import compile_launches


def fused(x, weight):
    return ResidualNorm.apply(x, weight, 1e-5)


def formula(x, weight):
    return x * 1, x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight


def operands(shape, device, dtype=torch.bfloat16):
    return [torch.randn(size, device=device, dtype=dtype) for size in (shape, shape[-1])]


@on_hopper
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("shape", [(1, 3), (2, 70, 576), (19, 5120), (9, 2880)])
def test_it_matches_autograd(device, dtype, shape):
    assert_matches(fused, formula, operands(shape, device, dtype), "triton")


@on_hopper
def test_a_frozen_weight_and_odd_strides(device):
    x, weight = operands((40, 40), device, torch.float32)
    assert_matches(lambda x: fused(x.T, weight), lambda x: formula(x.T, weight.double()), [x], "triton")


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_block_fuses_its_norm_only_if_nothing_is_attached(hooked, compiled):
    norm, x = nn.RMSNorm(2048, 1e-5, device=TRITON_DEVICE), torch.randn(5, 2048, device=TRITON_DEVICE)
    if hooked:
        norm.register_forward_hook(lambda module, inputs, output: 2 * output)

    def block(x):
        x, normed = branch_off(x, norm)
        return x + normed.sin()

    expected, grads = results(lambda x: x + norm(x).sin(), [x])
    torch.compiler.reset()
    block = torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block
    with use_backend("triton"), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.testing.assert_close(results(block, [x], grads)[0], expected)
    assert any(event.key == "lamella::residual_norm_backward" for event in profile.key_averages()) != hooked


@large
def test_past_two_to_the_31_elements():
    x, weight = operands((2**19 + 70, 4096), "cuda")
    grad = torch.randn_like(x)
    grad[:-64] = 0
    (_, _, grad_x, grad_weight), _ = results(fused, [x, weight], [grad, grad])
    (_, _, *expected), _ = results(formula, [x[-64:].double(), weight.double()], [grad[-64:]] * 2)
    assert all(
        relative_error(*pair) < TOLERANCE[x.dtype] for pair in zip([grad_x[-64:], grad_weight], expected, strict=True)
    )


def launch(widths):
    for width in widths:
        for tokens in (1, 16, 37):
            results(fused, operands((tokens, width), "cpu"))


def test_it_compiles_once_for_all_lengths_and_does_not_spill():
    for compiled in compile_launches(launch, [576, 2048, 8192]).values():
        assert [kernel.spilled_bytes for kernel in compiled] == [0] * 6, [kernel[:4] for kernel in compiled]
