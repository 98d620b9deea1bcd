"""A mixture of experts, with its balancing loss, under each layout against one process."""

from dataclasses import replace
from functools import partial
from itertools import combinations

import pytest
import torch

from lamella import backward
from lamella.errors import UserError
from lamella.models import ExpertsConfig
from lamella.models.plans import decoder_plan
from lamella.parallel import Layout
from tests.support.layouts import (
    Case,
    assert_matches,
    assert_replicas_equal,
    decoder,
    longer_tokens,
    next_token,
    run_cases,
)

EXPERTS = ExpertsConfig(layers=frozenset({0, 1}), count=4, top_k=2, width=8, loss_weight=0.5)
sparse = partial(decoder, experts=EXPERTS)
mixed = partial(decoder, experts=replace(EXPERTS, layers=frozenset({1}), shared_width=12, normalise=False), tied=True)
single = partial(decoder, experts=replace(EXPERTS, layers=frozenset({0})), layers=1)
second_sparse = partial(decoder, experts=replace(EXPERTS, layers=frozenset({1})))
deep = partial(decoder, experts=replace(EXPERTS, layers=frozenset({0, 3})), layers=4)


def lopsided():
    """Every token chooses the first two experts, so half of the ranks receive none."""
    model = decoder(experts=replace(EXPERTS, bias_rate=1.0))
    for block in model.blocks.values():
        block.mlp.router.choice_bias[:2] = 1
    return model


def balanced(batch):
    args, kwargs, finish = next_token(batch)
    return args, kwargs | {"balance": (batch["targets"] != -100).float()}, finish


def recomputing(policy, stage):
    backward.wrap(stage, policy)


case = partial(Case, model=sparse, call=balanced)
staged = partial(case, model=second_sparse, batch=longer_tokens)


def brief(layout):
    """On many ranks: no more layers and microbatches than the layout needs."""
    return staged(layout, typed=True) if "pp" in layout else case(layout, typed=True, model=single, microbatches=1)


AXES = ("dp", "fsdp", "tp", "cp", "pp")
PAIRS = [f"{first}=2,{second}=2" for first, second in combinations(AXES, 2)]
WITH_EP = ["dp=4", "fsdp=4", "dp=2,tp=2", "fsdp=2,cp=2", "fsdp=2,pp=2"]
SCHEDULES = ["gpipe", "interleaved-1f1b", "looped-bfs", "zero-bubble", "zbv", "dualpipev"]
CASES = [
    *(case(f"{axis}=2", typed=True) for axis in AXES),
    case("dp=2,ep=2", typed=True),
    *map(brief, [*PAIRS, *(f"{layout},ep=2" for layout in WITH_EP), "dp=2,fsdp=2,ep=4", "fsdp=2,tp=2,pp=2,ep=2"]),
    staged("fsdp=2,tp=2,pp=2", microbatches=1),
    *(case("pp=2", model=deep, schedule=name) for name in SCHEDULES),
    case("dp=2,pp=2,ep=2", model=deep, schedule="zbv", steps=2),
    *(case(layout, "mixed", model=mixed, typed=True, steps=2) for layout in ["tp=2", "cp=2", "fsdp=2,ep=2"]),
    *(case("fsdp=2,ep=2", name, prepare=partial(recomputing, name), steps=2) for name in ["selective", "recompute"]),
    # Where fsdp exceeds ep, the experts are gathered in the middle of the block.
    case("fsdp=4,ep=2", "recompute", model=single, prepare=partial(recomputing, "recompute"), microbatches=1, steps=2),
    case("dp=2,ep=2", "lopsided", model=lopsided, steps=2),
]
ROUNDED = case("dp=2,cp=2,ep=2", "bf16", model=single, microbatches=1, dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def outcomes():
    return run_cases([*CASES, ROUNDED])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradients_and_steps_match_one_process(outcomes, case):
    assert_matches(case, outcomes)


def test_replicas_stay_bit_equal_in_bf16(outcomes):
    assert_replicas_equal(ROUNDED, outcomes)


@pytest.mark.parametrize(
    ("model", "layout", "message"), [(sparse, "dp=3,ep=3", "4 experts"), (decoder, "dp=2,ep=2", "no styles for ep")]
)
def test_an_impossible_layout_is_refused(model, layout, message):
    with pytest.raises(UserError, match=message):
        decoder_plan(built := model()).check(built, Layout.parse(layout))
