"""Which of transformers' attention layers make q, k and v in one matmul, and that those compute the same."""

import copy

import pytest
import torch
import transformers
from torch import nn

from lamella import backward
from lamella.kernels import use_backend
from lamella.models.linear import Adapter, adapt
from lamella.models.parts.base import Row
from lamella.models.swaps.table import swap_parts
from tests.kernels.compare import TOLERANCE, TRITON_DEVICE, relative_error

SIZES = {"hidden_size": 16, "head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 5}
OTHERS = {"vocab_size": 8, "pad_token_id": 0, "num_hidden_layers": 1, "intermediate_size": 8, "num_local_experts": 4}


def pair(family, device=TRITON_DEVICE, **changes):
    """transformers' layer, a swapped copy, and a function that makes RoPE's tables."""
    config = transformers.AutoConfig.for_model(family, **SIZES | OTHERS | changes)
    body = transformers.AutoModel.from_config(config, attn_implementation="eager").to(device)
    for parameter in body.parameters():
        nn.init.normal_(parameter, std=0.3 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5)
    block = copy.deepcopy(body.layers[0])
    swap_parts([block], {"attention"})
    kind = ["sliding_attention"] * family.startswith("gemma3")
    return body.layers[0].self_attn, block.self_attn, lambda x, positions: body.rotary_emb(x, positions, *kind)


def gradients(layer, x, tables, mask, grad):
    x = x.detach().requires_grad_()
    out, _ = layer(hidden_states=x, position_embeddings=tables, attention_mask=mask)
    return [out, *torch.autograd.grad(out, [x, *(p for p in layer.parameters() if p.requires_grad)], grad.to(x.dtype))]


def compare(original, swapped, x, tables, tolerance):
    """Return whether the layers were joined."""
    places, grad = torch.arange(x.shape[1], device=x.device), torch.randn_like(x)
    distance = places[:, None] - places
    mask = torch.where((distance >= 0) & (distance < (getattr(original, "sliding_window", 0) or len(places))), 0, -1e9)
    with use_backend("triton"), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        actual = gradients(swapped, x, tables, None, grad)
    expected = gradients(original, x.float(), [table.float() for table in tables], mask[None, None], grad)
    errors = [relative_error(*both) for both in zip(actual, expected, strict=True)]
    assert max(errors) < tolerance, errors
    return "lamella::join_weights" in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("family", "changes", "joined"),
    [
        ("gemma3_text", {}, True),
        ("gemma2", {"attn_logit_softcapping": 0.5}, True),
        ("gpt_oss", {}, True),
        ("qwen3", {"attention_bias": True}, True),
        ("granite", {"num_key_value_heads": 1}, True),
        ("olmo2", {}, False),  # Its norms span the heads.
        ("olmo", {"clip_qkv": 8.0}, False),
        ("cohere", {}, False),  # It turns neighbouring channels.
        ("nemotron", {}, False),  # It turns half of each head.
        ("smollm3", {"no_rope_layers": [0]}, False),
    ],
)
def test_only_the_usual_form_is_joined(family, changes, joined):
    original, swapped, rope = pair(family, **changes)
    x = torch.randn(2, 16, 16, device=TRITON_DEVICE)
    tables = rope(x, torch.arange(16, device=x.device)[None])
    assert compare(original, swapped, x, tables, 1e-5) == joined


@pytest.mark.parametrize("frozen", [["k_proj"], ["q_proj", "k_proj", "v_proj", "q_norm"]])
def test_it_compiles_whole_with_frozen_weights_and_any_tables(frozen):
    original, swapped, _ = pair("gemma3_text")
    for name in frozen:
        getattr(original, name).requires_grad_(False), getattr(swapped, name).requires_grad_(False)
    x, *tables = torch.randn(3, 2, 16, 16, device=TRITON_DEVICE)
    torch.compiler.reset()
    assert compare(original, torch.compile(swapped, fullgraph=True, backend="aot_eager"), x, tables, 1e-5)


def test_documents_stay_apart_if_the_mask_is_given_by_position():
    original, _, rope = pair("llama")

    class Reordered(type(original)):
        def forward(self, hidden_states, attention_mask, position_embeddings, past_key_values=None, **kwargs):
            return super().forward(hidden_states, position_embeddings, attention_mask, past_key_values, **kwargs)

    layer = Reordered(original.config, 0).to(TRITON_DEVICE)
    swap_parts([nn.ModuleDict({"self_attn": layer})], {"attention"})
    x, positions = torch.randn(1, 32, 16, device=TRITON_DEVICE), torch.arange(32, device=TRITON_DEVICE)[None] % 16
    with use_backend("triton"):
        packed, _ = layer(x, positions, position_embeddings=rope(x, positions))
        alone, _ = layer(x[:, 16:], None, position_embeddings=rope(x, positions[:, 16:]))
    assert layer.usual_form and relative_error(packed[:, 16:], alone) < 1e-5


def test_few_tokens_a_hook_or_an_adapter_keep_transformers_code():
    _, swapped, _ = pair("gemma3_text")
    swapped.to("meta")

    def is_joined(length):
        x = torch.empty(1, length, 16, device="meta")
        with use_backend("triton"), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as ran:
            swapped(x, position_embeddings=(x, x), attention_mask=None)
        return "lamella::join_weights" in {event.name for event in ran.events()}

    assert is_joined(32) and not is_joined(31)
    for child in (swapped.v_proj, swapped.k_norm):
        with child.register_forward_hook(lambda *_: None):
            assert not is_joined(32)
    adapt(swapped.q_proj, Adapter(2, 1))
    assert not is_joined(32)


@pytest.mark.parametrize("policy", ["keep", "selective"])
@pytest.mark.parametrize("family", ["gemma3_text", "granite"])
def test_it_keeps_what_the_planner_counts_and_no_copy_of_the_weights(family, policy):
    _, swapped, _ = pair(family, "meta", hidden_size=256, head_dim=128)
    x, cos, sin = (torch.empty(1, 512, width, device="meta", dtype=torch.bfloat16) for width in (256, 128, 128))
    footprint = swapped.bfloat16().footprint(Row(512, 2, on_gpu=True))
    torch.compiler.reset()
    backward.wrap(nn.ModuleList([swapped]), policy, blocks=[swapped], compile={"backend": "aot_eager_decomp_partition"})
    with use_backend("triton"):
        out, _ = swapped(x.requires_grad_(), position_embeddings=(cos, sin), attention_mask=None)
    shared = {tensor.untyped_storage()._cdata for tensor in (*swapped.parameters(), cos, sin)}
    saved = {each.untyped_storage()._cdata: each.untyped_storage().nbytes() for each in out.grad_fn.saved_tensors}
    assert sum(saved[key] for key in saved.keys() - shared) == pytest.approx(footprint.kept[policy], rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "head_dim", "kv_heads"), [("gemma3_text", 256, 1), ("gpt_oss", 64, 2)])
def test_bf16_at_real_head_sizes(family, head_dim, kv_heads):
    original, swapped, rope = pair(family, hidden_size=128, head_dim=head_dim, num_key_value_heads=kv_heads)
    x = torch.randn(2, 300, 128, device="cuda", dtype=torch.bfloat16)
    tables = rope(x, torch.arange(600, device="cuda").view(2, 300))
    assert compare(original.bfloat16().float(), swapped.bfloat16(), x, tables, 3 * TOLERANCE[x.dtype])
