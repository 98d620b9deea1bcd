"""Encoders and encoder-decoders against transformers, PEFT and sentence-transformers."""

import json
from functools import cache

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

import lamella
from lamella.errors import UserError
from lamella.pretrained.encoders import PACKING
from lamella.pretrained.exporting import export_run
from lamella.pretrained.sentence_format import sentence_files
from lamella.state import read_weights
from tests.support.encoders import texts, tiny_encoder
from tests.support.runs import abandon_after, assert_same_run
from tests.support.tiny import read_jsonl, tiny_model

QUIET = {"device": "cpu", "quiet": True}
# After one such step, a weight has moved by its gradient.
ONE_STEP = {"optimizer": "sgd", "momentum": 0, "lr": 1, "clip": 0, "steps": 1, "schedule": "constant", "warmup": 0}
TEXTS, OTHERS = texts(7), texts(7, seed=1)[::-1]
TAGS = {"red": "B-COLOUR", "blue": "I-COLOUR", "fox": "B-ANIMAL", "owl": "B-ANIMAL"}
ROWS = {
    "classify": [{"text": text, "label": "abc"[at % 3]} for at, text in enumerate(TEXTS)],
    "tag": [{"tokens": text.split(), "ner_tags": [TAGS.get(word, "O") for word in text.split()]} for text in TEXTS],
    "embed": [{"anchor": a, "positive": b} for a, b in zip(TEXTS, OTHERS, strict=True)],
    "sft": [{"prompt": a, "completion": b} for a, b in zip(TEXTS, OTHERS, strict=True)],
}
CLASSES = {
    "classify": "AutoModelForSequenceClassification",
    "tag": "AutoModelForTokenClassification",
    "embed": "AutoModel",
    "sft": "AutoModelForSeq2SeqLM",
}

pytestmark = pytest.mark.filterwarnings("ignore:--batch-size")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return cache(lambda *args, **changes: str(tiny_encoder(tmp_path_factory.mktemp("base"), *args, **changes)))


def load(folder, task, **options):
    model, info = getattr(transformers, CLASSES[task]).from_pretrained(folder, output_loading_info=True, **options)
    assert options or not any(info.values())
    return model


