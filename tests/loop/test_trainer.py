import copy
import itertools
import math

import pandas
import pyarrow
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import lamella
from lamella.backward import Clip
from lamella.loop import events
from lamella.loop.metrics import Mean
from lamella.state import load_weights, model_state, read_weights, save_weights
from tests.support.tiny import chat_rows, read_jsonl, tiny_model, write_jsonl


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))

    def forward(self, x):
        return self.layers(x)


def points(count=10):
    generator = torch.Generator().manual_seed(0)
    return [dict(zip("xy", torch.randn(2, 4, generator=generator), strict=True)) for _ in range(count)]


def squared_error(outputs, batch):
    return lamella.Loss(total=F.mse_loss(outputs, batch["y"], reduction="sum"), weight=len(batch["y"]))


def fit(out, model=Net, data=None, task=squared_error, **options):
    trainer = lamella.Trainer(model, data or points(), task, out=out, **{"quiet": True, "device": "cpu"} | options)
    trainer.fit()
    return read_jsonl(out / "metrics.jsonl")


def uneven_rows():
    """Rows with 1, 99 and 10 targets."""
    generator = torch.Generator().manual_seed(0)
    ids = [torch.randint(3, 256, (length,), generator=generator).tolist() for length in (100, 100, 11)]
    return [{"input_ids": row, "labels": [-100] * skip + row[skip:]} for row, skip in zip(ids, (99, 0, 0), strict=True)]


REFERENCES = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("adamw", {"seq_len": 256}),
        ("adamw", {"seq_len": 112, "micro_batch_size": 1, "policy": "recompute"}),
        ("adam", {"seq_len": 100, "micro_batch_size": 2, "policy": "selective"}),
        ("sgd", {"seq_len": 100, "micro_batch_size": 1}),
    ],
)
def test_a_run_follows_transformers_however_it_is_packed_and_split(model, tmp_path, optimizer, options):
    rows = uneven_rows()
    settings = {"lr": 0.01, "weight_decay": 0.1} | (
        {"momentum": 0.5} if optimizer == "sgd" else {"betas": (0.8, 0.9), "eps": 1e-5}
    )
    records = fit(
        tmp_path, model, rows, "sft", steps=4, clip=0.5, schedule="constant", optimizer=optimizer, **settings, **options
    )

    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    matrices, norms = ([p for p in reference.parameters() if p.dim() == dim] for dim in (2, 1))
    update = REFERENCES[optimizer]([{"params": matrices}, {"params": norms, "weight_decay": 0}], **settings)
    for record in records:
        batches = [{name: torch.tensor([values]) for name, values in row.items()} for row in rows]
        loss = sum(reference(**batch, num_items_in_batch=110).loss for batch in batches)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        update.step()
        update.zero_grad()
        assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(exported.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-4)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model").chat_template


def test_evaluation_matches_transformers(model):
    rows = uneven_rows()
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    batches = [{name: torch.tensor([values]) for name, values in row.items()} for row in rows]
    loss = sum(reference(**batch, num_items_in_batch=110).loss for batch in batches).item()
    results = lamella.evaluate(model, rows, seq_len=100, batch_size=2, quiet=True, device="cpu")
    assert results == pytest.approx(results | {"loss": loss, "perplexity": math.exp(loss), "targets": 110, "rows": 3})


def test_a_module_follows_plain_pytorch(tmp_path):
    net, data = Net(), points()
    reference = copy.deepcopy(net)
    records = fit(tmp_path, net, data, steps=3, batch_size=10, micro_batch_size=3, schedule="linear", lr=0.1, clip=0)
    optimizer = torch.optim.AdamW(reference.parameters(), weight_decay=0)
    batch = torch.utils.data.default_collate(data)
    for record, lr in zip(records, (0.1, 0.1 * 2 / 3, 0.1 / 3), strict=True):
        optimizer.param_groups[0]["lr"] = lr
        loss = F.mse_loss(reference(batch["x"]), batch["y"], reduction="sum") / 10
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert (record["loss"], record["lr"]) == pytest.approx((loss.item(), lr), rel=1e-5)
    torch.testing.assert_close(net.state_dict(), reference.state_dict())
    torch.testing.assert_close(dict(read_weights(tmp_path / "model")), reference.state_dict())


@pytest.mark.parametrize("workers", [0, 1])
def test_each_row_is_used_once_an_epoch(tmp_path, workers):
    seen = []

    def loss(outputs, batch):
        seen.append(batch["id"].tolist())
        return squared_error(outputs, batch)

    data = [row | {"id": index} for index, row in enumerate(points(7))]
    fit(tmp_path, data=data, task=loss, epochs=2, batch_size=3, workers=workers)
    assert [len(ids) for ids in seen] == [3, 3, 1] * 2
    first, second = ([row for ids in epoch for row in ids] for epoch in (seen[:3], seen[3:]))
    assert sorted(first) == sorted(second) == list(range(7))
    assert first != second


