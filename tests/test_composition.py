"""Any two features together give the result of the plainest run, or are refused at the start as the docs say."""

import random
import shutil
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

import lamella
from lamella.state import read_weights
from tests.support.ranks import run_ranks
from tests.support.runs import network, points, regression
from tests.support.tiny import WORDS, chat_rows, read_jsonl, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*runs on transformers' own code", "ignore:.*has no effect")

FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}
PAIRS = list(zip(WORDS, WORDS[3:] + WORDS[:3], strict=True))
# Each task's rows, and a length that packs some of them together, and that tp and cp do not divide.
TASKS = {
    "sft": (chat_rows(10), 75),
    "dpo": ([{"prompt": f"{a}:", "chosen": f" {a}", "rejected": f" {b}"} for a, b in PAIRS], 51),
    "classify": ([{"text": f"{a} {b}", "label": "abc"[len(a) % 3]} for a, b in PAIRS], 21),
    "embed": ([{"anchor": a, "positive": a.upper(), "negatives": [b]} for a, b in PAIRS], 35),
}
PASSES = {
    "none": [],
    "linear": [{"name": "decay", "rate": 0.3}],
    "nonlinear": [{"name": "clip", "max_norm": 0.01, "per_row": True}],
}
# Relative, of losses and gradient norms. One rounding to bfloat16 is off by up to 0.4%.
TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2}


class Case(NamedTuple):
    """The defaults are the plainest run. The fields from `layout` on must not change the mathematics."""

    family: str = "llama"
    task: str = "sft"
    lora_rank: int | None = None
    dtype: str = "float32"
    passes: str = "none"
    optimizer: str = "adamw"
    layout: str = ""
    pipeline_schedule: str = "1f1b"
    policy: str = "keep"
    micro_batch_size: int = 3
    resume: bool = False

    def __str__(self):
        return "-".join(map(str, self))

    def plainest(self):
        return Case(*self[: self._fields.index("layout")])


LEVELS = Case(
    family=list(FAMILIES),
    task=list(TASKS),
    lora_rank=[None, 4],
    dtype=list(TOLERANCES),
    passes=list(PASSES),
    optimizer=["adamw", "muon"],
    layout=["", "dp=2", "fsdp=2", "tp=2", "cp=2", "pp=2", "fsdp=2,ep=2"],
    pipeline_schedule=["1f1b", "gpipe"],
    policy=["keep", "selective", "recompute"],
    micro_batch_size=[1, 2, 3],
    resume=[False, True],
)
FOREIGN = "A transformers model without [parts](reference/models.md#families), such as GPT-2"
# For each pair of levels that does not combine: the row of docs/limits.md, the entry in it, and the error.
REFUSED = {
    Case(family="gpt2", layout="tp=2"): (FOREIGN, "`tp`", "no styles for tp"),
    Case(family="gpt2", layout="cp=2"): (FOREIGN, "`cp`", "no styles for cp"),
    Case(family="gpt2", layout="pp=2"): (FOREIGN, "`pp`", "no blocks to cut"),
    Case(family="gpt2", layout="fsdp=2,ep=2"): (FOREIGN, "`ep`", "no styles for ep"),
    Case(family="llama", layout="fsdp=2,ep=2"): ("A model without experts", "`ep`", "no styles for ep"),
    Case(family="qwen3", layout="fsdp=2,ep=2"): ("A model without experts", "`ep`", "no styles for ep"),
    Case(passes="nonlinear", layout="tp=2"): ("A nonlinear adjoint pass", "`tp`", "not linear"),
    Case(passes="nonlinear", layout="cp=2"): ("A nonlinear adjoint pass", "`cp`", "not linear"),
}


def is_refused(case):
    return any(Case(layout=case.layout, **{name: getattr(case, name)}) in REFUSED for name in ("family", "passes"))


