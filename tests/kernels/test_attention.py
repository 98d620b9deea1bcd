import random

import pytest
import torch
from torch._subclasses import FakeTensorMode

from lamella.errors import UserError
from lamella.kernels import attention, use_backend
from lamella.kernels.attention import flash_triton, tilings
from lamella.kernels.attention.flash import CUDNN_WIDTHS
from tests.kernels.compare import (
    TOLERANCE,
    TRITON_DEVICE,
    assert_matches,
    everywhere,
    large,
    other_gpu_dtypes,
    relative_error,
    results,
)


def one_document(q, k, v, window, sinks=None, scale=None, soft_cap=None, causal=True):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    scores = scores if soft_cap is None else soft_cap * torch.tanh(scores / soft_cap)
    reach = (window or len(q)) - 1
    visible = torch.ones_like(scores[0], dtype=torch.bool).tril(0 if causal else reach).triu(-reach)
    scores = scores.masked_fill(~visible, -torch.inf)
    log_mass = scores.logsumexp(-1, keepdim=True)
    log_mass = log_mass if sinks is None else torch.logaddexp(log_mass, sinks[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - log_mass).exp(), v)


def formula(q, k, v, documents, window, **settings):
    """Each document on its own."""
    rows = [zip(*(x[row].split(lengths) for x in (q, k, v)), strict=True) for row, lengths in enumerate(documents)]
    return torch.stack([torch.cat([one_document(*qkv, window, **settings) for qkv in row]) for row in rows])


def positions_of(documents, device):
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in documents]).to(device)


def random_qkv(rows, length, heads, kv_heads, head_dim, device, dtype):
    """`head_dim` may be a pair: the keys' and the values'."""
    key_dim, value_dim = head_dim if isinstance(head_dim, tuple) else (head_dim, head_dim)
    shapes = [(heads, key_dim), (kv_heads, key_dim), (kv_heads, value_dim)]
    return [torch.randn(rows, length, *shape, device=device, dtype=dtype) for shape in shapes]


def check(documents, window, heads, backend, device, dtype, has_sinks=False, **settings):
    positions = positions_of(documents, device) if any(len(row) > 1 for row in documents) else None
    assert_matches(
        lambda q, k, v, sinks=None: attention(q, k, v, positions, window, sinks=sinks, **settings),
        lambda q, k, v, sinks=None: formula(q, k, v, documents, window, sinks=sinks, **settings),
        [
            *random_qkv(len(documents), sum(documents[0]), *heads, device, dtype),
            *[torch.linspace(-1, 3, heads[0], device=device)] * has_sinks,
        ],
        backend,
    )


CASES = {
    "dense": ([[130]], None, (2, 1, 64)),
    "packed": ([[3, 1, 131], [64, 64, 7]], None, (1, 1, 64)),
    "window": ([[200]], 70, (1, 1, 16)),
    "packed-window": ([[50, 21]], 33, (4, 2, 24)),
    "odd-head": ([[2, 3]], None, (2, 2, 20)),
    "wide-head": ([[20, 21]], None, (1, 1, 256)),
}


@everywhere
@pytest.mark.parametrize("case", CASES)
def test_attention(backend, device, dtype, case):
    check(*CASES[case], backend, device, dtype)


@pytest.mark.parametrize("case", ["packed", "packed-window"])
def test_hopper_tiles_and_descriptors(case, hopper, monkeypatch):
    monkeypatch.setattr(tilings, "SECTION_BYTES", 6_000)
    monkeypatch.setattr(tilings, "SECTION_PROGRAMS", 1)
    check(*CASES[case], "triton", TRITON_DEVICE, torch.bfloat16)


SETTINGS = {
    "sinks": ([[9, 30]], 12, (2, 1, 16), {"has_sinks": True, "scale": 0.4}),
    "soft-cap": ([[9, 30]], None, (2, 1, 16), {"soft_cap": 2.0}),
    "both-ways": ([[37]], None, (1, 1, 16), {"causal": False}),
    "both-ways-packed": ([[3, 70, 7]], 20, (1, 1, 16), {"causal": False, "has_sinks": True, "soft_cap": 5.0}),
    "narrow-values": ([[5, 12]], None, (2, 1, (48, 32)), {}),
    "wide-values": ([[5, 12]], None, (1, 1, (16, 272)), {}),
    "widest-head": ([[5, 12]], None, (1, 1, 512), {"scale": 0.03}),
}