def encode(folder, *args, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer(*args, padding=True, truncation=True, return_tensors="pt", **options)


def train(model, rows, task, out, **options):
    trainer = lamella.Trainer(model, rows, task, out=out, **QUIET | {"steps": 2, "batch_size": 4} | options)
    trainer.fit()
    return trainer


def assert_same_step(folder, rows, task, out, reference, loss, **options):
    record = lamella.Trainer(folder, rows, task, out=out, **QUIET | ONE_STEP | {"micro_batch_size": 3} | options).fit()
    assert record["loss"] == pytest.approx(loss.item(), rel=1e-5)
    loss.backward()
    trained = dict(load(out / "model", task).named_parameters())
    for name, before in reference.named_parameters():
        expected = torch.zeros_like(before) if before.grad is None else before.grad
        torch.testing.assert_close(before - trained[name], expected, atol=1e-5 * (1 + expected.abs().max()), rtol=1e-3)


def word_labels(folder, rows, ids):
    batch = encode(folder, [row["tokens"] for row in rows], is_split_into_words=True)
    labels = torch.full_like(batch.input_ids, -100)
    for at, row in enumerate(rows):
        for word, tag in enumerate(row["ner_tags"]):
            if span := batch.word_to_tokens(at, word):
                labels[at, span.start] = ids[tag]
    return batch, labels


def seq2seq_loss(model, folder, rows):
    target = encode(folder, [row["completion"] for row in rows])
    labels = target.input_ids.where(target.attention_mask == 1, -100)
    return model(**encode(folder, [row["prompt"] for row in rows]), labels=labels).loss


def contrastive_loss(model, folder):
    batch = encode(folder, TEXTS + OTHERS)
    vectors = F.normalize((model(**batch)[0] * batch.attention_mask[..., None]).sum(1))
    return F.cross_entropy(vectors[:7] @ vectors[7:].T / 0.05, torch.arange(7))


@pytest.mark.parametrize(
    ("family", "problem"),
    [
        ("bert", "single"),
        ("roberta", "multi"),
        ("modernbert", "score"),
        ("distilbert", "multi"),
        ("deberta-v2", "single"),
    ],
)
def test_a_classifiers_gradient_on_pairs_of_texts(family, problem, base, tmp_path):
    given, labels = {
        "single": ([at % 3 for at in range(7)], torch.arange(7) % 3),
        "multi": ([[*range(at % 4)] for at in range(7)], (torch.arange(3) < torch.arange(7)[:, None] % 4).float()),
        "score": ([at / 4 for at in range(7)], torch.arange(7) / 4),
    }[problem]
    settings = {"num_labels": 1 if problem == "score" else 3}
    settings |= {"problem_type": "multi_label_classification"} if problem == "multi" else {}
    folder = base(family, CLASSES["classify"], **settings)
    seconds = [TEXTS[0], *OTHERS[1:]]  # In the first row both texts are cut.
    rows = [{"premise": a, "hypothesis": b, "label": label} for a, b, label in zip(TEXTS, seconds, given, strict=True)]
    model = load(folder, "classify")
    assert_same_step(
        folder, rows, "classify", tmp_path, model, model(**encode(folder, TEXTS, seconds), labels=labels).loss
    )


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_a_taggers_gradient(family, tmp_path):
    names = ["O", *sorted(set(TAGS.values()))]
    folder = tiny_encoder(tmp_path / "base", family, CLASSES["tag"], id2label=dict(enumerate(names)))
    model, (batch, labels) = load(folder, "tag"), word_labels(folder, ROWS["tag"], {x: names.index(x) for x in names})
    assert_same_step(folder, ROWS["tag"], "tag", tmp_path / "run", model, model(**batch, labels=labels).loss)


@pytest.mark.parametrize("family", PACKING)
def test_packed_texts_give_the_gradient_of_padded_ones(family, base, tmp_path):
    model = load(folder := base(family, "AutoModel"), "embed")
    assert_same_step(folder, ROWS["embed"], "embed", tmp_path, model, contrastive_loss(model, folder), seq_len=512)


def flan(folder):
    """Its head is not its embedding, though transformers builds it so."""
    weights = load_file(tiny_encoder(folder, "t5", feed_forward_proj="gated-gelu") / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["shared.weight"].flip(0) / 5}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False}
    del config["scale_decoder_outputs"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("family", ["t5", "flan", "bart", "bare bart"])
def test_an_encoder_decoders_gradient(family, base, tmp_path):
    kinds = {"flan": lambda: flan(tmp_path / "base"), "bare bart": lambda: base("bart", "AutoModel")}
    model = load(folder := kinds.get(family, lambda: base(family))(), "sft")
    assert_same_step(folder, ROWS["sft"], "sft", tmp_path / "run", model, seq2seq_loss(model, folder, ROWS["sft"]))


def their_results(model, folder, task):
    model.eval()
    with torch.no_grad():
        if task == "classify":
            return model(**encode(folder, TEXTS), labels=torch.arange(7) % 3).loss.item()
        if task == "tag":
            ids = {tag: at for at, tag in enumerate(sorted({"O", *TAGS.values()}))}
            batch, labels = word_labels(folder, ROWS["tag"], ids)
            return model(**batch, labels=labels).loss.item()
        return (contrastive_loss(model, folder) if task == "embed" else seq2seq_loss(model, folder, ROWS["sft"])).item()


@pytest.mark.parametrize(
    ("family", "task"),
    [
        *[(family, "classify") for family in ("bert", "roberta", "distilbert", "modernbert")],
        *[("bert", "tag"), ("roberta", "embed"), ("t5", "sft"), ("bart", "sft")],
    ],
)
def test_lora_gives_one_model_here_merged_and_in_peft(family, task, base, tmp_path):
    folder, options = base(family), {"seq_len": 512} if task == "embed" else {}
    train(folder, ROWS[task], task, tmp_path, lora_rank=2, lr=0.02, **options)
    loss = pytest.approx(their_results(load(tmp_path / "model", task), folder, task), rel=1e-4)
    settings = {"classify": {"num_labels": 3}, "tag": {"num_labels": 4}}.get(task, {"dtype": "float32"})
    adapted = peft.PeftModel.from_pretrained(load(folder, task, **settings), tmp_path / "adapter")
    assert their_results(adapted, folder, task) == loss
    # Neither needs to be told the task.
    assert lamella.evaluate(tmp_path / "model", ROWS[task], **QUIET | options)["loss"] == loss
    assert lamella.evaluate(folder, ROWS[task], adapter=str(tmp_path / "adapter"), **QUIET | options)["loss"] == loss
    export_run(tmp_path, tmp_path / "again")
    torch.testing.assert_close(*(dict(read_weights(tmp_path / name)) for name in ("again", "model")), rtol=0, atol=0)


@pytest.mark.parametrize(("family", "task"), [("bert", "tag"), ("bert", "embed"), ("t5", "sft")])
def test_a_run_with_dropout_resumes_bit_for_bit(family, task, base, tmp_path):
    config = tiny_encoder(tmp_path / "base", family) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_dropout_prob": 0.1, "dropout_rate": 0.1}))
    options = QUIET | {"steps": 3, "batch_size": 2, "save_every": 1, "seq_len": 128, "policy": "recompute"}
    whole, broken, again = (
        lamella.Trainer(config.parent, ROWS[task], task, out=tmp_path / name, **options) for name in "abb"
    )
    whole.fit()
    abandon_after(broken, 1)
    again.fit()
    assert_same_run(tmp_path / "b", tmp_path / "a")


@pytest.mark.parametrize("name", ["classify", "tag", "embed", "sft", "flan", "peft"])
def test_a_loaded_model_takes_its_result(name, base, tmp_path):
    task = {"flan": "sft", "peft": "classify"}.get(name, name)
    folder = flan(tmp_path / "base") if name == "flan" else base("t5" if task == "sft" else "bert")
    model = load(
        folder, task, **{"classify": {"num_labels": 3}, "tag": {"num_labels": 4}}.get(task, {"dtype": "float32"})
    )
    if name == "peft":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))
    before = their_results(model, folder, task)
    options = {"eval_data": ROWS[task], "seq_len": 512 if task == "embed" else None, "lr": 0.002}
    results = train(model, ROWS[task], None, tmp_path / "run", **options).evaluate()
    first = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert first["initial_eval_loss"] == pytest.approx(before, rel=1e-4)
    assert their_results(model, folder, task) == pytest.approx(results["eval_loss"], rel=1e-4) != before


