"""The families that run on swapped parts, against transformers' eager code on one document at a time."""

import contextlib
import inspect
import re
import sys
import types
import warnings
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import lamella
from lamella.loop import events
from lamella.pretrained import transformers_code
from lamella.pretrained.probe import reference_functions
from lamella.state.pieces import piece_of
from tests.support.families import FAMILIES, FULL, SLIDING, tiny_family
from tests.support.ranks import run_ranks
from tests.support.tiny import VOCAB_SIZE, tiny_model

CAUSAL = transformers.AutoModelForCausalLM
_GENERATOR = torch.Generator().manual_seed(0)
DOCUMENTS = [torch.randint(3, VOCAB_SIZE, (length,), generator=_GENERATOR) for length in (5, 17, 9, 3, 12, 14)]
ROWS = [{"input_ids": ids.tolist()} for ids in DOCUMENTS]
WITH_EXPERTS = [name for name, (_, settings) in FAMILIES.items() if any("experts" in key for key in settings)]
LAYOUTS = {"tp=2": FULL, "cp=2": FULL, "pp=2": FAMILIES, "fsdp=2,ep=2": WITH_EXPERTS, "fsdp=2": ["gemma4", "qwen3.5"]}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each family's model, with the loss and the gradients that transformers gives."""
    root = tmp_path_factory.mktemp("families")
    for name in FAMILIES:
        torch.save(transformers_step(load(tiny_family(root / name, name))), root / f"{name}.pt")
    return root


def load(folder, **options):
    return CAUSAL.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager", **options)


