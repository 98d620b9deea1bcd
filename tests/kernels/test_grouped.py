from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from lamella import spmd
from lamella.errors import UserError
from lamella.kernels import use_backend
from lamella.kernels.backend import wants_triton
from lamella.kernels.linear.projection import Projection
from lamella.kernels.moe.clamped import ClampedSwiglu
from lamella.kernels.moe.grouped import expert_mlp, grouped_linear, grouped_mlp, swiglu_of_halves
from lamella.kernels.moe.permute import TILE_ROWS, combine, permute, sort_by_expert, top_experts
from tests.kernels.compare import TOLERANCE, TRITON_DEVICE, assert_matches, everywhere, relative_error, results
from tests.kernels.compiling import compile_launches

EXPERTS, IDLE = 4, 2


def choose(tokens, device="cpu"):
    """Two experts for each token. The first takes nearly all of them, and one takes none."""
    scores = torch.randn(tokens, EXPERTS) + torch.tensor([2, 0, -99, 0])
    return scores.topk(2).indices.to(device)


def operands(tokens, hidden, width, device="cpu", dtype=torch.float32):
    shapes = (tokens, hidden), (EXPERTS, 2 * width, hidden), (EXPERTS, hidden, width)
    x, gate_up, down = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
    return x, gate_up / hidden**0.5, down / width**0.5, torch.rand(tokens, 2, device=device)


def mixture(choices):
    def function(x, gate_up, down, weights):
        routes = sort_by_expert(choices, EXPERTS, wants_triton(x))
        return combine(grouped_mlp(permute(x, routes), gate_up, down, routes.arrange(weights), routes), routes)

    return function


def mixture_of_halves(choices):
    def function(x, gate_up, down, weights):
        routes, halves = sort_by_expert(choices, EXPERTS, wants_triton(x)), [gate_up[:, ::2], gate_up[:, 1::2]]
        layers = Projection.plain(torch.cat(halves, 1)), Projection.plain(down)
        rows = expert_mlp(permute(x, routes), *layers, routes.arrange(weights), routes, swiglu_of_halves)
        return combine(rows, routes)

    return function


def dense_mixture(choices):
    def formula(x, gate_up, down, weights):
        pairs = torch.einsum("td,efd->tef", x, gate_up)
        outputs = torch.einsum("tef,edf->ted", F.silu(pairs[..., ::2]) * pairs[..., 1::2], down)
        return torch.einsum("ted,tke,tk->td", outputs, F.one_hot(choices, EXPERTS).double(), weights)

    return formula


def assert_mixture_matches(backend, device, dtype, tokens, hidden, width, mixture=mixture):
    choices, inputs = choose(tokens, device), operands(tokens, hidden, width, device, dtype)
    # It also fills all new memory with NaN.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with use_backend(backend):
            actual, grads = results(mixture(choices), inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    expected, _ = results(dense_mixture(choices), [x.double() for x in inputs], grads)
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(error < TOLERANCE[dtype] for error in errors), errors
    assert not actual[2][IDLE].any()
    assert not actual[3][IDLE].any()


@everywhere
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(140, 40, 72), (5, 10, 6)])
def test_the_mixture_matches_a_dense_formula_and_an_idle_expert_gets_zeros(
    backend, device, dtype, tokens, hidden, width
):
    assert_mixture_matches(backend, device, dtype, tokens, hidden, width)


@everywhere
def test_gates_and_ups_may_be_two_halves_of_the_weight(backend, device, dtype):
    assert_mixture_matches(backend, device, dtype, 140, 40, 72, mixture_of_halves)


