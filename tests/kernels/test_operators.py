"""What every kernel promises: it compiles, traces without data, and refuses what it cannot differentiate."""

import pytest
import torch

from lamella import kernels
from lamella.errors import UserError
from lamella.kernels.linear_attention import gated_delta_rule, short_convolution
from tests.kernels.compare import TRITON_DEVICE, relative_error, results
from tests.kernels.compiling import compile_launches


def calls(length, device, dtype=torch.float32, head_dim=16, vocab=40):
    """Each kernel as a function of its differentiable inputs, and those."""

    def normal(*shapes):
        return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]

    positions = torch.arange(length, device=device)[None] % 5
    angles = torch.rand(1, length, head_dim // 2, device=device)
    qkv, head = (1, length, 2, 4, head_dim), [(1, length, 16), (vocab, 16)]
    return {
        "silu_mul": (kernels.silu_mul, normal((length,), (length,))),
        "swiglu": (kernels.swiglu, normal((length, 6))),
        "mlp": (kernels.gated_mlp, normal((length, 16), (48, 16), (16, 24))),
        "recomputed-mlp": (lambda *x: kernels.gated_mlp(*x, recompute=True), normal((length, 16), (48, 16), (16, 24))),
        "rope": (lambda x: kernels.split_rope(x, angles, angles), normal(qkv)),
        "rope-norm": (lambda x, *w: kernels.split_rope(x, angles, angles, *w), normal(qkv, (head_dim,), (head_dim,))),
        "attention": (
            lambda *x: kernels.attention(*x, positions),
            normal(*((1, length, heads, head_dim) for heads in (2, 1, 1))),
        ),
        "attention-settings": (
            lambda q, k, v, sinks: kernels.attention(q, k, v, scale=0.2, soft_cap=3.0, sinks=sinks, causal=False),
            normal(*[(1, length, 1, head_dim)] * 3, (1,)),
        ),
        "delta-rule": (
            lambda q, k, v, g, beta: gated_delta_rule(q, k, v, -g.abs(), beta, positions),
            normal(*[(1, length, 1, head_dim)] * 3, *[(1, length, 1)] * 2),
        ),
        "convolution": (
            lambda *x: short_convolution(*x, positions, "silu"),
            normal((1, length, 16), (16, 2), (16,)),
        ),
        "capped-loss": (
            lambda h, w, b: kernels.linear_cross_entropy(h, w, positions, bias=b, scale=0.5, soft_cap=3.0)[0],
            normal(*head, (vocab,)),
        ),
        "loss": (lambda *x: kernels.linear_cross_entropy(*x, positions, max_targets=length)[0], normal(*head)),
        "log-probs": (lambda *x: kernels.linear_log_probs(*x, positions), normal(*head)),
        "fp8": (kernels.fp8_linear, normal((length, 16), (32, 16))),
    }


every_kernel = pytest.mark.parametrize("name", list(calls(1, "meta")))


@every_kernel
def test_no_graph_break_and_no_new_graph_for_a_new_length(name):
    compiled = torch.compile(
        lambda function, *inputs: function(*inputs), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    torch.compiler.reset()
    with kernels.use_backend("triton"):
        for length, stance in [(7, "default"), (9, "fail_on_recompile")]:
            function, inputs = calls(length, TRITON_DEVICE)[name]
            expected, grads = results(function, inputs)
            with torch.compiler.set_stance(stance):
                actual, _ = results(lambda *x, function=function: compiled(function, *x), inputs, grads)
            torch.testing.assert_close(actual, expected)


@every_kernel
def test_meta_tensors_get_the_real_shapes_and_strides(name):
    with kernels.use_backend("triton"):
        real, meta = (results(*calls(7, device)[name])[0] for device in (TRITON_DEVICE, "meta"))
    assert [(x.shape, x.stride(), x.dtype) for x in real] == [(x.shape, x.stride(), x.dtype) for x in meta]


@every_kernel
def test_a_second_derivative_is_an_error(name):
    function, inputs = calls(7, TRITON_DEVICE)[name]
    with kernels.use_backend("triton"), pytest.raises(UserError, match="second derivative"):
        output = function(*(x.requires_grad_() for x in inputs))
        torch.autograd.grad((output[0] if isinstance(output, tuple) else output).sum(), inputs[0], create_graph=True)


@every_kernel
@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_integers_are_refused(name, backend):
    function, inputs = calls(7, TRITON_DEVICE)[name]
    with kernels.use_backend(backend), pytest.raises(UserError, match="floating-point"):
        function(*(x.long() for x in inputs))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: kernels.attention(x, x, x, torch.ones(1, 2, dtype=torch.bool)), "no mask"),
        (lambda x: kernels.attention(*[x[:, :, :0]] * 3), "kv_heads"),
        (lambda x: kernels.split_rope(x.new_ones(1, 2, 0, 3, 4), x[0, :1, :2, :2], x[0, :1, :2, :2]), "kv_heads"),
        (lambda x: kernels.gated_mlp(x.sum(), x.new_ones(2), x.new_ones(1, 1)), "inputs"),
        (lambda x: kernels.fp8_linear(x, x[0, 0], x[0, 0, :, :1]), "bias"),
        (lambda x: kernels.linear_log_probs(x[0, 0], x[0, 0].to("meta"), torch.arange(16)), "on meta"),
        (lambda x: kernels.sum_of_squares([x, None]), "no gradient"),
    ],
)
def test_odd_input_is_named(mistake, words):
    with pytest.raises(UserError, match=words):
        mistake(torch.ones(1, 2, 16, 16))


