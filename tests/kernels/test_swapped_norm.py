"""Which of transformers' norms take the backward kernel, and that those compute the same."""

import copy
import importlib

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from lamella.kernels import use_backend
from lamella.models.swaps.norm import SwappedNorm, swap_norms
from tests.kernels.compare import TOLERANCE, TRITON_DEVICE, relative_error, results


def block_with(family, name, width=1152):
    code = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return nn.Sequential(getattr(code, name)(width, eps=1e-6))


@pytest.mark.parametrize(
    ("family", "name", "dtype", "compiled"),
    [
        ("gemma3", "Gemma3RMSNorm", torch.bfloat16, False),
        ("gemma3", "Gemma3RMSNorm", torch.float32, True),
        ("llama", "LlamaRMSNorm", torch.float32, False),
    ],
)
def test_a_swapped_norm_computes_the_same(family, name, dtype, compiled):
    block = block_with(family, name).to(TRITON_DEVICE, dtype)
    nn.init.normal_(block[0].weight)
    original = copy.deepcopy(block).float()
    swap_norms(block)
    x = torch.randn(1, 3, 1152, device=TRITON_DEVICE, dtype=dtype)
    function = torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block
    with use_backend("triton"), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        actual, grads = results(function, [x])
        actual += torch.autograd.grad(function(x), block[0].weight, grads)
    assert "lamella::residual_norm_backward" in {event.name for event in profile.events()}
    expected, _ = results(original, [x.float()], grads)
    expected += torch.autograd.grad(original(x.float()), original[0].weight, grads[0].float())
    assert all(relative_error(a, b) < TOLERANCE[dtype] for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize(("family", "name"), [("gemma3", "Gemma3RMSNorm"), ("llama", "LlamaRMSNorm")])
@torch.no_grad()
def test_a_narrow_norm_within_a_layer_is_one_kernel_only_while_decoding(family, name):
    block = nn.Sequential(block_with(family, name, 24)).to(TRITON_DEVICE)
    nn.init.normal_(block[0][0].weight)
    x = torch.randn(1, 5, 2, 24, device=TRITON_DEVICE).transpose(1, 2)
    expected = block(x)
    swap_norms(block)
    with use_backend("triton"):
        with block[0][0].decoding(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as ran:
            torch.testing.assert_close(block(x), expected)
        assert "aten::rsqrt" not in {event.name for event in ran.events()}
        assert torch.equal(block(x), expected)


def test_a_narrow_norm_trains_on_its_own_code():
    swap_norms(block := block_with("llama", "LlamaRMSNorm", 256).to(TRITON_DEVICE))
    with use_backend("triton"), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        block(torch.randn(1, 3, 256, device=TRITON_DEVICE)).sum().backward()
    assert block[0].weight.grad is not None
    assert not [event.name for event in profile.events() if event.name.startswith("lamella::")]


def test_other_norms_are_left_alone():
    blocks = [
        block_with("cohere", "CohereLayerNorm"),
        block_with("qwen3_5", "Qwen3_5RMSNormGated"),
        nn.Sequential(nn.LayerNorm(1152)),
    ]
    for block in blocks:
        swap_norms(block)
        assert not isinstance(block[0], SwappedNorm)


@pytest.mark.parametrize("context", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"])
def test_the_gain_is_found_without_real_weights_or_the_global_seed(context):
    state = torch.get_rng_state()
    with context():
        block = block_with("gemma3", "Gemma3RMSNorm")
        swap_norms(block)
    assert block[0].gain_offset == 1 and torch.equal(torch.get_rng_state(), state)
