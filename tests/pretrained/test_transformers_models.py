"""Models that run on transformers' own code, against transformers alone."""

import warnings

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file

import lamella
from lamella.loop import events
from lamella.state import read_weights
from tests.support.families import LATENT, tiny_family
from tests.support.ranks import run_ranks
from tests.support.runs import abandon_after, assert_same_run, chat, trajectory
from tests.support.tiny import VOCAB_SIZE, WORDS, chat_rows, tiny_model, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on transformers' own code")

CAUSAL = transformers.AutoModelForCausalLM
QUIET = {"quiet": True, "device": "cpu"}
BERT = {"is_decoder": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
BERT_PACKS = Version(transformers.__version__) >= Version("5.27")
GPT2 = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_GENERATOR = torch.Generator().manual_seed(0)
DOCUMENTS = [torch.randint(3, VOCAB_SIZE, (length,), generator=_GENERATOR) for length in (5, 17, 9, 3, 12)]
ROWS = [{"input_ids": ids.tolist()} for ids in DOCUMENTS]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    tiny_model(folder / "base", "gpt2", **GPT2)
    write_jsonl(folder / "chats.jsonl", chat_rows(24))
    return folder


def loss_of(model):
    losses = [model(ids[None], labels=ids[None], use_cache=False).loss * (len(ids) - 1) for ids in DOCUMENTS]
    return sum(losses) / sum(len(ids) - 1 for ids in DOCUMENTS)


@pytest.mark.parametrize(
    ("family", "shape", "policy", "notes"),
    [
        ("gpt2", GPT2, "recompute", []),
        ("gemma", {}, "selective", []),
        ("gemma2", {"sliding_window": 4, "attn_logit_softcapping": 0.5}, "recompute", []),
        ("phi", {"head_dim": 8}, "keep", []),  # Its head has a bias.
        ("granite", {"logits_scaling": 4.0}, "keep", []),
        # Its logits' scale follows from the hidden size, which is more than the probe's.
        ("minicpm3", LATENT | {"hidden_size": 96, "dim_model_base": 32}, "keep", []),
        ("bert", BERT, "keep", [*["Packing"] * (not BERT_PACKS), "fused loss"]),  # Its head has a hidden layer.
        ("mamba", {"state_size": 4}, "recompute", ["Packing"]),
        # Its experts are stored one by one, and stacked when they are loaded.
        ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}, "keep", []),
        ("llama", {"hidden_act": "gelu"}, "keep", ["hidden_act"]),
    ],
)
def test_gradients_and_export_match_transformers(family, shape, policy, notes, tmp_path):
    base = tiny_model(tmp_path / "base", family, **shape)
    trainer = lamella.Trainer(base, ROWS, out=tmp_path / "run", seq_len=32, policy=policy, lr=0.01, **QUIET)
    gradients = {}
    parameters = lambda: trainer.engine.model.named_parameters()  # noqa: E731
    trainer.on(events.GradientsReady, lambda _: gradients.update({name: p.grad.clone() for name, p in parameters()}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        record = trainer.fit()
    said = " ".join(str(warning.message) for warning in caught)
    assert [note for note in ("Packing", "fused loss", "hidden_act", "cannot be traced") if note in said] == notes
    assert len(trainer._job.datasets[0]) == (len(ROWS) if "Packing" in notes else 2)

    reference = CAUSAL.from_pretrained(base, attn_implementation="eager")
    loss = loss_of(reference)
    loss.backward()
    assert record["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for name, parameter in reference.named_parameters():
        # The floor is for gradients that are zero on paper, such as that of a bias on the keys.
        assert (gradients[name] / record["weight"] - parameter.grad).norm() <= 1e-4 * parameter.grad.norm() + 1e-7, name

    assert read_weights(tmp_path / "run/model").keys() == read_weights(base).keys()
    exported = dict(CAUSAL.from_pretrained(tmp_path / "run/model").named_parameters())
    torch.testing.assert_close(exported, dict(parameters()), rtol=0, atol=0)


def test_latent_attention_that_expands_in_its_own_way_keeps_its_code(tmp_path, monkeypatch):
    attention = transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3Attention
    usual = attention.expand_kv
    monkeypatch.setattr(attention, "expand_kv", lambda self, latent, shared: usual(self, 3 * latent, shared))
    base = tiny_family(tmp_path, "deepseek-v3", kv_lora_rank=24)  # The findings are kept for each config.
    with pytest.warns(UserWarning, match="attention would not give its exact result"):
        found = lamella.evaluate(base, ROWS, **QUIET)["loss"]
    assert found == pytest.approx(loss_of(CAUSAL.from_pretrained(base)).item(), rel=1e-5)


def test_a_model_whose_gradient_cannot_be_probed_keeps_its_code(tmp_path):
    base = tiny_model(tmp_path, "hrm_text")  # It runs its blocks several times, at first without gradients.
    expected = loss_of(CAUSAL.from_pretrained(base)).item()
    assert lamella.evaluate(base, ROWS, **QUIET)["loss"] == pytest.approx(expected, rel=1e-5)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}, "max_position_embeddings": 12}


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("phi3", {"rope_parameters": LONGROPE, "head_dim": 8, "original_max_position_embeddings": 12}),
        ("gemma", DYNAMIC),
        ("gpt_neox", DYNAMIC | {"hidden_size": 64}),  # It has no parts.
        (
            "minimax_m3_vl_text",
            {"layer_types": ["minimax_m3_sparse"] * 2, "mlp_layer_types": ["dense"] * 2, "dense_intermediate_size": 48}
            | {"index_n_heads": 2, "index_head_dim": 16, "index_block_size": 13, "index_topk_blocks": 1},
        ),
        (
            "inkling_text",
            {
                "unpadded_vocab_size": VOCAB_SIZE - 2,
                "logits_mup_width_multiplier": 1.0,
                "mlp_layer_types": ["dense"] * 2,
            }
            | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16},
        ),
    ],
)
def test_what_begins_beyond_the_probes_tokens_and_vocabulary_is_exact(family, shape, tmp_path):
    base, total = tiny_model(tmp_path, family, **shape), 0.0
    reference = CAUSAL.from_pretrained(base, attn_implementation="eager")
    for ids in sorted(DOCUMENTS, key=len):  # Dynamic RoPE remembers the longest call so far.
        logits = reference(ids[None], use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum").item()
    expected = total / sum(len(ids) - 1 for ids in DOCUMENTS)
    assert lamella.evaluate(base, ROWS, seq_len=64, **QUIET)["loss"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("cpmant", {"num_hidden_layers": 1, "num_attention_heads": 2, "dim_head": 8, "dim_ff": 16}),
        ("prophetnet", {"num_decoder_layers": 1, "num_decoder_attention_heads": 2, "is_encoder_decoder": False}),
    ],
)
def test_a_model_that_reads_its_embeddings_in_its_own_way_is_still_probed(family, shape, tmp_path):
    base = tiny_model(tmp_path)
    transformers.AutoConfig.for_model(family, hidden_size=32, vocab_size=VOCAB_SIZE, **shape).save_pretrained(base)
    with pytest.raises(lamella.UserError, match="lets a token see later ones"):
        lamella.evaluate(base, ROWS, **QUIET)


