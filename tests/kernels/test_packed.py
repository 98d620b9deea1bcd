"""Weights in a few bits: their codes against bitsandbytes', and their kernels against dense weights."""

import pickle

import pytest
import torch

from lamella import kernels
from lamella.kernels.linear.projection import Projection, project
from lamella.kernels.mlp.fused import can_fuse, fused_mlp
from lamella.kernels.moe import packed as packed_experts
from lamella.kernels.moe.grouped import grouped_linear
from lamella.kernels.moe.permute import combine, permute, sort_by_expert
from lamella.kernels.quant import packed
from lamella.kernels.quant.fp8 import FP8
from lamella.kernels.quant.fp8_weights import Fp8Weights
from lamella.kernels.quant.mxfp4 import Mxfp4
from lamella.kernels.quant.nf4 import DYNAMIC, FourBit, Nf4
from lamella.models.linear import Adapter, Segment
from tests.kernels.compare import TRITON_DEVICE, relative_error
from tests.kernels.compiling import compile_launches


class Int8(packed.Packed):
    """A format of one's own, with a table for its 8 bits."""

    name = "int8"
    values = tuple(map(float, range(-128, 128)))

    def __init__(self, width, block=64):
        super().__init__(width, block)

    def _encode_blocks(self, blocks):
        scales = blocks.abs().amax(1).clamp(min=1e-30) * (1 / 127)  # A GPU divides by a number in this way.
        return packed.nearest(blocks / scales[:, None], self.values), scales


KINDS = [Nf4, FourBit, Fp8Weights, Mxfp4, Int8]


