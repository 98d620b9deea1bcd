from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from lamella import backward
from lamella.errors import UserError
from lamella.kernels import use_backend
from lamella.models import Decoder, DecoderConfig, ExpertsConfig
from lamella.state import decoder_mapper, export_model, load_weights, model_state
from tests.kernels.compare import relative_error
from tests.support.layouts import decoder, tokens
from tests.support.tiny import VOCAB_SIZE, tiny_config, tiny_model

QWEN = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MODELS = {
    "qwen3": ("qwen3_moe", QWEN | {"norm_topk_prob": True}),
    "qwen3-mixed": ("qwen3_moe", QWEN | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    "qwen2": ("qwen2_moe", QWEN | {"shared_expert_intermediate_size": 40}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 5}),
}
EXPERTS = ExpertsConfig(layers=frozenset({0, 1}), count=4, top_k=2, width=8, loss_weight=0.5)


def load(folder):
    config = DecoderConfig.from_hugging_face(transformers.AutoConfig.from_pretrained(folder))
    load_weights(model := Decoder(config), folder, decoder_mapper(config))
    return model


def load_theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same_gradients(ours, theirs, tolerance=1e-4):
    expected = decoder_mapper(ours.config)(gradients(theirs))
    for name, gradient in gradients(ours).items():
        assert relative_error(gradient, expected[name]) < tolerance, name


@pytest.mark.parametrize("name", MODELS)
def test_logits_loss_and_gradients_match_transformers_and_the_export_is_exact(tmp_path, name):
    folder = tiny_model(tmp_path / "model", MODELS[name][0], **MODELS[name][1])
    ours, theirs, ids = load(folder), load_theirs(folder), torch.randint(VOCAB_SIZE, (2, 13))
    expected = theirs(ids, labels=ids)
    expected.loss.backward()
    loss = ours(ids, targets=F.pad(ids[:, 1:], (0, 1), value=-100)).total / ids[:, 1:].numel()
    loss.backward()
    torch.testing.assert_close((ours(ids), loss), (expected.logits, expected.loss), rtol=0, atol=1e-4)
    assert_same_gradients(ours, theirs)

    export_model(tmp_path / "out", model_state(ours), decoder_mapper(ours.config), source=folder)
    stored, written = (load_file(path / "model.safetensors") for path in (folder, tmp_path / "out"))
    assert any(".experts.3." in name for name in written)
    torch.testing.assert_close(written, stored, rtol=0, atol=0)

    theirs.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(tmp_path / "fused/model.safetensors"))
    torch.testing.assert_close(load(tmp_path / "fused").state_dict(), ours.state_dict(), rtol=0, atol=0)


def test_the_balancing_loss_is_that_of_transformers_for_each_row_and_layer(tmp_path):
    folder = tiny_model(tmp_path, "qwen3_moe", **QWEN, output_router_logits=True, router_aux_loss_coef=0.3)
    ours, theirs, ids = load(folder), load_theirs(folder), torch.randint(1, VOCAB_SIZE, (3, 12))
    lengths, row_weights = torch.tensor([12, 7, 0]), torch.tensor([2.0, 5.0, 0.0])
    balance = (torch.arange(12) < lengths[:, None]) * (row_weights / lengths.clamp(min=1))[:, None]
    (0 * ours(ids, balance=balance).sum()).backward()

    for row, length, weight in zip(ids[:2], lengths, row_weights, strict=False):
        outputs = theirs(row[None, :length])
        loss = sum(load_balancing_loss_func((logits,), 6, 2) for logits in outputs.router_logits) / 2
        (0.3 * weight * loss + 0 * outputs.logits.sum()).backward()
    assert ours.blocks["0"].mlp.router.weight.grad.any()
    assert_same_gradients(ours, theirs)


def test_there_is_no_balancing_loss_unless_the_config_asks_for_router_logits():
    assert DecoderConfig.from_hugging_face(tiny_config("qwen3_moe", **QWEN)).experts.loss_weight == 0


def test_the_bias_changes_the_choice_but_not_the_weights():
    model = decoder(experts=replace(EXPERTS, bias_rate=0.5, normalise=False)).bfloat16()
    router, x = model.blocks["0"].mlp.router, torch.randn(1, 9, 16, dtype=torch.bfloat16)
    router.choice_bias.copy_(torch.tensor([0, 1001, 0, 1004]))
    choices, weights = router(x)
    assert (choices == torch.tensor([3, 1])).all()
    assert torch.equal(weights, F.linear(x, router.weight).float().softmax(-1)[..., [3, 1]])


def step(model, parts=1):
    """The gradients of a step with the balancing loss, and each layer's load."""
    batch, device = tokens(0), model.norm.weight.device
    routers = [block.mlp.router for block in model.blocks.values()]
    for router in routers:
        router.load = torch.zeros(4, device=device, requires_grad=True)
    for rows in torch.arange(8).tensor_split(parts):
        ids, targets, positions = (batch[name][rows].to(device) for name in ("ids", "targets", "positions"))
        model(ids, positions=positions, targets=targets, balance=(targets != -100).float()).total.backward()
    return gradients(model), torch.stack([router.load.grad for router in routers])


@pytest.mark.filterwarnings("error:.*cannot be traced")
@pytest.mark.parametrize(
    ("policy", "compiled"),
    [("keep", False), ("selective", False), ("recompute", False), ("selective", True), ("recompute", True)],
)
def test_gradients_and_load_do_not_depend_on_microbatches_or_recompute(policy, compiled):
    expected, expected_load = step(decoder(experts=EXPERTS))
    assert (expected_load.sum(1) == 2 * (tokens(0)["targets"] != -100).sum()).all()
    backward.wrap(model := decoder(experts=EXPERTS), policy, compile=compiled and {"backend": "aot_eager"})
    actual, load = step(model, parts=4)
    assert torch.equal(load, expected_load)
    assert all(relative_error(actual[name], expected[name]) < 1e-5 for name in expected)


@pytest.mark.gpu
@pytest.mark.parametrize("policy", ["keep", "selective"])
def test_compiled_blocks_on_a_gpu_match_the_references(policy):
    # With every expert chosen, rounding cannot change a choice.
    shape = {"experts": replace(EXPERTS, top_k=4, width=32), "hidden_size": 64, "head_dim": 64, "layers": 1}
    with use_backend("reference"):
        expected, expected_load = step(decoder(**shape).bfloat16().float().cuda())
    backward.wrap(model := decoder(**shape).bfloat16().cuda(), policy, compile={"fullgraph": True})
    actual, load = step(model)
    assert torch.equal(load, expected_load)
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert max(errors.values()) < 0.06, errors


def test_flops_count_only_the_chosen_experts():
    dense = decoder(intermediate_size=16).config
    assert replace(dense, experts=EXPERTS).flops_per_token(5) == dense.flops_per_token(5) + 6 * 2 * 4 * 16


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"router_jitter_noise": 0.1}, "router_jitter_noise"), ({"num_experts_per_tok": 9}, "9 of 8")],
)
def test_a_config_that_cannot_be_honoured_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        DecoderConfig.from_hugging_face(tiny_config("mixtral", **changes))