def launch_everything(lengths):
    for length in lengths:
        for name, (function, inputs) in calls(length, "cpu", torch.bfloat16, head_dim=64, vocab=50_257).items():
            if name not in ("attention-settings", "capped-loss"):  # other variants of the same kernels
                results(function, inputs)


def test_kernels_compile_once_for_all_lengths_and_do_not_spill():
    for target, compiled in compile_launches(launch_everything, [1, 16, 37]).items():
        names = [kernel.name for kernel in compiled]
        # Variants: fused or separate operands; QK norm; with or without what gradients need; fp8 layouts and formats.
        variants = {"gated_forward": 2, "gated_backward": 2, "rope_forward": 2, "rope_backward": 2}
        variants |= {"fp8_peak": 2, "fp8_cast": 4, "scan_forward": 2}
        hopper = ["logits_matmul", "join_tiles"]
        variants |= dict.fromkeys(hopper if target == "sm_90" else ["cross_entropy_rows"], 2)
        assert {name: names.count(name) for name in names if names.count(name) > 1} == variants, target
        assert all(kernel.spilled_bytes <= 64 for kernel in compiled), [kernel[:3] for kernel in compiled]
        assert all(kernel.shared_bytes <= (227 if target == "sm_90" else 64) << 10 for kernel in compiled)
        matrix_instruction = "wgmma" if target == "sm_90" else "v_mfma"
        assert sum(matrix_instruction in kernel.assembly for kernel in compiled) >= 3


@pytest.mark.gpu
def test_all_under_inductor():
    functions, inputs = zip(*calls(300, "cuda", torch.bfloat16, head_dim=64).values(), strict=True)
    counts = [len(group) for group in inputs]

    def everything(*flat):
        outputs, start = [], 0
        for function, count in zip(functions, counts, strict=True):
            output = function(*flat[start : start + count])
            outputs += output if isinstance(output, tuple) else [output]
            start += count
        return outputs

    flat = [x for group in inputs for x in group]
    expected, grads = results(everything, flat)
    actual, _ = results(torch.compile(everything, fullgraph=True), flat, grads)
    assert all(relative_error(a, b) < 1e-6 for a, b in zip(actual, expected, strict=True))
