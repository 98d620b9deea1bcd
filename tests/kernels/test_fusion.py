"""The sums that a compiled block moves into Lamella's operators, and that it computes the same."""

import copy

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm

from lamella import backward
from lamella.kernels import use_backend
from lamella.kernels.fusion import FuseSums
from lamella.models.swaps.norm import swap_norms
from tests.kernels.compare import TOLERANCE, TRITON_DEVICE, on_hopper, relative_error

WIDTH = 1152


class Block(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.a, self.b, self.c, self.d = (Gemma3RMSNorm(WIDTH) for _ in range(4))
        self.d.eps = 0.5
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, x):
        return self.formula(self, x)


def sandwich(block, x):
    x = x + block.b(block.a(x))
    return x + block.d(block.c(x))


def near_misses(block, x):
    """A norm that is read twice, a sum that scales, two norms whose settings differ, and a sum that broadcasts."""
    normed = block.a(x)
    x = torch.add(x + normed, normed, alpha=2)
    return block.c(block.d(x + block.b(x)) + x[:, :1])


def gradients(model, x, grad):
    x = x.detach().requires_grad_()
    out = model[0](x)
    return [out, *torch.autograd.grad(out, [x, *model.parameters()], grad.to(out.dtype))]


def run(formula, policy, device, dtype, tokens, compile=True):
    """Compare with transformers' code in float32, and return which forward and backward launches took a sum."""
    torch.compiler.reset()
    model = nn.ModuleList([Block(formula)]).to(device, dtype)
    original = copy.deepcopy(model).float()
    swap_norms(model[0])
    backward.wrap(model, blocks=list(model), policy=policy, compile=compile)
    x, grad = torch.randn(2, 1, tokens, WIDTH, device=device, dtype=dtype)
    with use_backend("triton"):
        gradients(model, x, grad)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            actual = gradients(model, x, grad)
    errors = [relative_error(*pair) for pair in zip(actual, gradients(original, x.float(), grad), strict=True)]
    assert max(errors) < TOLERANCE[dtype], errors
    names = ("lamella::residual_norm", "lamella::residual_norm_backward")
    return [[bool(event.input_shapes[1]) for event in profile.events() if event.name == name] for name in names]


@on_hopper
@pytest.mark.parametrize(("policy", "dtype"), [("keep", torch.float32), ("recompute", torch.float16)])
def test_a_gemma_block_is_three_passes_forward_and_four_back(device, policy, dtype):
    forward, backward = run(sandwich, policy, device, dtype, 5 if device == "cpu" else 1030)
    assert forward == [False, True, True] + [False, True] * (policy == "recompute")
    assert backward == [False, True, False, True]


def test_other_sums_keep_their_meaning():
    def compiler(module, inputs):
        FuseSums()(module.graph)
        module.recompile()
        return make_boxed_func(module)

    forward, _ = run(
        near_misses, "keep", TRITON_DEVICE, torch.float32, 3, {"backend": aot_autograd(fw_compiler=compiler)}
    )
    assert forward == [False, True, False, False]