@pytest.mark.parametrize("pooling", ["mean", "cls", "lasttoken", "decoder"])
def test_the_export_gives_the_same_vectors_in_sentence_transformers(pooling, tmp_path):
    folder = tiny_model(tmp_path / "base") if pooling == "decoder" else tiny_encoder(tmp_path / "base")
    for name, content in sentence_files(pooling, 32, 20).items() if pooling != "decoder" else ():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    task, options = "embed" if pooling == "decoder" else None, {"seq_len": 512 if pooling != "decoder" else 256}
    rows = ROWS["embed"][1:4]
    loss = train(folder, rows, task, tmp_path / "run", eval_data=rows, **options).evaluate()["eval_loss"]
    theirs = SentenceTransformer(str(tmp_path / "run/model"), device="cpu")
    results = lamella.predict(tmp_path / "run/model", [{"text": text} for text in TEXTS], **QUIET)
    torch.testing.assert_close(
        torch.tensor([result["embedding"] for result in results]), theirs.encode(TEXTS, convert_to_tensor=True)
    )
    anchors, positives = (theirs.encode(each[1:4], convert_to_tensor=True) for each in (TEXTS, OTHERS))
    assert F.cross_entropy(anchors @ positives.T / 0.05, torch.arange(3)).item() == pytest.approx(loss, rel=1e-3)
    assert pooling == "decoder" or results[0]["truncated"]


def test_other_classes_get_a_new_head(base, tmp_path):
    train(base("bert"), ROWS["tag"], "tag", tmp_path / "tagger")
    train(tmp_path / "tagger/model", ROWS["classify"], "classify", tmp_path / "three")
    rows = [{"text": text, "label": at % 2} for at, text in enumerate(TEXTS)]
    train(tmp_path / "three/model", rows, None, tmp_path / "two", task_options={"classes": "no,yes"})
    assert load(tmp_path / "two/model", "classify").config.id2label == {0: "no", 1: "yes"}
    with pytest.raises(UserError, match=r"'a', which is not among the classes \(no, yes\).*classes="):
        train(tmp_path / "two/model", ROWS["classify"], None, tmp_path / "refused")


@pytest.mark.parametrize(("family", "task"), [("bert", "embed"), ("t5", "sft")])
def test_sharding_changes_no_weight(family, task, base, tmp_path):
    options = ONE_STEP | {"seq_len": 128, "batch_size": 3, "micro_batch_size": 1}
    train(base(family), ROWS[task], task, tmp_path / "one", **options)
    train(base(family), ROWS[task], task, tmp_path / "two", parallel="fsdp=2", **options)
    assert_same_run(tmp_path / "two", tmp_path / "one", tolerance=1e-4)


@pytest.mark.parametrize(("family", "task"), [("bert", "classify"), ("modernbert", "embed"), ("bart", "sft")])
@pytest.mark.filterwarnings("error")
def test_a_plan_needs_no_data(family, task, base):
    short, long = (lamella.plan(base(family), task=task, memory="8GiB", seq_len=n, micro_batch_size=8) for n in (8, 48))
    assert short["peak_bytes"] < long["peak_bytes"]


