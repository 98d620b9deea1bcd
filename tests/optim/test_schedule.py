import itertools
import subprocess
import sys

import pydantic
import pytest
import torch
from torch.optim import lr_scheduler

from lamella import UserError
from lamella.optim import Phase, Schedule, preset


def factors(schedule, total):
    return [schedule(step, total) for step in range(total)]


@pytest.mark.parametrize(
    ("phase", "peer"),
    [
        (Phase("linear", end=0.1), lambda o: lr_scheduler.LinearLR(o, 1.0, 0.1, 20)),
        (Phase("cosine", end=0.1), lambda o: lr_scheduler.CosineAnnealingLR(o, 20, 0.1)),
        (Phase("polynomial", end=0, power=3), lambda o: lr_scheduler.PolynomialLR(o, 20, 3)),
        (Phase("exponential", end=0.8**20), lambda o: lr_scheduler.ExponentialLR(o, 0.8)),
    ],
)
def test_decays_follow_torch(phase, peer):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = peer(optimizer)
    for factor in factors(Schedule([phase]), 20):
        assert factor == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()


def test_phases_by_steps_by_fraction_and_for_the_rest():
    schedule = Schedule(
        [Phase("linear", start=0, end=2, steps=2), Phase(), Phase("linear", start=1, end=0.5, fraction=0.25)]
    )
    assert factors(schedule, 8) == [1, 2, 2, 2, 2, 2, 1, 0.75]
    assert schedule(100, 8) == 0.5
    assert factors(Schedule([Phase("linear", end=0, steps=2)]), 4) == [1, 0.5, 0.5, 0.5]


def test_presets():
    assert factors(preset("constant", 4), 6) == [0.25, 0.5, 0.75, 1, 1, 1]
    assert factors(preset("linear", 2), 6) == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert factors(preset("cosine"), 3) == pytest.approx([1, 0.75, 0.25])
    assert factors(preset("wsd", 0.1), 20) == [0.5, *[1] * 16, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("name", ["constant", "linear", "cosine", "wsd"])
def test_no_step_is_wasted(name):
    for total, warmup in itertools.product([1, 2, 3, 7, 50], [0, 1, 3, 100, 0.01, 0.95]):
        rates = factors(preset(name, warmup), total)
        assert all(0 < rate <= 1 for rate in rates)
        assert warmup or rates[0] == 1
    assert preset(name)(10**9 - 1, 10**9) > 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Phase("step"), "Unknown curve"),
        (lambda: Phase("cosine"), "needs `end`"),
        (lambda: Phase(end=0.5), "no `end`"),
        (lambda: Phase(steps=1, fraction=0.5), "both"),
        (lambda: Phase(steps=-1), "`steps` must be zero or more"),
        (lambda: Phase(steps=0.1), "must be whole"),
        (lambda: Phase(fraction=2), "between 0 and 1"),
        (lambda: Schedule([]), "at least one"),
        (lambda: Schedule([Phase(), Phase()]), "Only one"),
        (lambda: Schedule([Phase(fraction=0.6)] * 2), "more than 1"),
        (lambda: Schedule([Phase("linear", end=0, steps=3), Phase()]), "Phase 2 keeps the rate at zero"),
        (lambda: Schedule([Phase("exponential", end=0)]), "above zero"),
        (lambda: preset("cosin"), "choose one of constant, linear, cosine, wsd"),
        (lambda: preset("cosine", 2.5), "whole number"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(UserError, match=message):
        build()


def test_phases_are_pydantic_fields():
    adapter = pydantic.TypeAdapter(list[Phase])
    phases = adapter.validate_python([{"curve": "cosine", "end": 0.1}])
    assert adapter.validate_json(adapter.dump_json(phases)) == [Phase("cosine", end=0.1)]
    with pytest.raises(pydantic.ValidationError, match="stpes"):
        adapter.validate_python([{"stpes": 3}])


def test_configuration_needs_no_torch():
    code = "import sys; from lamella.optim import ParameterGroup, Phase, preset; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