@everywhere
@pytest.mark.parametrize("case", SETTINGS)
def test_settings(backend, device, dtype, case):
    *sizes, settings = SETTINGS[case]
    check(*sizes, backend, device, dtype, **settings)


@pytest.mark.parametrize("case", ["both-ways-packed", "widest-head"])
def test_settings_with_hopper_tiles(case, hopper):
    *sizes, settings = SETTINGS[case]
    check(*sizes, "triton", TRITON_DEVICE, torch.bfloat16, **settings)


@pytest.mark.parametrize("descriptors", [False, True])
def test_views_are_read_in_place(descriptors, request):
    if descriptors:
        request.getfixturevalue("hopper")

    def views(heads_first, fused):
        return heads_first.transpose(1, 2), fused[..., :16], fused[..., 16:]

    inputs = [torch.randn(shape, device=TRITON_DEVICE).half() for shape in [(2, 2, 9, 16), (2, 9, 1, 48)]]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, use_backend("triton"):
        attention(*views(*inputs))
    assert "aten::clone" not in {event.name for event in profile.events()}
    assert_matches(lambda *x: attention(*views(*x)), lambda *x: formula(*views(*x), [[9]] * 2, None), inputs, "triton")


def test_bounds_carry_across_blocks_and_only_zeros_restart():
    positions = torch.randint(0, 30, (3, 101), device=TRITON_DEVICE)
    bounds = positions.new_empty(3, 2, 101, dtype=torch.int32)
    flash_triton.attention_bounds[(3, 2)](positions, bounds, 101, 25, BLOCK=16)
    document = (positions == 0).cumsum(1)
    visible = (document[:, :, None] == document[:, None, :]).tril().triu(-24)
    index = torch.arange(101, device=TRITON_DEVICE)
    assert torch.equal(bounds[:, 0], index + 1 - visible.sum(2))
    assert torch.equal(bounds[:, 1], index + visible.sum(1))


@everywhere
def test_a_document_does_not_reach_its_neighbours(backend, device, dtype):
    qkv = random_qkv(1, 60, 2, 1, 64, device, dtype)
    positions = positions_of([[20, 25, 15]], device)
    with use_backend(backend):
        before = attention(*qkv, positions)
        for x in qkv:
            x[:, 20:45] *= -9
        changed = (attention(*qkv, positions) != before).flatten(2).any(2)
    assert changed[0].tolist() == [False] * 20 + [True] * 25 + [False] * 15


@everywhere
def test_a_single_token_is_its_own_value(backend, device, dtype):
    q, k, v = random_qkv(2, 1, 2, 1, 64, device, dtype)
    with use_backend(backend):
        torch.testing.assert_close(attention(q, k, v), v.expand_as(q))


def test_the_reference_traces_without_reading_the_positions():
    documents = [[100, 60]]
    qkv, positions = random_qkv(1, 160, 2, 1, 8, "cpu", torch.float32), positions_of(documents, "cpu")
    compiled = torch.compile(attention, fullgraph=True, backend="eager")
    assert_matches(lambda *qkv: compiled(*qkv, positions), lambda *qkv: formula(*qkv, documents, None), qkv)
    with FakeTensorMode() as mode:
        assert attention(*map(mode.from_tensor, (*qkv, positions))).shape == qkv[0].shape


def test_bad_arguments_are_refused():
    q, k, v = random_qkv(2, 5, 4, 2, 8, "cpu", torch.float32)
    with pytest.raises(UserError, match="divides"):
        attention(q[:, :, :3], k, v)
    with pytest.raises(UserError, match="one floating-point dtype"):
        attention(q, k, v.half())
    with pytest.raises(UserError, match="positions"):
        attention(q, k, v, torch.arange(5))
    with pytest.raises(UserError, match="window"):
        attention(q, k, v, window=0)
    for name, value in {"sinks": torch.ones(2), "scale": -1.0, "soft_cap": 0.0}.items():
        with pytest.raises(UserError, match=name):
            attention(q, k, v, **{name: value})