@pytest.mark.parametrize("width", [5, 72])
@pytest.mark.parametrize(
    ("device", "dtype"), [(TRITON_DEVICE, torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)]
)
def test_the_clamped_activation_with_its_biases_and_scales(device, dtype, width):
    def formula(wide, biases, scales):
        gate, up = (wide + biases.repeat_interleave(TILE_ROWS, 0)).unflatten(1, (-1, 2)).unbind(2)
        return F.silu(1.7 * gate.clamp(max=1.5)) / 1.7 * (F.hardtanh(up, -1.5, 1.5) + 1) * scales[:, None]

    wide = torch.randn(2 * TILE_ROWS, 2 * width, device=device, dtype=dtype)
    inputs = wide, torch.randn(2, 2 * width, device=device), torch.rand(len(wide), device=device)
    assert_matches(ClampedSwiglu(1.7, 1.5).fused, formula, inputs, "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("mixture", [mixture, mixture_of_halves])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_many_tiles(dtype, mixture):
    assert_mixture_matches("auto", "cuda", dtype, 5000, 520, 776, mixture)


@pytest.mark.gpu
def test_the_host_never_waits():
    function, inputs = mixture(choose(140, "cuda")), operands(140, 40, 72, "cuda", torch.bfloat16)
    first, grads = results(function, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second, _ = results(function, inputs, grads)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_no_tokens_at_all(backend):
    with use_backend(backend):
        actual, _ = results(mixture(choose(0, TRITON_DEVICE)), operands(0, 8, 8, TRITON_DEVICE))
    assert [list(x.shape) for x in actual] == [[0, 8], [0, 8], [EXPERTS, 16, 8], [EXPERTS, 8, 8], [0, 2]]
    assert not any(x.any() for x in actual)


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("experts", [1, 7, 256, 300])
def test_routes_give_each_copy_a_row_of_its_expert(experts, tiled):
    choices = torch.randint(experts, (500, 3))
    routes = sort_by_expert(choices, experts, tiled)
    assert len(routes.slots.unique()) == choices.numel()
    assert torch.equal(torch.searchsorted(routes.ends.long(), routes.slots, right=True), choices)
    assert (routes.slots < routes.filled[choices]).all()
    assert routes.ends[-1] <= routes.rows
    if tiled:
        assert torch.equal(routes.owners[routes.slots // TILE_ROWS].long(), choices)


def test_top_experts_are_those_of_topk_and_exist_even_for_nan():
    scores = torch.randn(3, 50, 60, device=TRITON_DEVICE)
    with use_backend("triton"):
        assert torch.equal(top_experts(scores, 4), scores.topk(4).indices)
        assert top_experts(torch.zeros_like(scores), 3)[0, 0].tolist() == [0, 1, 2]
        assert top_experts(scores * torch.nan, 4).max() < 60


def test_the_kernels_compile_without_a_graph_break():
    function, inputs = mixture(choose(9, TRITON_DEVICE)), operands(9, 8, 8, TRITON_DEVICE)
    with use_backend("triton"):
        expected, grads = results(function, inputs)
        actual, _ = results(torch.compile(function, backend="aot_eager", fullgraph=True), inputs, grads)
    assert all(map(torch.equal, actual, expected))


def test_a_weight_that_does_not_fit_is_refused():
    routes = sort_by_expert(choose(3), EXPERTS, tiled=False)
    with pytest.raises(UserError, match=r"\[6, inputs\] and \[4, outputs, inputs\]"):
        grouped_linear(torch.zeros(6, 8), torch.zeros(3, 8, 8), routes)


def test_the_rules_hold():
    x, gate_up, down, weights = operands(4, 4, 4)

    def routed(kernel):
        return lambda choices, *args: kernel(*args, sort_by_expert(choices, EXPERTS, tiled=False))

    rows = torch.randn(8, 4)
    for kernel, args, wanted in [
        (permute, (x,), "S(1)"),
        (combine, (rows,), "S(1)"),
        (grouped_linear, (rows, down), "S(2)"),
        (grouped_mlp, (rows, gate_up, down, weights.flatten()), "S(1)"),
    ]:
        report = spmd.rulecheck(routed(kernel), (choose(4), *args))
        assert any(wanted in placement for placement in report.checked)
    kinds = {"choices": spmd.R, "arg1": spmd.R, "arg2": spmd.S(1), "arg3": spmd.S(2), "arg4": spmd.R}
    over_width = {name: {"shard": kind} for name, kind in kinds.items()}
    assert spmd.rulecheck(routed(grouped_mlp), (choose(4), rows, gate_up, down, weights.flatten()), over_width).checked
    assert any("S(0)" in placement for placement in spmd.rulecheck(top_experts, (x, 2)).checked)


def launch_all(dtype):
    choices = top_experts(torch.randn(64, 128, dtype=dtype), 8).new_zeros(64, 2)
    with mock.patch(
        "torch._grouped_mm", lambda a, b, ends: a.new_empty(*ends.shape[: 3 - b.ndim], len(a), b.shape[-1])
    ):
        for each in (mixture, mixture_of_halves):
            results(each(choices), operands(64, 2048, 768, dtype=dtype))
        results(
            ClampedSwiglu(1.7, 7.0).fused, [torch.ones(256, 5760, dtype=dtype), torch.ones(2, 5760), torch.ones(256)]
        )


def test_the_kernels_compile_for_nvidia_and_amd_without_spills_or_atomics():
    for target, kernels in compile_launches(launch_all, torch.bfloat16).items():
        names = {kernel.name for kernel in kernels}
        kind = "overlapped" if target == "sm_90" else "grouped"
        assert names >= {"top_scores", "permute_tokens", "combine_tokens", f"{kind}_gate_up", f"{kind}_down_gradient"}
        for kernel in kernels:
            assert kernel.spilled_bytes == 0, (target, kernel.name)
            assert kernel.shared_bytes <= (227 if target == "sm_90" else 64) * 1024, (target, kernel.name)
            assert "atom." not in kernel.assembly
            assert "_atomic" not in kernel.assembly
