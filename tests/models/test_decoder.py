import copy
import json
import math

import pytest
import torch
import torch.nn.functional as F
import transformers

from lamella import UserError
from lamella.models import Decoder, DecoderConfig, Rope, RopeConfig
from lamella.state import decoder_mapper, load_weights, resolve_model
from tests.support.tiny import tiny_config, tiny_model

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 64}
VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
    "llama-llama3": ("llama", {"rope_parameters": LLAMA3 | ORIGINAL}),
    "llama-yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"num_key_value_heads": 1}),
}


def load_both(folder):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    config = DecoderConfig.from_hugging_face(theirs.config)
    ours = Decoder(config)
    load_weights(ours, folder, decoder_mapper(config))
    return ours, theirs


def relative_error(value, reference):
    return ((value - reference).norm() / reference.norm()).item()


def assert_packed_matches_unpacked(folder, documents):
    ours, theirs = load_both(folder)
    logits = [theirs(document[None]).logits[0] for document in documents]
    # In fp32, the sum inside the CPU's log_softmax alone puts SmolLM2's gradients 3e-4 off their true values.
    pairs = zip(logits, documents, strict=True)
    loss = sum(F.cross_entropy(scores[:-1].double(), ids[1:], reduction="sum") for scores, ids in pairs)
    loss.backward()

    ids = torch.cat(documents)[None]
    positions = torch.cat([torch.arange(len(document)) for document in documents])[None]
    targets = torch.cat([F.pad(document[1:], (0, 1), value=-100) for document in documents])[None]
    total = ours(ids, positions=positions, targets=targets).total
    total.backward()

    with torch.no_grad():
        assert relative_error(ours(ids, positions=positions)[0], torch.cat(logits)) < 1e-4
        assert relative_error(ours(documents[0][None])[0], logits[0]) < 1e-4
    assert total.item() == pytest.approx(loss.item(), rel=1e-4)
    gradients = decoder_mapper(ours.config).inverse()({name: p.grad for name, p in ours.named_parameters()})
    for name, parameter in theirs.named_parameters():
        assert relative_error(gradients[name], parameter.grad) < 1e-4, name


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_loss_and_gradients_match_transformers(variant, tmp_path):
    family, changes = VARIANTS[variant]
    documents = [torch.randint(0, 256, (length,)) for length in (19, 2, 11)]
    documents[0][3] = 0  # The padding id, whose lookup gives no gradient.
    assert_packed_matches_unpacked(tiny_model(tmp_path, family, **changes), documents)


@pytest.mark.hub
def test_smollm2_matches_transformers():
    folder = resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = ["The river rose overnight, and the ferry stayed in port.", "def add(a, b):\n    return a + b<|im_end|>\n"]
    assert_packed_matches_unpacked(folder, [torch.tensor(tokenizer(text).input_ids) for text in texts])


def test_changing_a_document_leaves_its_neighbour_alone():
    model = Decoder(DecoderConfig.from_hugging_face(tiny_config()))
    ids, positions = torch.randint(3, 256, (1, 12)), torch.arange(6).repeat(2)[None]
    changed = torch.cat([ids[:, :6].flip(1), ids[:, 6:]], dim=1)
    before, after = model(ids, positions=positions), model(changed, positions=positions)
    assert torch.equal(before[:, 6:], after[:, 6:])
    assert not torch.allclose(before[:, :6], after[:, :6])


def test_rope_stays_fp32_in_a_bf16_model():
    positions = torch.tensor([[256, 257, 100_000]])
    cos, sin = Rope(RopeConfig(rope_theta=500_000.0), 64).to(torch.bfloat16)(positions)
    config = tiny_config(head_dim=64, rope_parameters={"rope_type": "default", "rope_theta": 500_000.0})
    expected = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)(torch.zeros(1), positions)
    torch.testing.assert_close((cos, sin), tuple(table[..., :32] for table in expected))


def test_both_spellings_of_rope_settings_are_read(tmp_path):
    shape = {"model_type": "llama", "hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 512}
    spellings = [
        {"rope_theta": 123.0, "rope_scaling": LLAMA3 | ORIGINAL},
        {"rope_parameters": {"rope_theta": 123.0} | LLAMA3 | ORIGINAL},
    ]
    for spelling in spellings:
        (tmp_path / "config.json").write_text(json.dumps(shape | spelling))
        config = DecoderConfig.from_hugging_face(transformers.AutoConfig.from_pretrained(tmp_path))
        assert config.rope == RopeConfig(rope_theta=123.0, **LLAMA3, **ORIGINAL)


YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_scaling": YARN, "original_max_position_embeddings": 32},
        {"rope_scaling": LLAMA3 | ORIGINAL, "original_max_position_embeddings": 32},
        {"rope_scaling": YARN | ORIGINAL | {"factor": None, "truncate": None}},
        {"rope_scaling": YARN | {"beta_fast": 0, "beta_slow": 0, "attention_factor": 0.9}},
        {"rope_scaling": YARN | {"beta_fast": 8, "mscale": 0.7, "mscale_all_dim": 1.3, "truncate": False}},
    ],
)
def test_unusual_rope_settings_give_the_angles_of_transformers(settings):
    config, positions = tiny_config(**copy.deepcopy(settings)), torch.arange(40)[None]
    ours = Rope(DecoderConfig.from_hugging_face(config).rope, 16)(positions)
    expected = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)(torch.zeros(1), positions)
    torch.testing.assert_close(ours, tuple(table[..., :8] for table in expected))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"per_layer_config": {1: {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ({"pad_token_id": 9999}, "padding id 9999"),
        ({"num_key_value_heads": 0}, "kv_heads"),
        ({"family": "mistral", "sliding_window": 0}, "window"),
    ],
)
def test_an_unsupported_setting_is_named(changes, named):
    with pytest.raises(UserError, match=named):
        DecoderConfig.from_hugging_face(tiny_config(**changes))


@pytest.mark.parametrize("tied", [False, True])
def test_a_new_decoder_starts_near_the_loss_of_guessing(tied):
    shape = {"hidden_size": 128, "intermediate_size": 256, "layers": 2, "heads": 2, "kv_heads": 2, "head_dim": 64}
    model, ids = Decoder(DecoderConfig(vocab_size=1000, tied=tied, **shape)), torch.randint(1000, (2, 32))
    loss = model(ids, targets=ids.roll(-1, 1)).total / ids.numel()
    assert loss.item() == pytest.approx(math.log(1000), abs=0.5)
