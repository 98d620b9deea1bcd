"""Compare a model under a layout, on real ranks, with the same model in one process.

CASES = [Case("fsdp=2"), Case("tp=2", model=partial(decoder, tied=True))]

@pytest.fixture(scope="module")
def outcomes():
    return run_cases(CASES)             # one launch for each world size

@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches(outcomes, case):
    assert_matches(case, outcomes)
"""

import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from lamella.models import Decoder, DecoderConfig
from lamella.models.plans import decoder_plan
from lamella.optim import create_optimizer, scaled_step
from lamella.parallel import Layout, Mesh, Microbatch, ParallelModel
from lamella.parallel.typecheck import check_types
from lamella.spmd import SpmdTypeError
from tests.support.ranks import run_ranks

VOCAB_SIZE = 37  # divides by nothing
ROWS = 8
CLIP, LR, WEIGHT_DECAY, EPS = 0.5, 1e-2, 0.1, 1e-4
SHAPE = {"hidden_size": 16, "intermediate_size": 24, "layers": 2, "heads": 8, "kv_heads": 2, "head_dim": 4}


def randomised(model):
    """Norms and biases get random values too, so that one that is misplaced shows."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.2 + ("norm" in name))
    return model


def decoder(head=None, **changes):
    config = DecoderConfig(**SHAPE | {"vocab_size": VOCAB_SIZE, "qk_norm": True, "padding_id": 30} | changes)
    return randomised(Decoder(config, head and head()))


def tokens(step, length=11):
    """Packed rows whose length divides by nothing, with from no targets to nearly all."""
    generator = torch.Generator().manual_seed(step)
    ids, targets = torch.randint(VOCAB_SIZE, (2, ROWS, length), generator=generator)
    targets[torch.rand(ROWS, length, generator=generator) >= torch.linspace(0, 1, ROWS)[:, None]] = -100
    index, join = torch.arange(length), torch.randint(length, (ROWS, 1), generator=generator)
    return {"ids": ids, "targets": targets, "positions": torch.where(index < join, index, index - join)}


# Adam magnifies the rounding of a gradient that nearly cancels. Where that puts plain autograd in float32 several
# times 1e-6 from float64, a match to 1e-5 depends on the CPU. Models that meet such a gradient in `tokens` take these.
longer_tokens = partial(tokens, length=13)


def next_token(batch):
    """The model's arguments, and the summed loss as a function of its outputs."""
    return (batch["ids"],), {"positions": batch["positions"], "targets": batch["targets"]}, lambda out: out.total


@dataclass(frozen=True)
class Case:
    """The functions must be picklable. `batch(step)` is a dict of tensors with ROWS rows."""

    layout: str
    name: str = ""
    model: Callable = decoder
    plan: Callable = decoder_plan
    batch: Callable = tokens
    call: Callable = next_token
    prepare: Callable | None = None
    schedule: str = "1f1b"
    microbatches: int = 2
    steps: int = 5
    dtype: torch.dtype = torch.float32
    typed: bool = False  # whether a step is also type-checked in global mode

    def __str__(self):
        return "-".join(filter(None, [self.layout, self.name, self.schedule if "pp" in self.layout else ""]))


@dataclass
class Outcome:
    gradients: dict = field(default_factory=dict)  # raw, of the first step
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    type_error: str | None = None
    evaluated: float = 0.0  # the loss of a forward pass after the last step
    parameters: dict = field(default_factory=dict)


def whole(tensor):
    if tensor is not None:
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def _optimizer(named_parameters):
    trainable = [(name, parameter) for name, parameter in named_parameters if parameter.requires_grad]
    return create_optimizer("adamw", trainable, lr=LR, weight_decay=WEIGHT_DECAY, eps=EPS)


