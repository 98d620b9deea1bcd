"""DTensor parameters on four ranks against plain tensors in one process."""

import itertools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from lamella.optim import create_optimizer, offload, scaled_step
from tests.optim.support import assert_same, parameters
from tests.support.ranks import run_ranks

SHAPES = {"weight": (12, 10), "uneven": (7, 10), "row": (1, 10), "experts": (4, 6, 10)}
# FSDP lays the first of these out itself, over the second mesh dimension's shards.
LAYOUTS = {
    "fsdp+tp": None,
    "hsdp": (Replicate(), Shard(0)),
    "rows": (Shard(0), Shard(0)),
    "tiles": (Shard(0), Shard(1)),
}
RUNS = {
    "adamw": ("adamw", torch.bfloat16, {"state_dtype": torch.bfloat16}),
    "offload": ("adamw", torch.bfloat16, {"master_weights": True, "offload": True}),
    "sgd": ("sgd", torch.bfloat16, {}),
    "muon": ("muon", torch.float32, {}),
}


def lay_out(named, layout, mesh):
    if layout != "fsdp+tp":
        return {name: nn.Parameter(distribute_tensor(p.detach(), mesh, LAYOUTS[layout])) for name, p in named.items()}
    module = nn.Module()
    for name, param in named.items():
        placement = Replicate() if len(param) % 4 else Shard(0)
        module.register_parameter(name, nn.Parameter(distribute_tensor(param.detach(), mesh["b"], [placement])))
    return dict(fully_shard(module, mesh=mesh["a"]).named_parameters())


def like(full, param):
    if not isinstance(param, DTensor):
        return full
    whole = DTensor.from_local(full, param.device_mesh, [Replicate()] * 2)
    return whole.redistribute(placements=param.placements)


def gathered(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def trained(run, layout=None, mesh=None):
    kind, dtype, options = RUNS[run]
    named = dict(zip(SHAPES, parameters(dtype=dtype, shapes=SHAPES.values()), strict=True))
    named = lay_out(named, layout, mesh) if layout else named
    generator, saved = torch.Generator().manual_seed(1), None
    for _ in range(2):
        optimizer = create_optimizer(kind, named.items(), lr=0.01, weight_decay=0.1, **options)
        if saved:
            optimizer.load_state_dict(saved)
        for param in named.values():
            param.grad = like(torch.randn(param.shape, generator=generator).to(dtype), param)
        scaled_step(optimizer, torch.tensor(0.5))
        saved = optimizer.state_dict()
    states = {name: {"weight": param, **optimizer.state[param]} for name, param in named.items()}
    return {name: {key: gathered(value) for key, value in state.items()} for name, state in states.items()}


def noise_of_a_shard(placements, mesh):
    """Every element is alike, so only the noise tells them apart. Each rank holds a quarter of the gradient."""
    param = nn.Parameter(distribute_tensor(torch.ones(32, 32, dtype=torch.bfloat16), mesh, placements))
    param.grad = DTensor.from_local(torch.full((32, 32), 0.25, dtype=torch.bfloat16), mesh, [Partial()] * 2)
    create_optimizer("sgd", [("weight", param)], lr=2**-9).step()
    return param.detach().to_local().flatten()


def on_each_rank():
    offload.BUFFER_BYTES = 1024
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    results = {(run, layout): trained(run, layout, mesh) for run in RUNS for layout in LAYOUTS}
    return results | {layout: noise_of_a_shard(LAYOUTS[layout], mesh) for layout in ("hsdp", "tiles")}


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(4, on_each_rank)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("run", RUNS)
def test_equals_one_process_and_replicas_agree(ranks, run, layout):
    actual, expected = ranks[0][run, layout], trained(run)
    for rank in ranks[1:]:
        assert_same(rank[run, layout], actual)
    if run in ("muon", "offload"):  # float32, whose last digit may depend on how a loop is vectorised
        torch.testing.assert_close(actual, expected)
    elif layout == "tiles":  # other noise, so each of two steps may round the other way
        torch.testing.assert_close(actual, expected, rtol=2**-6, atol=1e-3)
    else:
        assert_same(actual, expected)


def test_shards_have_their_own_noise_and_pending_sums_are_carried_out(ranks):
    assert_same(ranks[0]["hsdp"], ranks[2]["hsdp"])
    tiles = [rank["tiles"] for rank in ranks]
    for one, other in itertools.combinations(tiles, 2):
        assert 0.35 < (one == other).float().mean() < 0.65
    assert (1 - torch.cat(tiles).float().mean()) / 2**-9 == pytest.approx(1, abs=0.12)