def test_accumulating_in_bf16_is_as_exact_as_one_microbatch(tmp_path):
    def gradient(micro_batch_size):
        options = {"batch_size": 256, "micro_batch_size": micro_batch_size, "dtype": "bfloat16", "device": "cpu"}
        trainer = lamella.Trainer(Net, points(1) * 256, squared_error, out=tmp_path / str(micro_batch_size), **options)
        found = []
        trainer.on(
            events.GradientsReady,
            lambda _: found.extend(p.grad.float() for p in trainer.engine.model.stages[0].parameters()),
        )
        trainer.fit()
        return found

    torch.testing.assert_close(gradient(1), gradient(256), rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("options", "moves"),
    [({}, True), ({"rounding": "nearest"}, False), ({"rounding": "nearest", "master_weights": True}, True)],
)
def test_small_updates_survive_bf16_unless_rounded_to_nearest(tmp_path, options, moves):
    layer = nn.Linear(256, 1, bias=False)
    nn.init.ones_(layer.weight)

    def total(outputs, batch):
        return lamella.Loss(outputs.sum(), 1)

    fit(
        tmp_path,
        layer,
        [torch.ones(256)],
        total,
        steps=64,
        lr=2**-10,
        schedule="constant",
        warmup=0,
        dtype="bfloat16",
        **options,
    )
    assert layer.weight.float().mean().item() == pytest.approx(1 - moves / 16, abs=0.004)


def test_from_scratch_learns_and_reports_held_out_loss(model, tmp_path):
    options = {"from_scratch": True, "steps": 30, "lr": 0.01, "eval_fraction": 0.1, "eval_every": 10, "seq_len": 64}
    records = fit(tmp_path, model, chat_rows(200), "sft", **options)
    assert [record["step"] for record in records if "eval_loss" in record] == [10, 20, 30]
    assert records[0]["initial_eval_loss"] == pytest.approx(math.log(264), rel=0.1)
    assert records[-1]["eval_loss"] < 2.5
    assert list(records[0]["block_grad_norms"]) == ["blocks.0", "blocks.1"]


def test_each_source_has_its_own_loss(model, tmp_path):
    sources = [write_jsonl(tmp_path / "a.jsonl", chat_rows(6)), write_jsonl(tmp_path / "b.jsonl", uneven_rows())]
    together = lamella.evaluate(model, sources, quiet=True, device="cpu")
    for source in sources:
        assert together[f"loss/{source.name}"] == pytest.approx(
            lamella.evaluate(model, source, quiet=True, device="cpu")["loss"]
        )


def test_events_come_in_order(tmp_path):
    trainer = lamella.Trainer(Net, points(), squared_error, out=tmp_path, steps=1, eval_data=points(2), device="cpu")
    seen = []
    trainer.on(events.Event, lambda event: seen.append(f"{type(event).__name__} {event.step}"))
    trainer.fit()
    step = "StepStarted GradientsReady StepEnded Evaluated StepRecorded CheckpointStarted RunEnded Exported"
    assert seen == ["RunStarted 0", "Evaluated 0", *(f"{name} 1" for name in step.split())]