@cache
def _reference(build, batch, call, steps):
    """Plain autograd on the whole batch, with PyTorch's clipping and AdamW."""
    model, outcome = build(), Outcome()
    decayed = {
        id(p)
        for group in _optimizer(model.named_parameters()).param_groups
        if group["weight_decay"]
        for p in group["params"]
    }
    groups = [{"params": [p], "weight_decay": WEIGHT_DECAY * (id(p) in decayed)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=LR, eps=EPS)

    def loss_at(step):
        args, kwargs, finish = call(batch(step))
        return finish(model(*args, **kwargs))

    for step in range(steps):
        optimizer.zero_grad()
        (loss := loss_at(step)).backward()
        if step == 0:
            outcome.gradients = {name: whole(parameter.grad) for name, parameter in model.named_parameters()}
        outcome.losses.append(loss.item())
        outcome.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
    with torch.no_grad():
        outcome.evaluated = loss_at(steps).item()
    outcome.parameters = {name: whole(parameter) for name, parameter in model.named_parameters()}
    return outcome


def train(case, mesh):
    """Run a case on this rank."""
    model, outcome = case.model() if case.dtype == torch.float32 else case.model().to(case.dtype), Outcome()
    if case.typed:
        try:
            check_types(
                checked := case.model(), case.plan(checked), mesh, Microbatch(*case.call(case.batch(0))), case.schedule
            )
        except SpmdTypeError as error:
            outcome.type_error = str(error)
    parallel = ParallelModel(
        model, case.plan(model), mesh, schedule=case.schedule, prepare=case.prepare, accumulate=True
    )
    optimizer = _optimizer(parallel.named_parameters())

    def run(step, train):
        total, microbatches = torch.zeros(()), []
        rows = torch.arange(ROWS)[mesh.data_rank :: mesh.data_size]
        for part in rows.tensor_split(min(case.microbatches, ROWS // mesh.data_size)):
            args, kwargs, finish = case.call({name: value[part] for name, value in case.batch(step).items()})

            def record(outputs, finish=finish):
                total.add_((loss := finish(outputs)).detach())
                return loss

            microbatches.append(Microbatch(args, kwargs, record))
        parallel.run(microbatches, train=train)
        return mesh.sum(total * parallel.reports).item()

    for step in range(case.steps):
        outcome.losses.append(run(step, train=True))
        if step == 0:
            outcome.gradients = {name: whole(parameter.grad) for name, parameter in parallel.named_parameters()}
        norm = parallel.grad_norm()
        outcome.norms.append(norm.item())
        if step == 1 and mesh.layout.fsdp > 1:
            run(step, train=False)  # It must leave neither the gradients nor stale gathered weights behind it.
        scaled_step(optimizer, (CLIP / (norm + 1e-6)).clamp(max=1))
    outcome.evaluated = run(case.steps, train=False)
    outcome.parameters = {name: whole(parameter) for name, parameter in parallel.named_parameters()}
    return outcome


def _train_each(cases):
    outcomes, meshes = [], {}
    for case in cases:
        if case.layout not in meshes:
            meshes[case.layout] = Mesh.start(Layout.parse(case.layout), "cpu", timeout=300)
        try:
            outcomes.append(train(case, meshes[case.layout]))
        except Exception:
            raise RuntimeError(f"{case} failed on rank {dist.get_rank()}:\n{traceback.format_exc()}") from None
    return outcomes


def run_cases(cases):
    """Each rank's outcome for each case, by the case's name."""
    by_world = defaultdict(list)
    for case in cases:
        by_world[Layout.parse(case.layout).world_size].append(case)
    assert len(set(map(str, cases))) == len(cases), "give the cases different names"
    outcomes = {}
    for world_size, group in by_world.items():
        outcomes |= zip(map(str, group), zip(*run_ranks(world_size, _train_each, group), strict=True), strict=True)
    return outcomes


def assert_replicas_equal(case, outcomes):
    """All ranks that hold a parameter hold the same bits, and all saw the same norms."""
    first = {}
    for outcome in outcomes[str(case)]:
        assert outcome.norms == outcomes[str(case)][0].norms
        for name, parameter in outcome.parameters.items():
            assert torch.equal(first.setdefault(name, parameter), parameter), f"the replicas of {name} differ"


def assert_matches(case, outcomes):
    """Raw gradients, and then losses, norms and weights over clipped AdamW steps, are one process's to 1e-5."""
    expected = _reference(case.model, case.batch, case.call, case.steps)
    ranks = outcomes[str(case)]
    assert {name for outcome in ranks for name in outcome.parameters} == expected.parameters.keys()
    assert min(expected.norms) > CLIP, "clipping must be at work"
    for outcome in ranks:
        assert outcome.type_error is None, outcome.type_error
        for name, gradient in outcome.gradients.items():
            if (wanted := expected.gradients[name]) is None:
                assert gradient is None, f"{name} is unused, and should have no gradient"
            else:
                _assert_close(gradient, wanted, f"the gradient of {name}")
        for name, parameter in outcome.parameters.items():
            _assert_close(parameter, expected.parameters[name], name)
        for what in ("losses", "norms", "evaluated"):
            _assert_close(torch.tensor(getattr(outcome, what)), torch.tensor(getattr(expected, what)), what)
    assert_replicas_equal(case, outcomes)


def _assert_close(actual, expected, what):
    """The absolute tolerance is 1e-5 of the tensor's largest entry, so that a small tensor is held as tightly."""
    atol = 1e-5 * expected.abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol, msg=lambda text: f"{what}: {text}")
