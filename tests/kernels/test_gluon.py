"""Hopper's kernels in Gluon: on the card, or else in the simulator."""

import importlib
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from lamella.kernels import attention, backend, gated_mlp, use_backend
from lamella.kernels.attention import tilings
from lamella.kernels.mlp.separate import separate_mlp
from tests.kernels import gluon_simulator, test_attention, test_grouped, test_mlp
from tests.kernels.compare import assert_matches, on_hopper, results
from tests.kernels.compiling import SHARED_KIB, compile_launches


@pytest.fixture
def launches(hopper, monkeypatch):
    """The names of the Gluon kernels that are launched. New memory is NaN meanwhile."""
    names = []

    class Counted:
        def __init__(self, name, kernel):
            self.name, self.kernel = name, kernel

        def __getitem__(self, grid):
            names.append(self.name)
            return self.kernel[grid]

    if not torch.cuda.is_available():
        monkeypatch.setattr(backend, "has_gluon", lambda device: True)
        for name, module in gluon_simulator.simulated().items():
            gluon_simulator.install(monkeypatch, name, module)
    for module in map(importlib.import_module, gluon_simulator.MODULES):
        for key in filter(re.compile("attention_|overlapped_").match, list(vars(module))):
            monkeypatch.setattr(module, key, Counted(key, getattr(module, key)))
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield names
    torch.use_deterministic_algorithms(False)


ATTENTION = {
    "dense": ([[300]], None, (2, 1, 128), {}),
    "packed": ([[3, 1, 253], [128, 64, 65]], None, (1, 1, 96), {"has_sinks": True}),
    "window": ([[450]], 130, (1, 1, 256), {"soft_cap": 5.0}),
    "short": ([[2, 3]], None, (2, 2, 256), {"scale": 0.1}),
}


@on_hopper
@pytest.mark.parametrize("case", ATTENTION)
def test_both_passes(device, case, launches):
    *sizes, settings = ATTENTION[case]
    test_attention.check(*sizes, "triton", device, torch.bfloat16, **settings)
    assert launches == ["attention_forward_overlapped", "attention_backward_scores"]


@on_hopper
def test_float16_with_keys_and_values_of_two_widths(device, launches):
    test_attention.check([[200, 10], [7, 203]], None, (2, 1, (112, 80)), "triton", device, torch.float16)
    assert launches == ["attention_forward_overlapped", "attention_backward_scores"]


@on_hopper
@pytest.mark.parametrize(("blocks", "turns"), [(24, 2), (11, 0)])
def test_heads_take_turns_with_the_scratch_buffer_unless_one_is_too_large(device, blocks, turns, launches, monkeypatch):
    monkeypatch.setattr(tilings, "SCRATCH_BYTES", (blocks * 64 * 128 * 2,) * 2)
    monkeypatch.setattr(tilings, "TURN_PROGRAMS", 1)
    test_attention.check([[130], [100, 30], [1, 129]], None, (2, 1, 128), "triton", device, torch.bfloat16)
    assert launches.count("attention_backward_scores") == turns


@on_hopper
def test_keys_beyond_the_row_stay_out_of_the_gradient_when_all_scores_are_low(device, launches):
    q, k, v = test_attention.random_qkv(1, 70, 1, 1, 128, device, torch.float16)
    with use_backend("triton"):
        found, _ = results(attention, [q + 2, k - 2, v])
    assert all(x.isfinite().all() for x in found)
    assert "attention_backward_scores" in launches


@on_hopper
def test_inputs_and_gradients_that_start_at_odd_addresses(device, launches):
    def shifted(x):
        return F.pad(x.flatten(), (1, 0))[1:].view(x.shape)

    inputs = test_attention.random_qkv(1, 70, 1, 1, 128, device, torch.bfloat16)
    with use_backend("triton"):
        expected, grads = results(attention, inputs)
        found, _ = results(attention, map(shifted, inputs), [shifted(grads[0])])
    assert all(map(torch.equal, found, expected))
    assert launches == ["attention_forward_overlapped", "attention_backward_scores"] * 2


@on_hopper
@pytest.mark.parametrize("sizes", [((2, 150), 200, 328, 200), ((130,), 8, 8, 8)])
@pytest.mark.parametrize("recompute", [False, True])
def test_the_mlp(device, sizes, recompute, launches):
    mlp = partial(gated_mlp, recompute=recompute)
    assert_matches(mlp, test_mlp.formula, test_mlp.operands(*sizes, device), "triton")
    assert launches == ["overlapped_gate_up", "overlapped_down_gradient"]


@on_hopper
def test_the_mlp_with_gelu(device, launches):
    x, both, down = test_mlp.operands((200,), 72, 136, 72, device)

    def formula(x, gate, up, down):
        return (F.gelu(x @ gate.T, approximate="tanh") * (x @ up.T)) @ down.T

    assert_matches(partial(separate_mlp, gelu=True), formula, [x, *both.chunk(2), down], "triton")
    assert launches == ["overlapped_gate_up", "overlapped_down_gradient"]


@on_hopper
@pytest.mark.parametrize("mixture", [test_grouped.mixture, test_grouped.mixture_of_halves])
def test_experts(device, mixture, launches):
    test_grouped.assert_mixture_matches("triton", device, torch.bfloat16, 140, 72, 136, mixture)
    assert sorted(launches) == ["overlapped_down_gradient", "overlapped_gate_up", *["overlapped_matmul"] * 4]


def launch_at_real_sizes():
    empty = partial(torch.zeros, dtype=torch.bfloat16)
    for width in (128, 256):
        results(attention, [empty(1, 256, heads, width) for heads in (4, 1, 1)])
    results(gated_mlp, [empty(256, 2048), empty(1024, 2048), empty(2048, 512)])


def test_they_compile_and_fit_the_card():
    compiled = compile_launches(launch_at_real_sizes, targets=["sm_90"])["sm_90"]
    specialized = [kernel for kernel in compiled if "setmaxnreg" in kernel.assembly]
    assert len(specialized) == 6
    for kernel in specialized:
        assert kernel.shared_bytes <= SHARED_KIB["sm_90"] << 10, kernel.name
        assert kernel.spilled_bytes <= 16, kernel.name
