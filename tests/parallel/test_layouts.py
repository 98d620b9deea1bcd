"""Under every layout, the decoder is well typed and trains as it does in one process."""

from functools import partial
from itertools import combinations

import pytest
import torch
from torch import nn

from tests.support import layouts
from tests.support.layouts import (
    ROWS,
    assert_matches,
    assert_replicas_equal,
    decoder,
    next_token,
    run_cases,
    tokens,
)

Case = partial(layouts.Case, typed=True)
AXES = ("dp", "fsdp", "tp", "cp", "pp")
ALONE = [f"{axis}=2" for axis in AXES]
PAIRS = [f"{first}=2,{second}=2" for first, second in combinations(AXES, 2)]

tied = partial(decoder, tied=True)
biased = partial(decoder, qkv_bias=True, out_bias=True, mlp_bias=True, qk_norm=False)
windowed = partial(decoder, window=3, unwindowed_layers=frozenset({1}))
one_kv_head = partial(decoder, kv_heads=1)
three_kv_heads = partial(decoder, heads=6, kv_heads=3)


class MeanHead(nn.Linear):
    """Every token counts, so padding that reached it would show."""

    def __init__(self):
        super().__init__(16, 3)

    def forward(self, hidden):
        return super().forward(hidden.mean(1))


classifier = partial(decoder, head=MeanHead)


def frozen_below_top():
    model = tied()
    model.embed.requires_grad_(False)
    model.blocks["0"].requires_grad_(False)
    model.blocks["1"].mlp.down.requires_grad_(False)
    return model


def pooled(batch):
    return (batch["ids"],), {"positions": batch["positions"]}, lambda scores: (scores - 1).square().sum()


def logits(batch):
    def finish(scores):
        return nn.functional.cross_entropy(scores.flatten(0, 1), batch["targets"].flatten(), reduction="sum")

    return (batch["ids"],), {}, finish


def log_probs(batch):
    args, kwargs, _ = next_token(batch)
    return args, kwargs | {"output": "log_probs"}, lambda values: (0.1 * values.sum(1)).square().sum()


def weighted(batch):
    args, kwargs, _ = next_token(batch)
    extra = {"token_weights": batch["ids"] / 10, "max_targets": int((batch["targets"] != -100).sum())}
    return args, kwargs | extra, lambda out: out.total + (out.per_token * batch["positions"]).sum()


def shifted_rows_of_eight(step):
    """Seven targets a row, of which one looks across the cut between two context-parallel ranks."""
    ids = tokens(step, length=8)["ids"]
    targets = torch.cat([ids[:, 1:], torch.full((ROWS, 1), -100)], dim=1)
    return {"ids": ids, "targets": targets, "positions": torch.arange(8).expand(ROWS, 8)}


FULL = [*ALONE, *PAIRS, "fsdp=2,tp=2,pp=2"]
CASES = [
    Case("dp=1"),
    *(Case(layout) for layout in FULL),
    *(Case(layout, "tied", model=tied) for layout in FULL),
    Case("fsdp=3", "tied", model=tied),
    Case("tp=2", "biased", model=biased, steps=2),
    Case("tp=2,cp=2", "biased", model=biased, steps=2),
    Case("tp=4", model=partial(decoder, kv_heads=4, tied=True), steps=2),
    Case("cp=2", "windowed", model=windowed, steps=2),
    Case("cp=4", "one-kv-head", model=one_kv_head, steps=2),
    Case("cp=2", "three-kv-heads", model=three_kv_heads, steps=2),
    Case("cp=2", "eight-tokens", batch=shifted_rows_of_eight, steps=2),
    *(Case(layout, "frozen", model=frozen_below_top, steps=2) for layout in ("dp=2", "fsdp=2,tp=2", "fsdp=2,pp=2")),
    *(
        Case(layout, "classifier", model=classifier, call=pooled, steps=2)
        for layout in ("tp=2", "tp=2,cp=2", "fsdp=2,cp=2", "tp=2,pp=2")
    ),
    *(Case("tp=2,cp=2", call.__name__, call=call, steps=2) for call in (logits, log_probs, weighted)),
    Case("cp=2,pp=2", "logits", call=logits, steps=2),
]
BF16 = [
    Case(layout, "bf16", model=tied, dtype=torch.bfloat16, steps=3, typed=False)
    for layout in ("dp=2,tp=2", "dp=2,fsdp=2", "tp=2,cp=2", "fsdp=2,pp=2")
]


@pytest.fixture(scope="module")
def outcomes():
    return run_cases(CASES + BF16)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradients_and_training_match_one_process(outcomes, case):
    assert_matches(case, outcomes)


@pytest.mark.parametrize("case", BF16, ids=str)
def test_bf16_replicas_stay_bit_equal_under_stochastic_rounding(outcomes, case):
    assert_replicas_equal(case, outcomes)
    start = dict(case.model().bfloat16().named_parameters())
    exact = outcomes[str(Case(case.layout, "tied"))]
    for outcome, fp32 in zip(outcomes[str(case)], exact, strict=True):
        for name, gradient in outcome.gradients.items():
            assert gradient.dtype == torch.float32
            assert (gradient - fp32.gradients[name]).norm() < 0.1 * fp32.gradients[name].norm()
            assert not torch.equal(outcome.parameters[name], start[name])