def transformers_step(model, documents=DOCUMENTS):
    with reference_functions(model):  # FLA, if it is installed, takes no tensors on a CPU and tunes for minutes.
        losses = [model(ids[None], labels=ids[None], use_cache=False).loss * (len(ids) - 1) for ids in documents]
    loss = sum(losses) / sum(len(ids) - 1 for ids in documents)
    loss.backward()
    return loss.item(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def first_step(model, out, rows=ROWS, **options):
    """The Trainer after one packed step of an odd length, its loss, and this rank's piece of each gradient."""
    trainer = lamella.Trainer(model, rows, out=out, steps=2, quiet=True, **{"seq_len": 31, "device": "cpu"} | options)
    gradients, records = {}, []

    def keep(event):
        for name, parameter in trainer.engine.model.named_parameters():
            if parameter.grad is not None:
                piece = piece_of(parameter.grad)
                gradients[name] = piece.box, piece.data / event.weight.float()

    trainer.on(events.GradientsReady, keep)
    trainer.on(events.StepRecorded, lambda event: records.append(event.record))
    with contextlib.closing(trainer.steps()) as steps:
        next(steps)
    return trainer, records[0], gradients


def errors(root, name, layout="", **options):
    _, record, gradients = first_step(root / name, root / f"{name} {layout} {options}", parallel=layout, **options)
    loss, expected = torch.load(root / f"{name}.pt")
    found = {"loss": abs(record["loss"] / loss - 1)}
    for key, (box, gradient) in gradients.items():
        # The floor is for gradients that are zero on paper, such as that of a bias on the keys.
        found[key] = float((gradient - box.of(expected[key])).norm() / (expected[key].norm() + 1e-3))
    return found, expected.keys() - gradients.keys()


def wrong(found):
    return {key: error for key, error in found.items() if not error <= 1e-4}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_packed_step_matches_transformers(folders, name):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(transformers' (own )?code|cannot be traced)")
        found, missing = errors(folders, name, policy="recompute")
    assert (wrong(found), missing) == ({}, set())


def _on_layouts(root):
    return {(layout, name): errors(root, name, layout) for layout, names in LAYOUTS.items() for name in names}


@pytest.fixture(scope="module")
def on_two_ranks(folders):
    return run_ranks(2, _on_layouts, folders)


@pytest.mark.parametrize(("layout", "name"), [(layout, name) for layout, names in LAYOUTS.items() for name in names])
def test_each_axis_gives_the_same_gradient(on_two_ranks, layout, name):
    (first, missing), (second, also_missing) = (outcomes[layout, name] for outcomes in on_two_ranks)
    assert (wrong(first), wrong(second), missing & also_missing) == ({}, {}, set())


def test_the_manuals_table_of_families_is_what_these_tests_show(folders):
    page = (Path(__file__).parents[2] / "docs/reference/models.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| .+ \| (`.+`) \| (attention.*) \| (.+) \|$", page, re.MULTILINE)
    listed = {
        kind: set(f"{parts}, {axes}".split(", ")) for kinds, parts, axes in rows for kind in kinds.split("`")[1::2]
    }
    shown = {model_type: set() for model_type, _ in FAMILIES.values()}
    for name, (model_type, _) in FAMILIES.items():
        parts = re.search("Fast parts: (.*), fused loss.$", lamella.plan(folders / name, device="cpu")["model"])[1]
        axes = [layout[-4:-2] for layout, names in LAYOUTS.items() if name in names and layout != "fsdp=2"]
        shown[model_type] |= {*parts.split(", "), *axes}
    assert listed == shown


@pytest.mark.parametrize("name", FAMILIES)
def test_adapters_train_with_fp8_and_the_flops_are_known(name, tmp_path):
    # fp8 needs multiples of 16.
    changes = {"v_head_dim": 16, "qk_nope_head_dim": 16} if "kv_lora_rank" in FAMILIES[name][1] else {}
    changes |= {"granite4": {"mamba_n_heads": 16}, "nemotron-h": {"mamba_num_heads": 16}}.get(name, {})
    folder = tiny_family(tmp_path / "base", name, **changes)
    trainer, record, _ = first_step(folder, tmp_path / "run", fp8=True, lora_rank=2)
    assert record["loss"] == pytest.approx(transformers_step(load(folder))[0], rel=0.02) and record["grad_norm"] > 0
    assert trainer._job.provider.flops_per_token(8) > 0


@pytest.mark.parametrize("name", ["gemma4", "phi3", *WITH_EXPERTS])
def test_an_adapter_means_the_same_in_peft_and_merged(folders, name, tmp_path):
    options = {"lora_rank": 2, "lr": 0.02, "steps": 2, "schedule": "constant", "seq_len": 31}
    trainer = lamella.Trainer(folders / name, ROWS, out=tmp_path, quiet=True, device="cpu", **options)
    trainer.fit()
    adapted = [key for key, parameter in trainer.engine.model.named_parameters() if parameter.requires_grad]
    assert any(".experts." in key for key in adapted) == (name in WITH_EXPERTS)

    loss = lamella.evaluate(folders / name, ROWS, adapter=str(tmp_path / "adapter"), quiet=True, device="cpu")["loss"]
    assert loss < torch.load(folders / f"{name}.pt")[0] - 0.02
    with_adapter = peft.PeftModel.from_pretrained(load(folders / name), tmp_path / "adapter", is_trainable=True)
    assert sum(p.numel() for p in with_adapter.parameters() if p.requires_grad) == sum(
        p.numel() for p in trainer.engine.model.parameters() if p.requires_grad
    )
    for model in (with_adapter, load(tmp_path / "model")):
        assert transformers_step(model)[0] == pytest.approx(loss, rel=1e-5)


def test_a_document_leaves_its_neighbour_alone_whatever_is_installed(folders, monkeypatch):
    """transformers binds the GPU kernels of other packages on import, and they fail on a CPU or the meta device."""
    from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback as bind

    monkeypatch.setitem(sys.modules, "installed", types.SimpleNamespace(kernel=lambda *args: 1 / 0))
    file = transformers.models.qwen3_5_moe.modeling_qwen3_5_moe
    for function in ("torch_chunk_gated_delta_rule", "causal_conv1d_fn"):
        monkeypatch.setattr(file, function, bind("kernel", "installed")(inspect.unwrap(getattr(file, function))))
    monkeypatch.setattr(transformers_code, "_PROBED", {})
    folder = folders / "qwen3.5-moe"
    other = [{"input_ids": row["input_ids"][::-1]} if index % 2 else row for index, row in enumerate(ROWS)]
    first, second = (lamella.predict(folder, rows, quiet=True, device="cpu", seq_len=31) for rows in (ROWS, other))
    assert "Gated DeltaNet" in lamella.plan(folder, device="cpu")["model"]
    assert first[::2] == second[::2] and first[1] != second[1]


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5", "deepseek-v3"])
def test_fp8_moves_the_gradients_a_little(name, tmp_path):
    changes = {"v_head_dim": 16, "qk_nope_head_dim": 16} if name == "deepseek-v3" else {}
    folder = tiny_family(tmp_path / "base", name, **changes)
    exact, rounded = (first_step(folder, tmp_path / str(fp8), fp8=fp8)[2] for fp8 in (False, True))
    exact, rounded = (torch.cat([gradient.flatten() for _, gradient in each.values()]) for each in (exact, rounded))
    assert 0.01 < (rounded - exact).norm() / exact.norm() < 0.5


@pytest.mark.parametrize("name", ["gpt-oss", "glm4-moe", "gemma4-moe", "granite4"])
def test_the_balancing_loss_is_each_rows_and_layers(folders, name, tmp_path):
    ids, model, terms = DOCUMENTS[1], load(folders / name), []

    def balancing_loss(router, args, outputs):
        # Granite's order depends on the version of transformers.
        scores, choices = (outputs[0], outputs[2]) if outputs[0].is_floating_point() else (outputs[2], outputs[0])
        if name != "gemma4-moe":
            scores = F.normalize(scores.sigmoid(), p=1) if name == "glm4-moe" else scores.softmax(-1)
        shares = torch.bincount(choices.flatten(), minlength=scores.shape[1]) / len(ids)
        terms.append(scores.shape[1] * (shares * scores.mean(0)).sum())

    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(balancing_loss)
    (model(ids[None], labels=ids[None], use_cache=False).loss + 0.5 * sum(terms) / len(terms)).backward()
    _, _, gradients = first_step(folders / name, tmp_path, ROWS[1:2], balancing_loss=0.5)
    expected = {key: parameter.grad for key, parameter in model.named_parameters()}
    torch.testing.assert_close({key: each for key, (_, each) in gradients.items()}, expected, rtol=1e-3, atol=2e-5)


def test_the_balancing_bias_moves_the_routers_own(folders, tmp_path):
    options = {"steps": 1, "seq_len": 31, "quiet": True, "device": "cpu", "balancing_bias": 0.25}
    lamella.Trainer(folders / "glm4-moe", ROWS, out=tmp_path / "run", **options).fit()
    model, counts = load(folders / "glm4-moe"), torch.zeros(8)
    router = model.model.layers[1].mlp.gate
    router.register_forward_hook(
        lambda _, args, out: (counts.add_(torch.bincount(out[2].flatten(), minlength=8)), out)[1]
    )
    transformers_step(model)
    moved = load(tmp_path / "run/model").model.layers[1].mlp.gate.e_score_correction_bias
    assert torch.equal(moved, router.e_score_correction_bias + 0.25 * (counts.mean() - counts).sign())
    with pytest.raises(lamella.UserError, match="no bias on its choice"):
        lamella.Trainer(folders / "gpt-oss", ROWS, out=tmp_path / "other", **options).fit()


def test_a_setting_that_a_part_cannot_do_keeps_transformers_code(tmp_path):
    folder = tiny_family(tmp_path / "base", "qwen3.5", attention_dropout=0.5)
    said = lamella.plan(folder, device="cpu")["model"]
    assert "Fast parts: Gated DeltaNet, MLP, fused loss. On their own code: Qwen3_5Attention." in said
    loss = lamella.evaluate(folder, ROWS, quiet=True, device="cpu", seq_len=31)["loss"]
    assert loss == pytest.approx(transformers_step(load(folder))[0], rel=1e-5)
    with pytest.raises(lamella.UserError, match="no styles for cp"):
        lamella.plan(folder, device="cpu", parallel="cp=2")


UNEVEN = {
    # Only its sliding layers have sinks, and they have two key/value heads where the others have one.
    "mimo_v2_flash": SLIDING
    | {"num_key_value_heads": 1, "head_dim": 24, "v_head_dim": 16, "mlp_layer_types": ["dense"] * 2},
    "gemma4_text": FULL["gemma4-moe"][1] | {"enable_moe_block": False, "num_global_key_value_heads": 1},
}


def _uneven_under_tp(root):
    return [wrong(errors(root, name, "tp=2")[0]) for name in UNEVEN]


def test_attention_that_differs_between_blocks_is_split_as_each_needs(tmp_path):
    for name, settings in UNEVEN.items():
        torch.save(transformers_step(load(tiny_model(tmp_path / name, name, **settings))), tmp_path / f"{name}.pt")
    assert run_ranks(2, _uneven_under_tp, tmp_path) == [[{}, {}]] * 2


@pytest.mark.filterwarnings("ignore:.*runs on transformers' own code")
def test_attention_with_wrapped_projections_keeps_transformers_code(tmp_path):
    base = tiny_model(tmp_path, "moshi", head_dim=8, ffn_dim=48)
    # Its eager attention is causal only with a mask.
    reference = CAUSAL.from_pretrained(base, attn_implementation="sdpa")
    losses = [F.cross_entropy(reference(ids[None]).logits[0, :-1], ids[1:], reduction="none") for ids in DOCUMENTS]
    found = lamella.evaluate(base, ROWS, quiet=True, device="cpu")["loss"]
    assert found == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


def test_a_swap_that_differs_is_rejected(tmp_path, monkeypatch):
    attend = ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(
        ALL_ATTENTION_FUNCTIONS, "sdpa", lambda *args, **kwargs: (attend(*args, **kwargs)[0] * 1.01, None)
    )
    with pytest.warns(UserWarning, match="Lamella's attention would not give its exact result"):
        said = lamella.plan(tiny_family(tmp_path, "smollm3", rms_norm_eps=2e-5), device="cpu")["model"]
    assert "Fast parts: MLP, fused loss. On their own code: SmolLM3Attention." in said


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [("gemma4_text", "tp=2"), ("qwen3_next", "cp=2"), ("deepseek_v3", "tp=2"), ("gpt_oss", "fsdp=2,ep=2")],
)
def test_check_passes_on_a_real_config(model_type, layout, tmp_path):
    settings = {"gemma4_text": {"num_kv_shared_layers": 12}, "deepseek_v3": {"num_attention_heads": 4}}
    settings["deepseek_v3"] |= {"num_key_value_heads": 4, "n_routed_experts": 16}
    transformers.AutoConfig.for_model(model_type, **settings.get(model_type, {})).save_pretrained(tmp_path)
    report = lamella.check(tmp_path, parallel=layout, compile=False)
    assert report.ok, str(report)


@pytest.mark.hub
def test_granite_4_has_transformers_loss_on_its_real_weights():
    name, texts = (
        "ibm-granite/granite-4.0-350m",
        ["The river runs past the old mill.", "Two and two make four, as ever."],
    )
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        CAUSAL.from_pretrained(name, dtype=torch.float32),
    )
    rows = [torch.tensor(tokenizer.encode(text)) for text in texts]
    with torch.no_grad():
        total = sum(model(ids[None], labels=ids[None], use_cache=False).loss * (len(ids) - 1) for ids in rows)
    found = lamella.evaluate(name, [{"input_ids": ids.tolist()} for ids in rows], quiet=True, device="cpu", seq_len=24)
    assert found["loss"] == pytest.approx(total.item() / found["targets"], rel=1e-5)