def test_providers_and_a_task_plug_in(tmp_path):
    start = Net()
    save_weights(tmp_path / "start", start)
    logged, finalized = {}, []

    class Model(lamella.ModelProvider):
        hyperparameters = {"width": 4}  # noqa: RUF012

        def build(self, dtype, task, dataset):
            with torch.device("meta"):
                return Net()

        def load(self, model):
            load_weights(model_state(model), tmp_path / "start")

    class Centred(lamella.Task):
        def __init__(self):
            self.metrics, self.rows_seen = {"offset": Mean()}, 0

        def inputs(self, model, batch, state):
            state["offset"] = batch["x"].mean(1, keepdim=True)
            return lamella.Inputs((batch["x"] - state["offset"],))

        def loss(self, outputs, batch, state):
            return squared_error(outputs + state["offset"], batch)

        def measure(self, outputs, batch, state):
            self.metrics["offset"].update(state["offset"])
            self.rows_seen += len(outputs)

        def state_dict(self):
            return {"rows_seen": self.rows_seen}

        def load_state_dict(self, state):
            self.rows_seen = state["rows_seen"]

        def finalize(self):
            finalized.append(self.rows_seen)

    class Tracker:
        def start(self, folder, hyperparameters):
            logged.update(hyperparameters)

        def log(self, step, values):
            logged[step] = values["lr"]

        def finish(self):
            pass

    def optimizer(model, total_steps):
        return torch.optim.RMSprop([parameter for _, parameter in model.named_parameters()], lr=0.01)

    def schedule(optimizer, total_steps):
        return lambda step: 0.5**step

    schedule.hyperparameters = {"ratio": 0.5}
    options = {"optimizer": optimizer, "schedule": schedule, "trackers": [Tracker()], "batch_size": 10}
    for steps in (2, 3):
        records = fit(tmp_path / "run", Model, task=Centred, steps=steps, micro_batch_size=4, **options)

    batch = torch.utils.data.default_collate(points())
    offset = batch["x"].mean(1, keepdim=True)
    loss = squared_error(start(batch["x"] - offset) + offset, batch).total.item() / 10
    assert (records[0]["loss"], records[0]["offset"]) == pytest.approx((loss, offset.mean().item()), rel=1e-5)
    assert finalized == [20, 30]
    assert [logged[step] for step in (1, 2, 3)] == [0.01, 0.005, 0.0025]
    assert (logged["model_settings"], logged["schedule_settings"]) == ({"width": 4}, {"ratio": 0.5})


def test_groups_and_phases_set_the_rates(tmp_path):
    net = Net()
    before = copy.deepcopy(net)
    phases = [{"curve": "constant", "start": 1.0, "steps": 1}, {"curve": "constant", "start": 0.25}]
    records = fit(tmp_path, net, steps=2, lr=0.1, schedule=phases, groups=[{"pattern": "layers.0.*", "lr": 0}])
    assert [record["lr"] for record in records] == [0.1, 0.025]
    assert [torch.equal(a[0].weight, b[0].weight) for a, b in zip(net.layers, before.layers, strict=True)] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("clip", [Clip(1e-4, at="layers.1"), {"name": "clip", "max_norm": 1e-4, "at": ["layers.1"]}])
def test_a_pass_acts_on_the_blocks_below_it(tmp_path, clip):
    plain = fit(tmp_path / "plain", steps=1)[0]["block_grad_norms"]
    clipped = fit(tmp_path / "clipped", steps=1, passes=[clip])[0]["block_grad_norms"]
    assert clipped["layers.2"] == plain["layers.2"]
    assert 0 < clipped["layers.0"] < plain["layers.0"] / 1000


def test_a_pass_with_state_resumes_exactly(tmp_path):
    options = {"passes": [{"name": "top_k", "fraction": 0.25}], "schedule": "constant"}
    whole = fit(tmp_path / "whole", steps=4, batch_size=5, **options)
    for steps in (2, 4):
        resumed = fit(tmp_path / "resumed", steps=steps, batch_size=5, **options)
    assert [record["grad_norm"] for record in resumed] == [record["grad_norm"] for record in whole]


def test_a_pass_may_keep_plain_numbers(tmp_path):
    class Counting(lamella.backward.Pass):
        def __call__(self, adjoint):
            state = self.state[adjoint.boundary]
            state["calls"] = state.get("calls", 0) + 1

        def report(self):
            return {"calls": self.state["layers.0"]["calls"]}

    for steps in (2, 3):
        records = fit(tmp_path, steps=steps, passes=[Counting()])
    assert [record["calls"] for record in records] == [1, 2, 3]


def test_a_chosen_step_is_profiled(tmp_path):
    fit(tmp_path, steps=3, profile_steps=[2])
    assert [path.name for path in (tmp_path / "profiles").iterdir()] == ["step-2.rank-0.json.gz"]


def test_a_loss_of_the_wrong_kind_is_explained(tmp_path):
    with pytest.raises(lamella.UserError, match=r"lamella\.Loss"):
        fit(tmp_path, task=lambda outputs, batch: outputs.sum())


def test_a_module_keeps_its_frozen_statistics_and_can_be_evaluated_first(tmp_path):
    net = nn.Sequential(nn.BatchNorm1d(4).eval(), Net())
    net.register_buffer("turns", torch.tensor([1j]))
    lamella.evaluate(net, points(), squared_error, device="cpu")
    fit(tmp_path, net, steps=2, dtype="bfloat16")
    assert (net[0].running_mean.dtype, net[0].running_mean.any(), net.turns.item()) == (torch.float32, False, 1j)


def test_evaluations_are_recorded_around_a_release(tmp_path):
    trainer = lamella.Trainer(Net, points(), squared_error, out=tmp_path, steps=2, eval_data=points(2), eval_every=1)
    for _ in trainer.steps():
        with trainer.released():
            pass
    assert ["eval_loss" in record for record in read_jsonl(tmp_path / "metrics.jsonl")] == [True, True]


