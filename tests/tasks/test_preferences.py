"""Learning from preferences: the losses of dpo, reward models and KTO, against TRL."""

import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers

import lamella
from lamella.data import DataOptions, prepare
from lamella.state.run_signs import CONFIG_HEADER
from lamella.tasks.unpaired import Unpaired
from tests.support.ranks import run_ranks
from tests.support.runs import abandon_after, assert_same_run
from tests.support.tiny import CHAT_TEMPLATE, WORDS, read_jsonl, tiny_model
from tests.tasks.test_tasks import PAIRS, QUIET, assert_same_step, train

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
TRL = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
JUDGED = [
    {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
    for pair, side in zip(PAIRS, ["chosen", "rejected"] * 3, strict=False)
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)
    # TRL also learns the line break after a reply's end token, so this template has none.
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE.replace("<|end|>\n", "<|end|>"))
    return folder


def load(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder)


def second_step(out, model, rows, task, kind=transformers.AutoModelForCausalLM, **options):
    """The model after one step, and the record and gradient of the next, which comes after a restart."""
    train(out, model, rows, task, steps=1, **options)
    policy = load(out / "model", kind)
    records, gradients = train(out, model, rows, task, steps=2, micro_batch_size=1, **options)
    return policy, records[1], gradients[0]


def trainer_of(kind, settings, model, rows, *models):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return kind(*models, args=settings, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer)


def test_ipo_matches_trl(model, tmp_path):
    policy, record, gradients = second_step(tmp_path, model, PAIRS, "dpo", dpo_loss="ipo", lr=1e-3, seq_len=128)
    settings = trl.DPOConfig(tmp_path / "trl", loss_type="ipo", **TRL)
    theirs = trainer_of(trl.DPOTrainer, settings, model, PAIRS, policy, load(model))
    loss = theirs.compute_loss(policy, theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()
    assert_same_step(record, gradients, loss, policy)


def mean_log_probs(policy, model, side):
    tokenizer, means = transformers.AutoTokenizer.from_pretrained(model), []
    for pair in PAIRS:
        start = len(tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True, return_dict=False))
        ids = torch.tensor(tokenizer.apply_chat_template(pair["prompt"] + pair[side], return_dict=False))
        means.append(-F.cross_entropy(policy(ids[None]).logits[0, start - 1 : -1], ids[start:]))
    return torch.stack(means)


