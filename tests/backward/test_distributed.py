"""`wrap` under FSDP2, tensor parallelism and zero-bubble pipelines, on two ranks against one process."""

from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lamella.backward import Decay, wrap
from tests.backward.models import EAGER_GRAPHS, POLICIES, Operators, batch, chain_of, gradients, mlp, mlp_loss
from tests.support.ranks import run_ranks

DECAY = 0.5


def seeded_mlp():
    torch.manual_seed(0)
    return mlp(4)


def whole_gradients(model):
    return {name: getattr(p.grad, "full_tensor", p.grad.clone)() for name, p in model.named_parameters()}


def under_fsdp(policy, mesh, compile=False):
    model, gathers = seeded_mlp(), []
    wrap(model, policy, passes=[Decay(DECAY)], compile=compile)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    with pytest.MonkeyPatch.context() as patch:
        collectives = torch.distributed.fsdp._fully_shard._fsdp_param_group
        gather = collectives.foreach_all_gather
        patch.setattr(collectives, "foreach_all_gather", lambda *args: gathers.append(1) or gather(*args))
        for _ in range(2):
            model.zero_grad()
            mlp_loss(model).backward()
    return whole_gradients(model), len(gathers)


def under_tensor_parallelism(policy, mesh):
    model = seeded_mlp()
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "3": RowwiseParallel()})
    wrap(model, policy, passes=[Decay(DECAY)])
    mlp_loss(model).backward()
    return whole_gradients(model), None


def in_a_zero_bubble_pipeline(policy, mesh):
    model, names = seeded_mlp(), list("0123")
    parts = {index: nn.Sequential(OrderedDict({str(index): model[index]})) for index in range(dist.get_rank(), 4, 2)}
    handles = [wrap(part, policy, all_blocks=names, passes=[Decay(DECAY)]) for part in parts.values()]
    stages = [PipelineStage(part, index, 4, torch.device("cpu")) for index, part in parts.items()]
    schedule = ScheduleInterleavedZeroBubble(stages, 2, loss_fn=F.cross_entropy)
    x, y = batch(0, 7, 8)
    for _ in range(2):  # the first step also runs each stage to learn its shapes
        model.zero_grad()
        with handles[1].events.record("rebuild_start") as rebuilds:
            schedule.step(*[x.repeat(2, 1)] * (dist.get_rank() == 0), target=y.repeat(2))
    return {name: grad for part in parts.values() for name, grad in whole_gradients(part).items()}, len(rebuilds)


def collectives_in_backward(policy):
    """Both kinds of collective; the second writes over a product that `selective` would otherwise keep."""

    def block(m, x):
        with torch.no_grad():
            group = dist.group.WORLD.group_name
            total = torch.ops._c10d_functional.wait_tensor(torch.ops._c10d_functional.all_reduce(x, "sum", group))
            dist.all_reduce(product := x @ m.linear.weight)
        return m.linear(x * total * product).sin()

    torch.manual_seed(0)
    model = chain_of(block)
    wrap(model, policy)
    loss = mlp_loss(model)
    with Operators() as counts:
        loss.backward()
    return whole_gradients(model), counts["all_reduce"]


LAYOUTS = {"fsdp": under_fsdp, "tp": under_tensor_parallelism, "zero bubble": in_a_zero_bubble_pipeline}


def all_cases():
    mesh = init_device_mesh("cpu", (2,))
    results = {(name, policy): run(policy, mesh) for name, run in LAYOUTS.items() for policy in POLICIES}
    results["fsdp", "compiled"] = under_fsdp("selective+offload", mesh, EAGER_GRAPHS)
    return results | {("collectives", policy): collectives_in_backward(policy) for policy in POLICIES}


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(2, all_cases)


@pytest.mark.parametrize("case", [*((name, policy) for name in LAYOUTS for policy in POLICIES), ("fsdp", "compiled")])
def test_gradients_equal_those_of_one_process(ranks, case):
    """Each boundary halves the gradient, so a pass that ran twice, or not at all, would show."""
    model = seeded_mlp()
    plain = gradients(model, mlp_loss)
    expected = {name: plain[name] * DECAY ** (4 - int(name[0])) for name, _ in model.named_parameters()}
    torch.testing.assert_close(ranks[0][case][0] | ranks[1][case][0], expected, rtol=1e-5, atol=1e-8)


def test_a_rebuild_costs_no_all_gather(ranks):
    assert {count for (name, _), (_, count) in ranks[0].items() if name == "fsdp"} == {2 * 2 * 4}


def test_a_zero_bubble_schedule_rebuilds_once_a_microbatch(ranks):
    assert [ranks[0]["zero bubble", policy][1] for policy in POLICIES] == [0, 0, 2, 2, 2, 2]


def test_selective_keeps_the_results_of_functional_collectives(ranks):
    assert [ranks[0]["collectives", policy][1] for policy in POLICIES] == [0, 0, 0, 0, 2, 2]
    for policy in POLICIES:
        torch.testing.assert_close(ranks[0]["collectives", policy][0], ranks[0]["collectives", "keep"][0])