def test_a_hugging_face_model_takes_a_loss_function(model, tmp_path):
    def loss(logits, batch):
        total = F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")
        return lamella.Loss(total, (batch["targets"] != -100).sum())

    own, built_in = (
        fit(tmp_path / str(at), model, chat_rows(9), task, steps=1)[0] for at, task in enumerate((loss, "sft"))
    )
    assert (own["loss"], own["grad_norm"]) == pytest.approx((built_in["loss"], built_in["grad_norm"]), rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({"task": "sft"}, "a task of your own"),
        ({"data": iter(points())}, "__len__"),
        ({"dtype": "bfloat16", "optimizer": lambda model, _: torch.optim.SGD(model.stages[0].parameters())}, "float32"),
        ({"balancing_loss": 0.1}, "--balancing-loss works on a Hugging Face model"),
        ({"optimizer": torch.optim.SGD(Net().parameters())}, "as a function"),
        ({"model": nn.Linear(4, 4), "passes": [Clip(1.0)]}, "Plan.blocks=NAME"),
        ({"learning_rate": 0.1}, "Did you mean 'lr'"),
        ({"data": ["chats.jsonl"]}, "ModelProvider with a `tokenizer`"),
    ],
)
def test_a_mismatch_of_objects_is_explained(tmp_path, arguments, remedy):
    with pytest.raises(lamella.UserError, match=remedy):
        fit(tmp_path, **arguments)


def test_options_without_an_effect_are_named(tmp_path, recwarn):
    def optimizer(model, total_steps):
        return torch.optim.SGD(model.stages[0].parameters(), lr=0.5)

    fit(tmp_path / "a", lr=0.1, weight_decay=0.1, betas=(0.5, 0.5), warmup=1, temperature=0.05, epochs=1)
    assert not recwarn.list
    idle = {"lr": 0.1, "momentum": 0.5, "seq_len": 8, "dpo_beta": 1, "pipeline_schedule": "gpipe"}
    fit(tmp_path / "b", optimizer=optimizer, steps=1, **idle)
    named = {str(warning.message).split()[0] for warning in recwarn}
    assert named == {"--lr", "--momentum", "--seq-len", "--dpo-beta", "--pipeline-schedule"}


def mean_error(outputs, batch):
    return lamella.Loss(F.mse_loss(outputs, batch["y"]), 1)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({}, "only 2 step"),
        ({"steps": 1, "task": mean_error}, "is a mean"),
        ({"steps": 1, "task": lambda outputs, batch: lamella.Loss(outputs.mean(), len(outputs))}, "is a mean"),
        ({"steps": 1, "passes": [Clip(1.0)], "data": points(512), "batch_size": 512, "memory": "20KB"}, "clip acts on"),
    ],
)
def test_a_likely_mistake_gets_a_warning(tmp_path, options, advice):
    with pytest.warns(UserWarning, match=advice) as caught:
        fit(tmp_path, **options)
    assert len({str(warning.message) for warning in caught}) == 1


@pytest.mark.filterwarnings("ignore:.*is a mean")
def test_check_follows_the_policy_and_the_microbatches():
    class Drifting(nn.Linear):
        """Its second forward pass differs from the first, which recomputation cannot repeat."""

        def forward(self, x):
            return (super().forward(x) * next(self.calls)).tanh()

    def drifting():
        model = nn.Sequential(Drifting(4, 4), Drifting(4, 4))
        for block in model:
            block.calls = itertools.count(1)
        return model

    assert lamella.check(Net, points(), squared_error, policy="recompute+offload", micro_batch_size=1).ok
    assert lamella.check(drifting, points(), squared_error).ok
    assert not lamella.check(drifting, points(), squared_error, policy="recompute").ok
    assert not lamella.check(Net, points(), mean_error, micro_batch_size=1).ok


def test_a_data_frame_is_its_rows(model):
    rows = [{"prompt": word, "completion": word.upper()} for word in ("one", "two", "three")]
    expected = lamella.evaluate(model, rows, quiet=True)
    for table in (pandas.DataFrame(rows), pyarrow.Table.from_pylist(rows)):
        assert lamella.evaluate(model, table, quiet=True) == expected


def test_fp8_changes_the_gradient_a_little(model, tmp_path):
    plain, fp8 = (fit(tmp_path / str(on), model, chat_rows(9), "sft", steps=1, fp8=on)[0] for on in (False, True))
    assert 1e-5 < abs(fp8["grad_norm"] / plain["grad_norm"] - 1) < 0.05