@pytest.mark.parametrize("kind", ["orpo", "simpo"])
def test_the_losses_without_a_reference_match_trls_functions(kind, model, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl.experimental import cpo, orpo

    options = {"dpo_loss": kind, "dpo_beta": 0.4, "task_options": {"gamma": 0.3}}
    records, gradients = train(tmp_path, model, PAIRS, "dpo", steps=1, seq_len=128, **options)
    policy = load(model)
    chosen, rejected = (mean_log_probs(policy, model, side) for side in ("chosen", "rejected"))
    theirs = SimpleNamespace(beta=0.4, simpo_gamma=0.3, loss_type=kind, alpha=0.0, label_smoothing=0.0)
    theirs.accelerator = SimpleNamespace(device="cpu")
    if kind == "orpo":  # The paper's SFT term is each chosen reply's mean, where TRL's is the batch's.
        loss = (-chosen - orpo.ORPOTrainer.odds_ratio_loss(theirs, chosen, rejected)[0]).mean()
    else:
        loss = cpo.CPOTrainer.cpo_loss(theirs, chosen, rejected)[0].mean()
    loss.backward()
    assert_same_step(records[0], gradients[0], loss, policy)


@pytest.mark.parametrize(("task", "rows", "lora_rank"), [("dpo", PAIRS, 4), ("kto", JUDGED, None)])
def test_evaluate_gives_the_runs_own_held_out_results(task, rows, lora_rank, model, tmp_path):
    options = {"eval_data": rows, "steps": 2, "lr": 1e-2, "lora_rank": lora_rank}
    record = lamella.Trainer(model, rows, task, out=tmp_path / "run", **options, **QUIET).fit()
    results = [lamella.evaluate(tmp_path / "run/model", rows, task, **QUIET)]
    if lora_rank:
        results.append(lamella.evaluate(model, rows, task, adapter=str(tmp_path / "run/adapter"), **QUIET))
    moved = (tmp_path / "run/model").rename(tmp_path / "moved")
    results.append(lamella.evaluate(moved, rows, task, task_options={"reference": model}, **QUIET))
    for found in results:
        for name in ("loss", "chosen_reward", "rejected_reward"):
            assert found[name] == pytest.approx(record[f"eval_{name}"], rel=1e-3)


def test_without_a_reference_dpo_reports_log_probabilities_and_kto_refuses(model):
    with pytest.warns(UserWarning, match="No reference model is known"):
        found = lamella.evaluate(model, PAIRS, "dpo", dpo_beta=1, **QUIET)
    chosen = [row["chosen_log_prob"] for row in lamella.predict(model, PAIRS, "dpo", **QUIET)]
    assert found["chosen_reward"] == pytest.approx(sum(chosen) / len(chosen))
    with pytest.raises(lamella.UserError, match="reference=MODEL"):
        lamella.evaluate(model, JUDGED, "kto", **QUIET)


@pytest.mark.parametrize("began", ["package.module:build", "file.py:build", "<Model>"])
def test_code_that_a_run_folder_names_is_not_taken_for_the_reference(began, model, tmp_path):
    shutil.copytree(model, tmp_path / "run/model")
    (tmp_path / "run/config.yaml").write_text(f"{CONFIG_HEADER}model: {began}\ntask: kto\n")
    with pytest.raises(lamella.UserError, match="reference=MODEL"):
        lamella.evaluate(tmp_path / "run/model", JUDGED, "kto", **QUIET)


def test_a_reward_model_matches_trl_and_predicts_as_its_export(model, tmp_path):
    rows = [pair | {"margin": at / 4} for at, pair in enumerate(PAIRS)]
    options = {"lr": 1e-3, "seq_len": 128, "task_options": {"centering": 0.1}}
    kind = transformers.AutoModelForSequenceClassification
    policy, record, gradients = second_step(tmp_path, model, rows, "reward", kind, **options)
    settings = trl.RewardConfig(tmp_path / "trl", center_rewards_coefficient=0.1, **TRL)
    theirs = trainer_of(trl.RewardTrainer, settings, model, rows, policy)
    loss = theirs.compute_loss(policy, theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()
    assert_same_step(record, gradients, loss, policy)

    exported, tokenizer = load(tmp_path / "model", kind), transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    chats = [PAIRS[0]["prompt"] + PAIRS[0][side] for side in ("chosen", "rejected")]
    scores = [exported(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item() for chat in chats]
    pair, single = lamella.predict(tmp_path / "model", [PAIRS[0], {"messages": chats[1]}], **QUIET)
    assert [pair["chosen_reward"], pair["rejected_reward"], single["reward"]] == pytest.approx(
        [*scores, scores[1]], abs=1e-5
    )


def test_kto_matches_trl(model, tmp_path):
    # The bad replies weigh little, so all gain in the first step, and the estimate of the KL is above its floor.
    options = {"lr": 1e-3, "seq_len": 256, "dpo_beta": 0.2, "task_options": {"undesirable_weight": 0.3}}
    policy, record, gradients = second_step(tmp_path, model, JUDGED, "kto", **options)
    settings = trl.KTOConfig(tmp_path / "trl", beta=0.2, undesirable_weight=0.3, **TRL)
    theirs = trainer_of(trl.KTOTrainer, settings, model, JUDGED, policy, load(model))

    # TRL's batch is the packed row, in its order.
    rows = prepare(JUDGED, theirs.processing_class, DataOptions(seq_len=256), task=Unpaired.rows).train
    order = [row for row in dict.fromkeys(rows.collate([rows[0]])["example"][0].tolist()) if row >= 0]
    ids = [theirs.processing_class.apply_chat_template(row["prompt"], add_generation_prompt=True) for row in JUDGED]
    by_prompt = {tuple(example["prompt_ids"]): example for example in theirs.train_dataset}
    batch = [by_prompt[tuple(ids[row]["input_ids"])] for row in order]
    batch = [each | {"KL_completion_ids": batch[at - 1]["completion_ids"]} for at, each in enumerate(batch)]
    loss = theirs.compute_loss(policy.train(), theirs.data_collator(batch))
    loss.backward()
    assert len(rows) == 1 and record["kl"] == pytest.approx(theirs._metrics["train"]["kl"][0], rel=1e-3)
    assert record["kl"] > 0
    assert_same_step(record, gradients, loss, policy)


def test_kto_predicts_each_replys_log_probability_without_a_label(model):
    rows = [{name: row[name] for name in ("prompt", "completion")} for row in JUDGED]
    ours, plain = ([row["log_prob"] for row in lamella.predict(model, rows, task, **QUIET)] for task in ("kto", "sft"))
    assert ours == pytest.approx(plain, rel=1e-5)


def test_kto_reads_each_tools_rows(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    question, reply = JUDGED[0]["prompt"], JUDGED[0]["completion"]
    forms = [
        JUDGED[0],
        {"messages": question + reply, "label": 0},
        {"instruction": WORDS[0], "output": reply[0]["content"], "kto_tag": "TRUE"},
        {"completion": question + reply, "label": False},
    ]
    rows = prepare(forms, tokenizer, task=Unpaired.rows).train
    first, *others = rows.examples()
    batch = rows.collate([rows[0]])
    assert others == [first] * 3
    assert dict(zip(dict.fromkeys(batch["example"][0].tolist()), batch["values"], strict=False)) == {
        row: [row % 2 == 0] for row in range(4)
    }
    with pytest.raises(lamella.UserError, match="'label' must be true"):
        prepare([JUDGED[0] | {"label": "good"}], tokenizer, task=Unpaired.rows)


@pytest.mark.parametrize(("task", "rows"), [("kto", JUDGED), ("reward", PAIRS)])
def test_on_quantized_weights_a_resumed_run_is_bit_equal(task, rows, model, tmp_path):
    options = {"steps": 3, "save_every": 1, "lr": 1e-2, "lora_rank": 2, "quantize": "nf4", "batch_size": 1, **QUIET}
    whole, broken, resumed = (lamella.Trainer(model, rows, task, out=tmp_path / at, **options) for at in "abb")
    whole.fit()
    abandon_after(broken, 1)
    resumed.fit()
    assert_same_run(tmp_path / "b", tmp_path / "a")


def losses_under(layout, model, folder):
    found = []
    for task, rows in {"kto": JUDGED, "reward": [pair | {"margin": 0.5} for pair in PAIRS]}.items():
        out = folder / f"{task}-{layout}"
        lamella.Trainer(model, rows, task, out=out, steps=2, lr=1e-3, seq_len=90, parallel=layout, **QUIET).fit()
        found += [record[name] for record in read_jsonl(out / "metrics.jsonl") for name in ("loss", "grad_norm")]
    return found


def test_kto_and_reward_do_not_depend_on_the_layout(model, tmp_path):
    found, _ = run_ranks(2, losses_under, "fsdp=2", model, tmp_path)
    assert found == pytest.approx(losses_under("", model, tmp_path), rel=1e-4)


def test_a_pair_may_be_longer_than_a_table_of_positions(tmp_path):
    model = tiny_model(tmp_path / "model", "gpt2", max_position_embeddings=64)
    rows = [{"prompt": "x" * length, "chosen": "a", "rejected": "b"} for length in (2, 50)]
    found = lamella.predict(model, rows, "dpo", **QUIET)[1]
    ids = torch.tensor([[*transformers.AutoTokenizer.from_pretrained(model)("x" * 50 + "b").input_ids, 2]])
    expected = -F.cross_entropy(load(model)(ids).logits[0, 49:-1], ids[0, 50:], reduction="sum")
    assert found["rejected_log_prob"] == pytest.approx(expected.item(), rel=1e-5) and "truncated" not in found