def test_long_packed_rows_with_every_setting_on_a_cpu():
    settings = {"has_sinks": True, "scale": 0.3, "soft_cap": 4.0, "causal": False}
    check([[150, 3, 47]], 60, (2, 1, (8, 4)), "auto", "cpu", torch.float32, **settings)


MODELS = {
    "gemma-2": (512, (8, 4, 256), {"soft_cap": 50.0}),
    "gemma-3": (512, (4, 1, 256), {}),
    "gemma-4": (None, (8, 2, 512), {"scale": 0.05}),
    "qwen3.5": (None, (8, 2, 256), {}),
    "gpt-oss": (128, (64, 8, 64), {"has_sinks": True}),
    "deepseek-v3": (None, (4, 4, (192, 128)), {"scale": 0.1}),
    "phi-3": (2047, (4, 4, 96), {}),
    "phi-2": (None, (4, 4, 80), {}),
    "modernbert": (65, (12, 12, 64), {"causal": False}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_real_heads_on_a_gpu(model, dtype):
    window, heads, settings = MODELS[model]
    for documents in ([[1100]], [[700, 1, 399], [1100]]):
        check(documents, window, heads, "auto", "cuda", dtype, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(9, 3, 64), (8, 2, 128)])
def test_random_packings_on_a_gpu(heads):
    generator = random.Random(0)
    for _ in range(8):
        length = generator.randrange(100, 3000)
        cuts = [[0, *sorted(generator.sample(range(1, length), generator.randrange(6))), length] for _ in range(2)]
        documents = [torch.tensor(row).diff().tolist() for row in cuts]
        check(documents, generator.choice([None, 50, 700]), heads, "triton", "cuda", torch.bfloat16)


@pytest.mark.gpu
@other_gpu_dtypes
def test_other_dtypes_on_a_gpu(dtype):
    check(*CASES["packed"], "auto", "cuda", dtype)


@pytest.mark.gpu
def test_the_gradient_is_deterministic():
    qkv = random_qkv(4, 2048, 9, 3, 64, "cuda", torch.bfloat16)
    positions = positions_of([[700, 1348]], "cuda")
    first, grads = results(lambda *qkv: attention(*qkv, positions), qkv)
    for _ in range(5):
        again, _ = results(lambda *qkv: attention(*qkv, positions), qkv, grads)
        assert all(map(torch.equal, first, again))


@pytest.mark.gpu
@pytest.mark.parametrize("widths", CUDNN_WIDTHS, ids=str)
def test_dense_rows_too_long_for_the_scratch_buffer_take_cudnn_when_compiled_too(widths, monkeypatch):
    monkeypatch.setattr(tilings, "SCRATCH_BYTES", (1 << 20, 1 << 20))
    documents = [[2304]] * 2
    qkv = random_qkv(2, 2304, 8, 2, widths, "cuda", torch.bfloat16)
    for function in (attention, torch.compile(attention, fullgraph=True, backend="aot_eager")):
        assert_matches(function, lambda *qkv: formula(*qkv, documents, None), qkv)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            results(function, qkv)
        assert "aten::_scaled_dot_product_cudnn_attention_backward" in {event.name for event in profile.events()}


@large
def test_past_two_to_the_31_elements():
    qkv = random_qkv(2, 2**20 + 256, 8, 2, 128, "cuda", torch.bfloat16)
    positions = torch.arange(2**20 + 256, device="cuda")[None] % 256
    actual, grads = results(lambda *qkv: attention(*qkv, positions), qkv)
    assert actual[0].numel() > 2**31
    tail = (slice(-1, None), slice(-256, None))
    expected, _ = results(lambda *qkv: formula(*qkv, [[256]], None), [x[tail].double() for x in qkv], [grads[0][tail]])
    assert all(relative_error(a[tail], b) < TOLERANCE[torch.bfloat16] for a, b in zip(actual, expected, strict=True))