def pairwise(seed):
    """Cases that are not refused, in which each level meets every level of the other fields that it can."""
    generator = random.Random(seed)

    def pairs(case):
        return set(combinations(enumerate(case), 2))

    def gain(case):
        return -1 if is_refused(case) else len(pairs(case) & unmet)

    unmet = {
        ((i, a), (j, b))
        for i, j in combinations(range(len(LEVELS)), 2)
        for a, b in product(LEVELS[i], LEVELS[j])
        if not is_refused(Case(family="qwen3_moe")._replace(**{Case._fields[i]: a, Case._fields[j]: b}))
    }
    while unmet:
        # Take the best of some random cases, and improve it a field at a time.
        case = max((Case(*map(generator.choice, LEVELS)) for _ in range(100)), key=gain)
        for name in Case._fields * 2:
            case = max([case, *(case._replace(**{name: level}) for level in getattr(LEVELS, name))], key=gain)
        if gain(case) > 0:
            unmet -= pairs(case)
            yield case


CASES = list(pairwise(seed=0))
FP8_EXPERTS = [
    Case("qwen3_moe", layout="fsdp=2,ep=2", policy="selective"),
    Case("qwen3_moe", lora_rank=4, layout="cp=2", policy="recompute"),
]


def trainer(folder, case, out, **changes):
    """Three steps, across the end of an epoch. Two data ranks get unequal shares of a batch."""
    rows, seq_len = TASKS[case.task]
    options = {name: getattr(case, name) for name in Case._fields if name not in ("family", "layout", "resume")}
    options |= {"passes": PASSES[case.passes], "parallel": case.layout, "eval_data": rows[7:], "seq_len": seq_len}
    options |= {"steps": 3, "batch_size": 3, "lr": 2e-3, "eps": 1e-4, "temperature": 0.5, "schedule": "constant"}
    options |= {"balancing_loss": 0.1 if case.family == "qwen3_moe" else None, "device": "cpu", "quiet": True}
    return lamella.Trainer(folder / case.family, rows[:7], out=out, **options | changes)


def train(folder, case):
    """The resumed run starts from a copy of the unbroken one that has lost its last checkpoint and its model."""
    run, resumed = folder / str(case), folder / f"{case}-resumed"
    trainer(folder, case, run, save_every=2 if case.resume else 0).fit()
    if case.resume:
        if not case.layout or dist.get_rank() == 0:
            shutil.copytree(run, resumed, ignore=shutil.ignore_patterns("step-*3", "model", "adapter"))
        if case.layout:
            dist.barrier()
        assert list(trainer(folder, case, resumed).steps()) == [3]


def train_on_ranks(folder):
    """Returns the messages of the refusals."""
    for case in CASES:
        if case.layout:
            try:
                train(folder, case)
            except Exception as error:
                error.add_note(f"In the case {case}.")
                raise
    for case in FP8_EXPERTS:
        trainer(folder, case, folder / f"{case}-fp8", fp8=True).fit()
    messages = {}
    for case in REFUSED:
        with pytest.raises(lamella.UserError) as refusal:
            trainer(folder, case, folder / str(case)).fit()
        messages[case] = str(refusal.value)
    return messages


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("composition")
    for family, shape in FAMILIES.items():
        tiny_model(folder / family, family, **shape)
    return folder


@pytest.fixture(scope="module")
def two_ranks(folder):
    return run_ranks(2, train_on_ranks, folder)[0]


def numbers(run):
    names = ("loss", "grad_norm", "initial_eval_loss", "eval_loss")
    lines = read_jsonl(run / "metrics.jsonl")
    return {f"{name} {line['step']}": line[name] for line in lines for name in names if name in line}


def weights(run):
    return dict(read_weights(run / "model"))


def is_listed(this, entry):
    lines = (Path(__file__).parents[1] / "docs/limits.md").read_text(encoding="utf-8").splitlines()
    return any(entry in line.removeprefix(f"| {this} |") for line in lines if line.startswith(f"| {this} |"))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_combination_gives_the_plainest_runs_result(folder, case, request, tmp_path):
    if case.layout:
        request.getfixturevalue("two_ranks")
    else:
        train(folder, case)
    trainer(folder, case.plainest(), tmp_path).fit()

    run = folder / str(case)
    assert len(numbers(run)) == 8
    assert numbers(run) == pytest.approx(numbers(tmp_path), rel=TOLERANCES[case.dtype])
    if case.dtype == "float32":
        torch.testing.assert_close(weights(run), weights(tmp_path), rtol=0, atol=1e-4)
    if case.resume:
        resumed = folder / f"{case}-resumed"
        assert numbers(resumed) == numbers(run)
        torch.testing.assert_close(weights(resumed), weights(run), rtol=0, atol=0)


