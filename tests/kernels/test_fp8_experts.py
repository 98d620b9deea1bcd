"""Experts in fp8, against plain autograd in float32: once as it is, and once with each matmul's operands rounded."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from lamella.kernels import use_backend
from lamella.kernels.backend import wants_triton
from lamella.kernels.linear.projection import Projection
from lamella.kernels.moe.clamped import ClampedSwiglu
from lamella.kernels.moe.grouped import grouped_linear, mix_experts, swiglu_of_halves
from lamella.kernels.moe.permute import sort_by_expert
from lamella.kernels.quant.fp8 import FP8
from tests.kernels.compare import TRITON_DEVICE, large, on_hopper, relative_error, results
from tests.kernels.compiling import SHARED_KIB, compile_launches
from tests.kernels.machine_code import garbles_fp8

EXPERTS, IDLE = 3, 1
CLAMPED = ClampedSwiglu(1.702, 2.5)
# The activation that `mix_experts` is given, and its formula.
FORMS = {
    "pairs": (None, lambda wide: F.silu(wide[:, ::2]) * wide[:, 1::2]),
    "halves": (swiglu_of_halves, swiglu_of_halves),
    "gpt-oss": (CLAMPED, CLAMPED),
    "unknown": (lambda wide: F.glu(wide), F.glu),
}


def operands(form, tokens, hidden, width, device, dtype):
    """The choices, then what has a gradient. The first expert takes every token, and the second none."""
    torch.manual_seed(0)
    choices = torch.tensor([0, 2], device=device).repeat(tokens, 1)
    choices[::3, 1] = 0
    shapes = [(EXPERTS, 2 * width, hidden), (EXPERTS, hidden, width)]
    weights = [torch.randn(shape, device=device, dtype=dtype) / shape[2] ** 0.5 for shape in shapes]
    inputs = [torch.randn(tokens, hidden, device=device, dtype=dtype), *weights, torch.rand(tokens, 2, device=device)]
    if form == "gpt-oss":
        inputs[1:3] = [weight.mT.contiguous().mT for weight in weights]
        inputs.append(torch.randn(EXPERTS, 2 * width, device=device, dtype=dtype))
    return choices, inputs


def mixture(form, choices, x, gate_up, down, weights, bias=None):
    routes = sort_by_expert(choices, EXPERTS, wants_triton(x))
    layers = Projection(gate_up, None, None, FP8), Projection(down, None, None, FP8)
    return mix_experts(x, *layers, routes.arrange(weights), routes, FORMS[form][0], bias)


def with_bits(x, bits):
    """As a float with so many significant bits and no limit to its range, reached by way of bf16."""
    fraction, exponent = torch.frexp(x.detach().bfloat16().float())
    return torch.ldexp((fraction * 2**bits).round(), exponent - bits)


def rounded_linear(x, weight, dtype):
    x, weight = (each + (with_bits(each, 4) - each).detach() for each in (x, weight))
    y = (x @ weight.T).to(dtype).float()
    y.register_hook(lambda grad: with_bits(grad, 3))
    return y


def formula(form, choices, linear, x, gate_up, down, weights, bias=None):
    out = torch.zeros_like(x)
    for expert in range(EXPERTS):
        token, place = (choices == expert).nonzero().unbind(1)
        wide = linear(x[token], gate_up[expert]) + (0 if bias is None else bias[expert])
        out = out.index_add(0, token, linear(FORMS[form][1](wide) * weights[token, place, None], down[expert]))
    return out


def assert_matches(form, choices, inputs, backend, grads=None):
    # It also fills all new memory with NaN.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with use_backend(backend):
            actual, grads = results(partial(mixture, form, choices), inputs, grads)
    finally:
        torch.use_deterministic_algorithms(False)
    wide, dtype = [x.float() for x in inputs], inputs[0].dtype
    exact, _ = results(partial(formula, form, choices, F.linear), wide, grads)
    rounded, _ = results(partial(formula, form, choices, partial(rounded_linear, dtype=dtype)), wide, grads)
    errors = [[relative_error(*pair) for pair in zip(actual, each, strict=True)] for each in (exact, rounded)]
    assert all(0.01 < error < 0.2 for error in errors[0]), errors
    # A last bit that differs before a rounding can make a whole step of fp8 after it, and a GPU's sums have fewer.
    assert max(errors[1]) < (0.04 if inputs[0].is_cuda else 0.03 if dtype.itemsize == 2 else 0.002), errors
    assert not actual[2][IDLE].any()
    assert not actual[3][IDLE].any()


@pytest.mark.parametrize(("form", "dtype"), [*((form, torch.float32) for form in FORMS), ("pairs", torch.bfloat16)])
def test_the_reference(form, dtype):
    assert_matches(form, *operands(form, 110, 40, 72, "cpu", dtype), "reference")


@on_hopper
@pytest.mark.parametrize(
    ("form", "hidden", "width"), [("pairs", 24, 16), ("pairs", 8, 8), ("unknown", 10, 6), ("gpt-oss", 10, 6)]
)
def test_the_portable_kernels(device, form, hidden, width):
    assert_matches(form, *operands(form, 110, hidden, width, device, torch.float32), "triton")


@on_hopper
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("form", ["halves", "gpt-oss"])
def test_hoppers_kernels(device, form):
    assert_matches(form, *operands(form, 110, 136, 72, device, torch.bfloat16), "triton")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "tokens", "hidden", "width"),
    [
        ("pairs", 3000, 2048, 768),
        ("halves", 14_000, 520, 776),
        ("gpt-oss", 3000, 2880, 2880),
        ("unknown", 900, 520, 264),
    ],
)
def test_many_tiles(form, tokens, hidden, width):
    assert_matches(form, *operands(form, tokens, hidden, width, "cuda", torch.bfloat16), "auto")


@large
@pytest.mark.parametrize("rows", [1024, 7168, 65_536])
def test_long_sums_keep_their_precision(rows):
    routes = sort_by_expert(torch.zeros(rows - 1, 1, dtype=torch.int64, device="cuda"), 1, tiled=True)
    x, weight, grad = (
        torch.randn(shape, device="cuda").bfloat16() for shape in [(rows, 5760), (1, 520, 5760), (rows, 520)]
    )
    actual, _ = results(lambda x, weight: grouped_linear(x, weight, routes, FP8), [x, weight], [grad])
    expected, _ = results(
        lambda x, weight: rounded_linear(x, weight[0], torch.float32), [x.float(), weight.float()], [grad]
    )
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert max(errors) < 0.01, errors


@on_hopper
def test_values_far_beyond_the_sample_are_not_clipped(device):
    choices, (x, gate_up, down, weights) = operands("pairs", 110, 40, 24, device, torch.float32)
    grad = torch.randn_like(x)
    x[:40], grad[:40], down[0, :32], gate_up[2, :32] = 0, grad[:40] / 1e4, down[0, :32] / 30, 0
    assert_matches("pairs", choices, [x, gate_up, down, weights], "triton", [grad])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("backend", "device"), [("reference", "cpu"), ("triton", TRITON_DEVICE)])
def test_zeros_stay_zeros_and_an_overflow_shows(backend, device):
    choices, inputs = operands("pairs", 20, 8, 8, device, torch.float32)
    function, grad = partial(mixture, "pairs", choices), torch.zeros_like(inputs[0])
    with use_backend(backend):
        assert not any(each.any() for each in results(function, inputs, [grad])[0][1:])
        grad[19, 3] = torch.inf
        assert not any(each.isfinite().all() for each in results(function, inputs, [grad])[0][1:])


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_no_tokens_at_all(backend):
    choices, inputs = operands("pairs", 0, 8, 8, TRITON_DEVICE, torch.float32)
    with use_backend(backend):
        actual, _ = results(partial(mixture, "pairs", choices), inputs)
    assert [x.shape for x in actual[1:]] == [x.shape for x in inputs]
    assert not any(x.any() for x in actual)


@pytest.mark.parametrize("trained", [[0], [1], [2, 4]])
def test_a_gradient_does_not_depend_on_which_others_are_wanted(trained):
    choices, inputs = operands("gpt-oss", 9, 8, 8, TRITON_DEVICE, torch.float32)

    def of_some(*some):
        return mixture("gpt-oss", choices, *(dict(enumerate(inputs)) | dict(zip(trained, some, strict=True))).values())

    with use_backend("triton"):
        expected, grads = results(partial(mixture, "gpt-oss", choices), inputs)
        compiled = torch.compile(of_some, backend="aot_eager", fullgraph=True)
        actual, _ = results(compiled, [inputs[index] for index in trained], grads)
    torch.testing.assert_close(actual, [expected[0], *(expected[1 + index] for index in trained)])


@pytest.mark.gpu
def test_the_host_never_waits_and_the_result_repeats():
    choices, inputs = operands("halves", 110, 136, 72, "cuda", torch.bfloat16)
    first, grads = results(partial(mixture, "halves", choices), inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second, _ = results(partial(mixture, "halves", choices), inputs, grads)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))


@large
def test_rows_past_two_to_the_31_elements():
    choices, inputs = operands("pairs", 2**17 + 70, 8192, 64, "cuda", torch.bfloat16)
    whole, (grad,) = results(partial(mixture, "pairs", choices), inputs)
    last = [inputs[0][-70:], *inputs[1:3], inputs[3][-70:]]
    alone, _ = results(partial(mixture, "pairs", choices[-70:]), last, [grad[-70:]])
    assert all(relative_error(whole[index][-70:], alone[index]) < 0.02 for index in (0, 1, 4))


def launch_gpt_oss():
    for tokens in (1, 64):
        choices, inputs = operands("gpt-oss", tokens, 520, 264, "cpu", torch.bfloat16)
        results(partial(mixture, "gpt-oss", choices), inputs)


def test_the_kernels_compile_once_for_all_lengths_and_do_not_spill():
    kernels = [
        kernel for kernel in compile_launches(launch_gpt_oss, targets=["sm_90"])["sm_90"] if "fp8" in kernel.name
    ]
    # Two for each of nine casts, and six matmuls.
    assert len(kernels) == 24
    assert not any(map(garbles_fp8, kernels))
    assert all(kernel.spilled_bytes == 0 for kernel in kernels), [kernel[:4] for kernel in kernels]
    assert all(kernel.shared_bytes <= SHARED_KIB["sm_90"] * 1024 for kernel in kernels)
