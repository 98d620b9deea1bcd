import json

import pytest
import torch
from torch import nn

from lamella.backward import Clip, Decay, NonFiniteTracer, Profiler, Runtime, Statistics, compare_gradients, wrap
from lamella.errors import UserError
from tests.backward.models import (
    Lambda,
    Operators,
    assert_equal,
    chain_of,
    cnn,
    cnn_loss,
    gradients,
    mlp,
    mlp_loss,
    twins,
)


def started(model, **options):
    return Runtime(model, torch.optim.SGD(model.parameters(), lr=0.1), **options)


def test_the_events_of_a_step_in_order():
    runtime = started(mlp(2), policy=["recompute", "keep"], passes=[Clip(at="0")])
    with runtime.handle.events.record() as events:
        runtime.train_step(torch.ones(2, 8), torch.sum)
    expected = (
        "step_start, forward_start 0, store 0, forward_end 0, forward_start 1, forward_end 1, backward_start 1, "
        "backward_end 1, pass_start 0, pass_end 0, backward_start 0, rebuild_start 0, rebuild_end 0, backward_end 0, "
        "step_end"
    )
    assert ", ".join(f"{event.kind} {event.block or ''}".strip() for event in events) == expected
    assert not runtime.handle.events


def test_subscribing_and_json_logs(tmp_path):
    plain, model = twins(mlp(2))
    events, heard = wrap(model).events, []
    unsubscribe = events.subscribe(heard.append, "rebuild_end")
    with events.log(tmp_path / "log.jsonl", "backward_start"):
        assert_equal(gradients(model, mlp_loss), gradients(plain, mlp_loss))
    unsubscribe()
    mlp_loss(model).backward()
    assert [event.block for event in heard] == ["1", "0"]
    lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [line["block"] for line in lines] == ["1", "0"]
    assert lines[0]["gradients"] == [{"shape": [7, 8], "dtype": "torch.float32"}]
    with pytest.raises(UserError, match="Unknown event 'rebuilt'"):
        events.subscribe(print, "rebuilt")


def test_observers_read_no_value_during_a_step(tmp_path):
    runtime = started(mlp(), passes=[Statistics()], policy="selective+offload", clip=1.0)
    handle = runtime.handle
    with Profiler(handle), NonFiniteTracer(handle), handle.events.log(tmp_path / "log"), Operators() as counts:
        runtime.train_step(torch.ones(2, 8), torch.sum)
    assert counts["addmm"] and not {"_local_scalar_dense", "is_nonzero", "nonzero", "equal"} & set(counts)


def test_the_profiler_charges_time_to_the_block_that_took_it(tmp_path, monkeypatch):
    clock = [0.0]

    def slow(m, x):
        clock[0] += 5
        return m.linear(x).sin()

    monkeypatch.setattr("lamella.backward.profiler.perf_counter", lambda: clock[0])
    runtime = started(nn.Sequential(nn.Linear(8, 8), Lambda(slow)), passes=[Clip()])
    with Profiler(runtime.handle) as profiler:
        for _ in range(2):
            runtime.train_step(torch.ones(2, 8), torch.sum)
    summary = profiler.summary()
    seconds = {block: {phase: row["seconds"] for phase, row in phases.items()} for block, phases in summary.items()}
    assert seconds == {
        "": {"step": 20},
        "0": {"forward": 0, "pass:clip": 0, "rebuild": 0, "backward": 0},
        "1": {"forward": 10, "pass:clip": 0, "rebuild": 10, "backward": 10},
    }
    assert (summary["1"]["forward"]["calls"], summary["1"]["forward"]["stored_bytes"]) == (2, 64)

    profiler.save_trace(tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(e["ts"], e["dur"]) for e in trace if e["name"] == "rebuild 1"] == [(5e6, 5e6), (15e6, 5e6)]


@pytest.mark.parametrize("policy", ["keep", "recompute"])
@pytest.mark.parametrize("culprit", [None, 0, 1, 2, "loss"])
def test_a_non_finite_gradient_is_traced_to_its_block(policy, culprit):
    """The square root of zero is finite, and its derivative is not."""
    model = chain_of(lambda m, x: m.linear(x).sin(), 3)
    if isinstance(culprit, int):
        model[culprit].function = lambda m, x: (m.linear(x) * 0).sqrt() + x
    with NonFiniteTracer(wrap(model, policy)) as tracer:
        outputs = model(torch.ones(2, 8))
        ((outputs * 0).sqrt() if culprit == "loss" else outputs).sum().backward()
    assert tracer.origin() == {None: None, "loss": "after 2"}.get(culprit, str(culprit))


def test_a_nan_from_the_forward_pass_is_traced_to_its_block_past_sparse_gradients():
    model = nn.Sequential(nn.Embedding(2, 8, sparse=True), Lambda(lambda m, x: m.linear(x).log()), nn.Linear(8, 8))
    with NonFiniteTracer(wrap(model)) as tracer:
        model(torch.arange(2)).square().sum().backward()
    assert tracer.origin() == "forward 1"


def test_the_check_passes_a_sound_model_and_changes_nothing():
    model, before = twins(cnn())
    random = torch.get_rng_state()
    result = compare_gradients(model, cnn_loss, "selective+offload", blocks=list(model))
    assert result and "match plain backward" in str(result)
    assert_equal([model.state_dict(), torch.get_rng_state()], [before.state_dict(), random])


def test_the_check_names_what_differs():
    result = compare_gradients(mlp(2), mlp_loss, passes=[Decay(0.5, at="0")])
    assert not result and "gradient of 0.0.weight" in str(result)
    assert all(name.startswith("gradient of 0.") for name in result.failures)

    def with_own_generator(model, generator=torch.Generator()):  # noqa: B008
        generator.manual_seed(0)
        model[0].function = lambda m, x: m.linear(x * torch.rand(8, generator=generator))
        return mlp_loss(model)

    assert list(compare_gradients(chain_of(None, 1), with_own_generator).failures) == ["gradient of 0.linear.weight"]