@pytest.mark.parametrize(
    ("family", "task", "rows", "message"),
    [
        ("bert", None, ROWS["classify"], "an encoder, which writes no text. Give --task classify"),
        ("bert", "classify", [{"messages": [{"role": "user", "content": "a"}], "label": 1}], "not conversations"),
        ("bert", "classify", [{"text": "a\ud800", "label": 1}], "half a character"),
        ("bert", "tag", [{"tokens": ["a", "b"], "tags": ["O"]}], "2 words and 1 tags"),
        ("t5", "classify", ROWS["classify"], "only with --task sft"),
        ("t5", None, [{"text": "red"}], "needs a source and a target"),
        ("t5", None, [{"messages": [{"role": r, "content": "a"} for r in ["user", "assistant"] * 2]}], "one question"),
        ("llama", "tag", ROWS["tag"], "Choose an encoder"),
    ],
)
def test_what_does_not_suit_the_model_is_refused(family, task, rows, message, base, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tiny_model(tmp_path / "base") if family == "llama" else base(family), rows, task, tmp_path / "run")


def test_rows_of_any_shape_give_an_encoder_decoder_the_same_example(base):
    source, target = (encode(base("t5"), text).input_ids[0].tolist() for text in ("red fox", "owl"))
    rows = [
        *(
            {a: "red fox", b: "owl"}
            for a, b in [("prompt", "completion"), ("source", "target"), ("article", "summary")]
        ),
        {"messages": [{"role": "user", "content": "red fox"}, {"role": "assistant", "content": "owl"}]},
        {"input_ids": [*source, 1], "attention_mask": [1] * len(source) + [0], "labels": [*target, -100]},
    ]
    expected = -len(target) * seq2seq_loss(load(base("t5"), "sft"), base("t5"), rows[:1]).item()
    assert [each["log_prob"] for each in lamella.predict(base("t5"), rows, **QUIET)] == pytest.approx([expected] * 5)


REVIEWS = ["A warm, funny film.", "Dull and far too long.", "I loved every minute!", "Don't waste your money."]


@pytest.mark.hub
def test_distilberts_export_gives_the_same_predictions_in_a_pipeline(tmp_path):
    rows = [{"text": text, "label": ("good", "bad")[at % 2]} for at, text in enumerate(REVIEWS)]
    trainer = train("distilbert/distilbert-base-uncased", rows, "classify", tmp_path, eval_data=rows, steps=3)
    theirs = transformers.pipeline("text-classification", str(tmp_path / "model"), top_k=None, device="cpu")(REVIEWS)
    chances = [{each["label"]: each["score"] for each in result} for result in theirs]
    for ours, expected in zip(lamella.predict(tmp_path / "model", rows, **QUIET), chances, strict=True):
        assert ours["probabilities"] == pytest.approx(expected, abs=1e-5)
    loss = -torch.tensor([each[row["label"]] for each, row in zip(chances, rows, strict=True)]).log().mean()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.hub
def test_minilms_export_gives_the_same_vectors_in_sentence_transformers(tmp_path):
    rows = [{"anchor": a, "positive": b} for a, b in zip(REVIEWS[:2], REVIEWS[2:], strict=True)]
    train("sentence-transformers/all-MiniLM-L6-v2", rows, None, tmp_path)
    sample = [*REVIEWS, " ".join(REVIEWS * 20)]
    ours = [each["embedding"] for each in lamella.predict(tmp_path / "model", [{"text": x} for x in sample], **QUIET)]
    theirs = SentenceTransformer(str(tmp_path / "model"), device="cpu")
    assert theirs.max_seq_length == 256
    torch.testing.assert_close(torch.tensor(ours), theirs.encode(sample, convert_to_tensor=True))


@pytest.mark.hub
def test_t5s_loss_is_that_of_transformers():
    name, replies = "google-t5/t5-small", ["Ein lustiger Film.", "Viel zu lang.", "Ich liebte jede Minute!", "Nein."]
    rows = [
        {"prompt": f"translate English to German: {a}", "completion": b} for a, b in zip(REVIEWS, replies, strict=True)
    ]
    expected = seq2seq_loss(load(name, "sft"), name, rows).item()
    assert lamella.evaluate(name, rows, **QUIET)["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "task"), [("bert", "tag"), ("modernbert", "embed"), ("t5", "sft")])
def test_steps_on_a_gpu_are_those_on_a_cpu(family, task, base, tmp_path):
    options = {"eval_data": ROWS[task], "seq_len": 512, "lr": 0.001, "batch_size": 8}
    folder, losses = base(family), []
    if task == "tag":  # Each kind of device would draw a head of its own.
        names = ["O", *sorted(set(TAGS.values()))]
        folder = tiny_encoder(tmp_path / "base", family, CLASSES["tag"], id2label=dict(enumerate(names)))
    for device in ("cpu", "cuda"):
        train(folder, ROWS[task], task, tmp_path / device, device=device, **options)
        first, last = read_jsonl(tmp_path / device / "metrics.jsonl")
        losses.append([first["loss"], first["grad_norm"], last["eval_loss"]])
    assert losses[1] == pytest.approx(losses[0], rel=0.1)  # in bfloat16, compiled