@pytest.mark.parametrize("case", REFUSED, ids=str)
def test_the_other_pairs_are_refused_and_listed(folder, two_ranks, case):
    this, entry, message = REFUSED[case]
    assert message in two_ranks[case]
    assert not (folder / str(case) / "metrics.jsonl").exists()
    assert is_listed(this, entry)


def torch_adamw(model, total_steps):
    return torch.optim.AdamW(parameter for _, parameter in model.named_parameters())


@pytest.mark.parametrize(
    ("this", "entry", "case", "changes", "message"),
    [
        (FOREIGN, "`--fp8`", Case("gpt2"), {"fp8": True}, "own decoder layers"),
        (FOREIGN, "`--balancing-loss`", Case("gpt2"), {"balancing_loss": 0.1}, "Leave out --balancing-loss"),
        ("A model without experts", "`--balancing-bias`", Case(), {"balancing_bias": 0.1}, "no experts"),
        ("`--quantize`", "`--fp8`", Case(lora_rank=4), {"fp8": True, "quantize": "nf4"}, "Choose one"),
        ("LoRA", "`--balancing-bias`", Case("qwen3_moe", lora_rank=4), {"balancing_bias": 0.1}, "cannot carry"),
        ("One of torch's own optimizers", "bfloat16", Case(dtype="bfloat16"), {"optimizer": torch_adamw}, "round"),
        ("`--policy recompute+offload`", "A CPU", Case(policy="recompute+offload"), {}, "needs a GPU"),
        ("`--samples`", "`classify`", Case(task="classify"), {"samples": 1}, "generates no samples"),
        ("`--samples`", "`embed`", Case(task="embed"), {"samples": 1}, "generates no samples"),
    ],
)
def test_options_that_do_not_combine_are_refused_and_listed(folder, tmp_path, this, entry, case, changes, message):
    with pytest.raises(lamella.UserError, match=message):
        next(trainer(folder, case, tmp_path, **changes).steps())
    assert is_listed(this, entry)


@pytest.mark.usefixtures("two_ranks")
@pytest.mark.parametrize("case", FP8_EXPERTS, ids=str)
def test_fp8_experts_stay_near_the_plainest_run(folder, case, tmp_path):
    trainer(folder, case.plainest(), tmp_path).fit()
    assert numbers(folder / f"{case}-fp8") == pytest.approx(numbers(tmp_path), rel=0.1)
    assert numbers(folder / f"{case}-fp8") != pytest.approx(numbers(tmp_path), rel=1e-3)


def test_shards_too_narrow_for_fp8_are_refused_before_any_rank_starts(folder, tmp_path):
    with pytest.raises(lamella.UserError, match="cannot work: the 3 fp8 tiles of 16 in a layer 48 wide"):
        trainer(folder, Case(layout="tp=2"), tmp_path, fp8=True).fit()
    assert is_listed("`--fp8`", "`tp`")


@pytest.mark.parametrize("layout", ["tp=2", "cp=2", "pp=2", "dp=2,ep=2"])
def test_a_model_without_a_plan_is_refused_and_listed(tmp_path, layout):
    with pytest.raises(lamella.UserError, match="the plan of Sequential"):
        regression(tmp_path, model=network, parallel=layout).fit()
    assert is_listed("A model of your own without a `Plan`", f"`{layout[-4:-2]}`")


def test_lora_on_a_model_object_is_refused_and_listed(tmp_path):
    with pytest.raises(lamella.UserError, match="given by its id or folder"):
        regression(tmp_path, lora_rank=4).fit()
    assert is_listed("A model of your own, a provider, or a loaded transformers model under a task of your own", "LoRA")


def test_a_stream_is_refused_and_listed(tmp_path):
    with pytest.raises(lamella.UserError, match="resumes by index"):
        regression(tmp_path, data=iter(points())).fit()
    assert is_listed("An iterable without `state_dict` and `load_state_dict`", "Any command")