REAL_HEADS = {
    "gemma2": {"head_dim": 256, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3": {"head_dim": 256},
    "gemma4": {"head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0},
    "qwen3.5-moe": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "gpt-oss": {"head_dim": 64},
    "deepseek-v3": {"head_dim": 64, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
    "glm4-moe-lite": {"head_dim": 64, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256},
    "phi3": {"head_dim": 96},
    "granite4": {"mamba_n_heads": 8, "mamba_d_state": 128, "head_dim": 64},
    "lfm2": {"head_dim": 64},
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL_HEADS)
def test_bf16_gradients_are_as_close_to_fp32_as_transformers_own(name, tmp_path, record_property):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.03, "sliding_window": 100}
    folder = tiny_family(tmp_path / "base", name, **sizes | REAL_HEADS[name])
    documents = [torch.randint(3, VOCAB_SIZE, (length,)) for length in (200, 31, 170, 150, 256, 90, 240, 211)]
    load(folder).bfloat16().save_pretrained(folder)
    exact, theirs = (
        transformers_step(load(folder, dtype=dtype).cuda(), [ids.cuda() for ids in documents])[1]
        for dtype in (torch.float32, torch.bfloat16)
    )
    rows = [{"input_ids": ids.tolist()} for ids in documents]
    ours = {
        key: each
        for key, (_, each) in first_step(folder, tmp_path / "run", rows, seq_len=512, device="cuda")[2].items()
    }

    def distance(gradients):
        return sum((gradients[key].float() - each).square().sum() for key, each in exact.items()).sqrt().item()

    record_property("error_over_transformers", distance(ours) / distance(theirs))
    # A token that rounding sends to another expert counts for much, on either side.
    assert distance(ours) < (1.5 if name in WITH_EXPERTS else 1.1) * distance(theirs)
