"""Which of transformers' experts and routers take Lamella's kernels, and that those compute the same."""

import copy

import pytest
import torch
import transformers

from lamella.kernels import use_backend
from lamella.models.swaps.table import SWAPS, swap_parts
from tests.kernels.compare import TRITON_DEVICE, relative_error, results
from tests.support.families import tiny_family


def pair(folder, name, **changes):
    """A block's feed-forward layer, and a swapped copy."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_family(folder, name, **changes), experts_implementation="eager"
    )
    original = model.model.layers[-1].mlp.to(TRITON_DEVICE)
    swap_parts([swapped := copy.deepcopy(original)], {swap.kind for swap in SWAPS})
    return original, swapped


def first_output(module):
    return lambda x: found if isinstance(found := module(x), torch.Tensor) else found[0]


@pytest.mark.parametrize(
    ("name", "changes", "kernel"),
    [
        ("gpt-oss", {}, "clamped_swiglu"),
        ("glm4-moe-lite", {"n_group": 1}, "grouped_gate_up"),
        ("deepseek-v3", {"hidden_act": "gelu", "norm_topk_prob": False}, None),
    ],
)
def test_only_known_activations_are_fused_and_the_layer_is_one_graph(tmp_path, name, changes, kernel):
    original, swapped = pair(tmp_path, name, **changes)
    x = 20 * torch.randn(1, 9, original.experts.config.hidden_size, device=TRITON_DEVICE)  # Beyond the clamps.
    expected, grads = results(first_output(original), [x])
    with use_backend("triton"), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        first_output(swapped)(x).backward(grads[0])
    first_output(original)(x).backward(grads[0])
    for ours, theirs in zip(swapped.parameters(), original.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-4
    ran = {event.name.removeprefix("lamella::") for event in profile.events()}
    assert ran & {"clamped_swiglu", "grouped_gate_up"} == {kernel} - {None}
    with use_backend("triton"):
        found, _ = results(first_output(torch.compile(swapped, backend="aot_eager", fullgraph=True)), [x], grads)
    assert max(map(relative_error, found, expected)) < 1e-4


@pytest.mark.parametrize("groups", [1, 4])
def test_a_sigmoid_router_in_bf16_chooses_as_transformers_does(tmp_path, groups):
    routers = [layer.gate.bfloat16() for layer in pair(tmp_path, "deepseek-v3", n_group=groups)]
    assert routers[1].by_sigmoids
    x = torch.randn(64, routers[0].hidden_dim, device=TRITON_DEVICE, dtype=torch.bfloat16)

    def spread(router):
        def weights_of_all(x):
            logits, weights, choices = router(x)
            return torch.zeros_like(logits).scatter(1, choices, weights)

        return weights_of_all

    expected, grads = results(spread(routers[0]), [x])
    with use_backend("triton"):
        found, _ = results(spread(routers[1]), [x], grads)
    torch.testing.assert_close(found[0], expected[0])
    assert relative_error(found[1], expected[1]) < 8e-3


def test_a_sigmoid_router_stays_in_fp32_under_autocast(tmp_path):
    original, swapped = pair(tmp_path, "deepseek-v3")
    x = torch.randn(8, original.gate.hidden_dim, device=TRITON_DEVICE)
    with torch.autocast(x.device.type, torch.bfloat16):
        logits = swapped.gate(x)[0]
    torch.testing.assert_close(logits, original.gate(x)[0])


def test_a_router_with_a_rule_of_its_own_keeps_its_code(tmp_path):
    original, _ = pair(tmp_path, "deepseek-v3")

    class DoublingRouter(type(original.gate)):
        def forward(self, x):
            logits, weights, choices = super().forward(x)
            return logits, 2 * weights, choices

    original.gate.__class__ = DoublingRouter
    swap_parts([original], {"router"})
    assert not original.gate.by_sigmoids