def random(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def uneven(*shape, device="cpu"):
    """Rows of many sizes, one of them zero."""
    weight = random(*shape) * (2 * random(*shape[:-1], 1)).exp() / 100
    return weight.index_fill_(-2, torch.tensor([1]), 0).to(device)


# Blocks and groups that end with a row, that run across rows, and rows longer than a group.
@pytest.mark.parametrize("shape", [(96, 576), (701, 48), (35, 10), (3, 16384 + 128)])
@pytest.mark.parametrize(("kind", "table"), [(Nf4, "nf4"), (FourBit, "nf4"), (FourBit, "fp4")])
def test_the_codes_and_values_are_those_of_bitsandbytes(kind, table, shape, monkeypatch):
    bnb = pytest.importorskip("bitsandbytes.functional")
    monkeypatch.setattr(packed, "_CHUNK", 4096)
    weight, format = (random(*shape) / 50).bfloat16(), kind(shape[1], name=table)
    codes, state = bnb.quantize_4bit(weight, blocksize=64, compress_statistics=kind is Nf4, quant_type=table)
    ours, theirs = format.encode(weight), bnb.dequantize_4bit(codes, state).view(shape)
    if table == "nf4":  # fp4 has two codes for zero.
        assert torch.equal(ours[:, : shape[1] // 2].flatten(), codes.flatten())
    if kind is Nf4:
        assert state.state2.code.tolist() == list(DYNAMIC)
        # On a CPU it rounds a scale through a table, which at times misses the nearest code.
        assert (format.dequantize(ours, torch.bfloat16) != theirs).float().mean() < 0.02
        ours = format.pack_nested(shape, codes, state.absmax, state.state2.absmax, state.offset)
    assert torch.equal(format.dequantize(ours, torch.bfloat16), theirs)


@pytest.mark.parametrize(("kind", "error"), [(Nf4, 0.1), (Fp8Weights, 0.03), (Mxfp4, 0.13)])
def test_the_values_are_close_and_the_same_however_a_row_is_cut(kind, error):
    weight = random(3, 40, 192)
    whole, cut = kind(192), pickle.loads(pickle.dumps(kind(48)))
    values = whole.dequantize(whole.encode(weight), torch.float32)
    assert error / 2 < relative_error(values, weight) < error
    shards = [cut.dequantize(shard, torch.float32) for shard in cut.encode(weight).chunk(4, -1)]
    assert torch.equal(torch.cat(shards, -1), values)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("shape", "dtype"), [((2, 50, 200), torch.float32), ((37, 576), torch.bfloat16)])
def test_the_kernel_equals_the_reference(kind, shape, dtype):
    format = kind(shape[-1])
    stored = format.encode(uneven(*shape, device=TRITON_DEVICE))
    with kernels.use_backend("triton"):
        assert torch.equal(format.dequantize(stored, dtype), format.reference(stored, dtype))


def results_of(layer, *inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    y = layer(*inputs)
    return [y, *torch.autograd.grad(y, inputs, random(*y.shape, dtype=y.dtype, device=y.device))]


def test_an_adapted_mlp_of_two_formats_equals_its_dequantized_weights():
    formats, like = (Nf4(32), Fp8Weights(48)), {"dtype": torch.bfloat16, "device": TRITON_DEVICE}
    stored = [
        format.encode(random(rows, format.width, **like) / 4) for format, rows in zip(formats, (96, 32), strict=True)
    ]
    dense = [format.reference(each, torch.bfloat16) for format, each in zip(formats, stored, strict=True)]

    def mlp(x, a, b, down_a, down_b):
        layers = Projection(stored[0], a, b, formats[0]), Projection(stored[1], down_a, down_b, formats[1])
        assert can_fuse(x, *layers)
        return fused_mlp(x, *layers)

    def expected(x, a, b, down_a, down_b):
        return fused_mlp(x, Projection(dense[0], a, b), Projection(dense[1], down_a, down_b))

    inputs = [random(*shape, **like) / 2 for shape in ((9, 32), (8, 32), (96, 4), (4, 48), (32, 4))]
    with kernels.use_backend("triton"):
        torch.testing.assert_close(results_of(mlp, *inputs), results_of(expected, *inputs), rtol=0, atol=0)


@pytest.mark.parametrize(("tiled", "outputs", "inputs"), [(False, 24, 16), (True, 272, 16), (True, 20, 12)])
def test_experts_in_slices_equal_their_dequantized_weights(tiled, outputs, inputs, monkeypatch):
    monkeypatch.setattr(packed_experts, "_SLICE_ELEMENTS", 8000)
    format, choices = Nf4(inputs), torch.tensor([[0], [2], [2], [0], [2]], device=TRITON_DEVICE)
    stored, x = format.encode(random(3, outputs, inputs, device=TRITON_DEVICE)), random(5, inputs, device=TRITON_DEVICE)
    chosen = format.reference(stored, x.dtype)[choices[:, 0]]
    with kernels.use_backend("triton" if tiled else "reference"):
        routes = sort_by_expert(choices, 3, tiled=tiled)
        ours = results_of(
            lambda x: combine(packed_experts.packed_grouped_linear(permute(x, routes), stored, routes, format), routes),
            x,
        )
    assert max(map(relative_error, ours, results_of(lambda x: (chosen * x[:, None]).sum(2), x))) < 2e-3


@pytest.mark.parametrize("backend", [None, "aot_eager_decomp_partition"])
def test_no_dequantized_weight_is_kept_for_the_backward_pass(backend):
    format, routes = Nf4(64), sort_by_expert(torch.tensor([[0], [1]]), 2, tiled=False)
    weight, experts = format.encode(random(64, 64)), format.encode(random(2, 64, 64))

    def layers(x):
        return packed_experts.packed_grouped_linear(project(x, weight, format=format).sin(), experts, routes, format)

    kept, x = [], random(2, 64).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        y = (torch.compile(layers, backend=backend, fullgraph=True) if backend else layers)(x)
    assert max(each.numel() for each in kept if each.is_floating_point()) == x.numel()
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.autograd.grad(layers(x).sum(), x)[0])


def test_adapters_ride_along_in_an_mlp_with_fp8_matmuls():
    format, like, nf4 = FP8, {"dtype": torch.bfloat16, "device": TRITON_DEVICE}, Nf4(48)
    first, second = random(96, 32, **like) / 4, nf4.encode(random(32, 48, **like) / 4)

    def fused(x, a, b, down_a, down_b):
        return fused_mlp(x, Projection(first, a, b, format), Projection(second, down_a, down_b, nf4))

    def apart(x, a, b, down_a, down_b):
        b = Adapter(4, 1.0, segments=(Segment(), Segment())).spread(b)
        return project(kernels.swiglu(project(x, first, a, b, format)), second, down_a, down_b, nf4)

    inputs = [random(*shape, **like) / 2 for shape in ((9, 32), (8, 32), (96, 4), (4, 48), (32, 4))]
    with kernels.use_backend("triton"):
        errors = list(map(relative_error, results_of(fused, *inputs), results_of(apart, *inputs)))
    # Only the gradient of x passes through e5m2, where bf16's last bit can flip a rounding of 25%.
    assert errors.pop(1) < 0.05
    assert max(errors) < 0.02


def _dequantize_each():
    for format in (Nf4(4096), Fp8Weights(4096), Mxfp4(2880)):
        format.dequantize(torch.zeros(format.stored_shape((8, format.width)), dtype=torch.uint8), torch.bfloat16)


def test_the_kernel_compiles_to_wide_stores_without_shared_memory():
    compiled = compile_launches(_dequantize_each, targets=("sm_80", "gfx942"))
    assert [len(each) for each in compiled.values()] == [3, 3]
    for kernel in compiled["sm_80"]:
        assert (kernel.spilled_bytes, kernel.shared_bytes) == (0, 0)
        assert "st.global.v4" in kernel.assembly


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_real_weight_is_the_same_on_the_gpu(kind):
    format, weight = kind(4096), uneven(1024, 4096).bfloat16()
    stored = format.encode(weight, torch.device("cuda"))
    assert torch.equal(stored.cpu(), format.encode(weight))
    stored = stored.repeat(28, 1)
    assert torch.equal(format.dequantize(stored, torch.bfloat16), format.reference(stored, torch.bfloat16))


@pytest.mark.gpu
def test_real_experts_equal_their_dequantized_weights():
    format, like = Mxfp4(2880), {"dtype": torch.bfloat16, "device": "cuda"}
    stored, x = format.encode(torch.randn(32, 5760, 2880, **like)), torch.randn(2048, 2880, **like)
    routes, dense = (
        sort_by_expert(torch.rand(2048, 32, device="cuda").topk(4).indices, 32, tiled=True),
        format.reference(stored, x.dtype),
    )
    ours = results_of(
        lambda x: combine(packed_experts.packed_grouped_linear(permute(x, routes), stored, routes, format), routes), x
    )
    theirs = results_of(lambda x: combine(grouped_linear(permute(x, routes), dense, routes), routes), x)
    assert max(map(relative_error, ours, theirs)) < 6e-3