def test_the_fused_head_keeps_its_own_bias(tmp_path):
    shape = {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "is_decoder": True, "attention_head_size": 8}
    base = tiny_model(tmp_path, "reformer", **shape)  # It stores a second bias, which it does not use.
    expected = loss_of(CAUSAL.from_pretrained(base)).item()
    assert lamella.evaluate(base, ROWS, **QUIET)["loss"] == pytest.approx(expected, rel=1e-5)


def test_an_old_spelling_is_read_and_a_stray_weight_refused(gpt2, tmp_path):
    base = tiny_model(tmp_path / "base", "gpt2", **GPT2)
    weights = {name.removeprefix("transformer."): x for name, x in load_file(base / "model.safetensors").items()}
    weights |= {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    save_file(weights, base / "model.safetensors")
    assert lamella.evaluate(base, ROWS, **QUIET)["loss"] == lamella.evaluate(gpt2 / "base", ROWS, **QUIET)["loss"]
    weights["h.2.ln_1.bias"] = weights.pop("ln_f.bias")
    save_file(weights, base / "model.safetensors")
    with pytest.raises(lamella.UserError, match=r"lacks transformer\.ln_f\.bias.* h\.2\.ln_1\.bias"):
        lamella.evaluate(base, ROWS, **QUIET)


RUNS = {"whole": {}, "scratch": {"from_scratch": True}, "lora": {"lora_rank": 2}}
SHORT = {"steps": 3, "save_every": 0, "policy": "recompute", "optimizer": "sgd", "lr": 0.1}


def _train_on_layouts(files):
    for name, options in RUNS.items():
        for axis in ("dp", "fsdp"):
            chat(files, files / f"{name}-{axis}", parallel=f"{axis}=2", **SHORT | options).fit()


def test_data_parallel_runs_equal_one_process(gpt2):
    run_ranks(2, _train_on_layouts, gpt2)
    for name, options in RUNS.items():
        chat(gpt2, gpt2 / name, **SHORT | options).fit()
        for axis in ("dp", "fsdp"):
            assert_same_run(gpt2 / f"{name}-{axis}", gpt2 / name, tolerance=1e-4)


def test_from_scratch_starts_as_transformers_does(tmp_path):
    base = tiny_model(tmp_path / "base", "gpt2", hidden_size=128)
    lamella.Trainer(base, ROWS, out=tmp_path / "run", from_scratch=True, lr=0, **QUIET).fit()
    ours = read_weights(tmp_path / "run/model")
    for name, theirs in CAUSAL.from_config(transformers.AutoConfig.from_pretrained(base)).named_parameters():
        torch.testing.assert_close(torch.std_mean(ours[name]), torch.std_mean(theirs), rtol=0.05, atol=0.003)


def test_a_resumed_run_with_dropout_is_bit_equal(gpt2, tmp_path):
    options = {"model": str(tiny_model(tmp_path / "base", "gpt2")), "steps": 3}
    chat(gpt2, tmp_path / "whole", **options, policy="keep").fit()
    abandon_after(chat(gpt2, tmp_path / "broken", **options, policy="recompute"), 1)
    chat(gpt2, tmp_path / "broken", **options, policy="recompute").fit()
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize("family", ["gemma2", "bloom"])
def test_dpo_scores_and_learns(family, tmp_path):
    base = tiny_model(tmp_path / "base", family)
    pairs = [{"prompt": f"{word}:", "chosen": word[::-1], "rejected": word * 2} for word in WORDS[:4]]
    tokenizer, reference = transformers.AutoTokenizer.from_pretrained(base), CAUSAL.from_pretrained(base)
    for pair, found in zip(pairs, lamella.predict(base, pairs, "dpo", **QUIET), strict=True):
        prompt, reply = tokenizer.encode(pair["prompt"]), tokenizer.encode(pair["chosen"] + tokenizer.eos_token)
        loss = reference(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss
        assert found["chosen_log_prob"] == pytest.approx(-loss.item() * len(reply), rel=1e-4)
    lamella.Trainer(base, pairs, "dpo", out=tmp_path / "run", steps=3, seq_len=64, lr=0.003, **QUIET).fit()
    losses = [line[1] for line in trajectory(tmp_path / "run")]
    assert losses[0] == pytest.approx(0.6931, abs=1e-3)
    assert losses[-1] < 0.65


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": "gpt2", "n_positions": 64}, {"seq_len": 65}, "only 64 positions"),
        ({"model_type": "gpt2"}, {"parallel": "tp=2"}, "no styles for tp"),
        ({"model_type": "vit"}, {}, "no causal language model"),
        ({"model_type": "bert-generation"}, {}, "lets a token see later ones"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}, {}, "quantization_config"),
    ],
)
def test_what_cannot_work_is_refused(gpt2, changes, options, message, tmp_path):
    base = tiny_model(tmp_path / "base")
    small = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": VOCAB_SIZE}
    transformers.AutoConfig.for_model(**small | changes).save_pretrained(base)
    with pytest.raises(lamella.UserError, match=message):
        chat(gpt2, tmp_path / "run", model=str(base), **options).fit()


def test_packed_rows_of_your_own_are_refused_where_they_would_leak(tmp_path):
    ids = DOCUMENTS[0]
    rows = [{"input_ids": ids, "targets": ids, "positions": torch.tensor([0, 1, 2, 0, 1])}]
    with pytest.raises(lamella.UserError, match="see each other"):
        lamella.evaluate(tiny_model(tmp_path, "bloom"), rows, **QUIET)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"policy": "recompute"}, {"lora_rank": 16}])
def test_compiled_blocks_train_on_a_gpu(gpt2, options, tmp_path):
    lamella.Trainer(gpt2 / "base", ROWS, out=tmp_path, seq_len=32, steps=4, lr=0.01, quiet=True, **options).fit()
    losses = [line[1] for line in trajectory(tmp_path)]
    assert losses[0] == pytest.approx(loss_of(CAUSAL.from_pretrained(gpt2 / "base")).item(), rel=0.01)
    assert losses[-1] < losses[0] - 0.1
