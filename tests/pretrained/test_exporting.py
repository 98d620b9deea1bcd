"""An export is the model that was trained, whatever has become of the run's files since."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import lamella
from lamella import export_run
from tests.support.runs import chat, chat_files
from tests.support.tiny import CHAT_TEMPLATE, SHAPE, WORDS, tiny_model, tiny_tokenizer

QUIET = {"quiet": True, "device": "cpu"}
TEMPLATE = CHAT_TEMPLATE.replace("}}\n", "}}: ")
MATCHES = [{"anchor": word, "positive": word.upper(), "negatives": [word[::-1]]} for word in WORDS]


@pytest.fixture
def files(tmp_path):
    return chat_files(tmp_path)


def assert_same_weights(first, second):
    torch.testing.assert_close(load_file(first), load_file(second), rtol=0, atol=0)


def test_a_checkpoint_needs_only_the_base_model(files):
    (files / "template.jinja").write_text(TEMPLATE)
    chat(files, files / "first", steps=1, lora_rank=2, lora_targets="v_proj", lora_full="lm_head").fit()
    options = {"adapter": str(files / "first/adapter"), "chat_template": str(files / "template.jinja")}
    chat(files, files / "run", steps=2, **options).fit()
    shutil.move(files / "run/checkpoints/step-00000002", files / "best")
    shutil.rmtree(files / "first")
    (files / "template.jinja").unlink()
    (files / "run/config.yaml").unlink()

    export_run(files / "best", files / "out")
    assert_same_weights(files / "out/model.safetensors", files / "run/model/model.safetensors")
    assert_same_weights(*(files / at / "adapter/adapter_model.safetensors" for at in ("out", "run")))
    assert transformers.AutoTokenizer.from_pretrained(files / "out").chat_template == TEMPLATE
    # The adapter brings the template along too.
    merged = lamella.evaluate(files / "out", files / "chats.jsonl", **QUIET)
    adapted = lamella.evaluate(files / "base", files / "chats.jsonl", adapter=str(files / "out/adapter"), **QUIET)
    assert adapted == pytest.approx(merged, rel=1e-5)


def test_a_model_named_by_its_module_is_the_users_own(files, monkeypatch):
    (files / "exported_own.py").write_text("import torch\n\ndef build():\n    return torch.nn.Linear(1, 1)\n")
    monkeypatch.syspath_prepend(files)
    rows, loss = [(torch.ones(1), torch.ones(1))] * 4, lambda outputs, batch: lamella.Loss(outputs.sum(), len(outputs))
    lamella.Trainer("exported_own:build", rows, loss, out=files / "run", steps=1, **QUIET).fit()
    with pytest.raises(lamella.UserError, match="a model of your own"):
        export_run(files / "run", files / "out")


def test_a_base_whose_config_has_changed_is_refused(files):
    chat(files, files / "run", steps=1).fit()
    config = files / "base/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.1}))
    with pytest.raises(lamella.UserError, match="norm_eps was 1e-06"):
        export_run(files / "run", files / "out")


@pytest.mark.filterwarnings("ignore:.*runs on transformers' own code")
def test_so_is_one_whose_config_has_lost_an_entry(files):
    tiny_model(files / "base", "gpt_neox", head_dim=8, use_parallel_residual=False)
    chat(files, files / "run", steps=1).fit()
    config = files / "base/config.json"
    config.write_text(config.read_text().replace('"use_parallel_residual": false,', ""))
    with pytest.raises(lamella.UserError, match="use_parallel_residual was False"):
        export_run(files / "run", files / "out")


def test_an_export_neither_mixes_with_nor_replaces_another_runs_result(files):
    chat(files, files / "plain", steps=1).fit()
    chat(files, files / "lora", steps=1, lora_rank=2, lora_targets=["all-linear"]).fit()
    export_run(files / "lora", files / "out")
    with pytest.raises(lamella.UserError, match="holds an adapter"):
        export_run(files / "plain", files / "out")
    with pytest.raises(lamella.UserError, match="result of another run"):
        export_run(files / "plain", files / "lora/model")
    export_run(files / "lora", files / "lora/model")
    assert_same_weights(files / "out/model.safetensors", files / "lora/model/model.safetensors")


def test_a_classifier_takes_a_padded_batch_in_transformers(tmp_path):
    base = tiny_model(tmp_path / "base", pad_token_id=None)
    rows = [{"text": word, "label": len(word) % 2} for word in WORDS]
    lamella.Trainer(base, rows, "classify", out=tmp_path / "run", steps=1, **QUIET).fit()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/model")
    chances = model(**tiny_tokenizer()(WORDS, padding=True, return_tensors="pt")).logits.softmax(-1)
    ours = [list(row["probabilities"].values()) for row in lamella.predict(tmp_path / "run/model", rows, **QUIET)]
    torch.testing.assert_close(chances, torch.tensor(ours))


@pytest.mark.filterwarnings("ignore:.*runs on transformers' own code")
@pytest.mark.parametrize(("family", "keeps_tower"), [("qwen3_5", False), ("gemma3", True)])
def test_a_model_that_also_takes_images_is_exported_with_a_config_that_fits(tmp_path, family, keeps_tower):
    tower = {"hidden_size": 16, "intermediate_size": 16}
    if keeps_tower:
        text, tower = SHAPE, tower | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    else:
        text, tower = SHAPE | {"layer_types": ["full_attention"] * 2}, tower | {"depth": 1, "num_heads": 2}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=tower)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "base/preprocessor_config.json").write_text("{}")

    lamella.Trainer(tmp_path / "base", MATCHES, "embed", out=tmp_path / "run", steps=1, lr=0.01, **QUIET).fit()
    model, loading = transformers.AutoModel.from_pretrained(tmp_path / "run/model", output_loading_info=True)
    assert not loading["missing_keys"]
    assert (tmp_path / "run/model/preprocessor_config.json").exists() == keeps_tower
    (ours,) = lamella.predict(tmp_path / "run/model", [{"text": "red fox"}], **QUIET)
    theirs = model(**tiny_tokenizer()("red fox", return_tensors="pt"), use_cache=False).last_hidden_state[0, -1]
    torch.testing.assert_close(torch.tensor(ours["embedding"]), theirs / theirs.norm())
