import pytest
import torch
import torch.nn.functional as F

from lamella.errors import UserError
from lamella.kernels import fp8_linear, swiglu, use_backend
from lamella.kernels.linear.projection import Projection
from lamella.kernels.mlp.fused import fused_mlp
from lamella.kernels.quant.fp8 import FP8
from tests.kernels.compare import TOLERANCE, everywhere, large, on_hopper, relative_error, results
from tests.kernels.compiling import compile_launches
from tests.kernels.machine_code import garbles_fp8


def operands(rows, device, dtype):
    return [torch.randn(shape, device=device, dtype=dtype) for shape in [(*rows, 80), (144, 80), (144,)]]


@everywhere
@pytest.mark.parametrize("rows", [(1,), (3, 45)])
def test_values_that_fp8_holds_give_exact_products(backend, device, dtype, rows):
    def exact(x, peak):
        x = x.mul(2).round().clamp(-7, 7) / 16
        x.view(-1)[0] = peak  # a power of two times the format's largest value, so the scale is exact too
        return x

    x, weight, bias = (exact(x, 7 / 16) for x in operands(rows, device, dtype))
    grads = [exact(torch.randn(*rows, 144, device=device, dtype=dtype), 7 / 16)]
    with use_backend(backend):
        actual, _ = results(fp8_linear, [x, weight, bias], grads)
    expected, _ = results(F.linear, [x.double(), weight.double(), bias.double()], grads)
    assert all(relative_error(a, b) < TOLERANCE[dtype] for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("size", [1e-12, 1, 1e6])
def test_the_error_is_that_of_the_formats_at_any_scale(device, size):
    x, weight, _ = operands((300,), device, torch.bfloat16)
    grads = [torch.randn(300, 144, device=device, dtype=torch.bfloat16) * size]
    actual, _ = results(fp8_linear, [x * size, weight], grads)
    expected, _ = results(F.linear, [(x * size).double(), weight.double()], grads)
    # Rounding to 3 bits of mantissa is 2.65% off, root mean square, and to 2 bits 5.3%.
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert errors == pytest.approx([0.0375, 0.059, 0.059], rel=0.1)


@everywhere
@pytest.mark.filterwarnings("ignore:invalid value")
def test_zeros_stay_zeros_and_an_overflow_is_not_hidden(backend, device, dtype):
    x, weight, _ = operands((5,), device, dtype)
    grad = torch.ones(5, 144, device=device, dtype=dtype)
    with use_backend(backend):
        (out, _, grad_weight), _ = results(fp8_linear, [torch.zeros_like(x), weight], [grad])
        assert not out.any() and not grad_weight.any()
        for poison in (torch.inf, torch.nan):
            grad[2, 3] = poison
            assert not results(fp8_linear, [x, weight], [grad])[0][2].isfinite().all()


def test_only_an_fp8_input_is_kept_and_only_for_a_weight_that_trains():
    x, weight, _ = operands((32,), "cpu", torch.float32)
    for trains in (True, False):
        out = fp8_linear(x.requires_grad_(), weight.requires_grad_(trains))
        kept = out.grad_fn.next_functions[0][0].saved_tensors
        assert [t.nbytes for t in kept if t.ndim and t.data_ptr() != weight.data_ptr()] == [x.numel()] * trains
        assert relative_error(torch.autograd.grad(out.sum(), x)[0], weight.sum(0).expand_as(x)) < 0.05


def test_unaligned_weights_are_refused():
    with pytest.raises(UserError, match="multiples of 16"):
        fp8_linear(torch.ones(4, 16), torch.ones(24, 16))
    with pytest.raises(UserError, match="outputs, inputs"):
        fp8_linear(torch.ones(4, 32), torch.ones(32, 16))


def mlp_operands(tokens, width, device):
    shapes = [(tokens, 48), (2 * width, 48), (48, width)]
    return [torch.randn(shape, device=device, dtype=torch.bfloat16) / 4 for shape in shapes]


def as_one(x, gate_up_weight, down_weight):
    return fused_mlp(x, Projection(gate_up_weight, format=FP8), Projection(down_weight, format=FP8))


def layer_by_layer(x, gate_up_weight, down_weight):
    return fp8_linear(swiglu(fp8_linear(x, gate_up_weight)), down_weight)


@on_hopper
@pytest.mark.parametrize(("tokens", "compiled"), [(1, False), (150, False), (20, True)])
def test_the_whole_mlp_rounds_as_its_layers_do(device, tokens, compiled):
    inputs = mlp_operands(tokens, 80, device)
    whole = torch.compile(as_one, backend="aot_eager", fullgraph=True) if compiled else as_one
    with use_backend("triton"):
        expected, grads = results(layer_by_layer, inputs)
        actual, _ = results(whole, inputs, grads)
    # An independent rounding would be 5% off.
    assert all(relative_error(a, b) < 0.002 for a, b in zip(actual, expected, strict=True))


@on_hopper
@pytest.mark.parametrize("size", [0, 1e-12, 1])
def test_outliers_that_loosen_the_gradients_bound_do_not_change_its_rounding(device, size):
    x, *_ = inputs = mlp_operands(20, 80, device)
    x[0] *= 30
    grad = torch.randn_like(x) * size
    grad[0] /= 1000
    with use_backend("triton"):
        expected, actual = (results(each, inputs, [grad])[0] for each in (layer_by_layer, as_one))
    assert all(relative_error(a[1:], b[1:]) < 0.002 for a, b in zip(actual, expected, strict=True))


@large
def test_the_whole_mlp_past_two_to_the_31_elements():
    inputs = mlp_operands(2**17 + 70, 8192, "cuda")
    expected, grads = results(layer_by_layer, inputs)
    actual, _ = results(as_one, inputs, grads)
    assert all(relative_error(a[-64:], b[-64:]) < 0.002 for a, b in zip(actual, expected, strict=True))


def launch_the_mlp():
    for tokens in (1, 16, 37):
        results(as_one, mlp_operands(tokens, 80, "cpu"))


def test_the_mlps_kernels_compile_once_for_all_lengths_and_do_not_spill():
    for compiled in compile_launches(launch_the_mlp).values():
        gated = [kernel for kernel in compiled if "gated" in kernel.name]
        assert [kernel.spilled_bytes for kernel in gated] == [0] * 3, [kernel[:4] for kernel in gated]


def launch_in_two_dtypes():
    for dtype in (torch.float32, torch.bfloat16):
        results(as_one, [x.to(dtype) for x in mlp_operands(16, 80, "cpu")])


def test_the_assembler_keeps_the_transposed_bytes():
    assert not any(map(garbles_fp8, compile_launches(launch_in_two_dtypes, targets=["sm_90"])["sm_90"]))
