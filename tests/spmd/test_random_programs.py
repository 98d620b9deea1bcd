"""Every random program that global mode accepts gives the value and the gradients of one device."""

import random
from collections import Counter

import torch
import torch.distributed as dist
import torch.nn.functional as F

from lamella import spmd
from lamella.spmd import I, P, R, S, SpmdTypeError
from tests.spmd.conftest import on
from tests.support.ranks import run_ranks

PROGRAMS, STEPS, AXES = 60, 24, ("dp", "tp")
TYPES = [R, I, P, S(0), S(1)]
UNARY = [
    torch.tanh,
    torch.t,
    lambda x: x + 1,
    lambda x: x / 3,
    lambda x: x.sum(0, keepdim=True),
    lambda x: x.mean(1, keepdim=True),
    lambda x: x.softmax(1),
    lambda x: x.cumsum(0),
    lambda x: x.amax(1, keepdim=True),
    lambda x: x.flip(0),
    lambda x: x[:1],
    lambda x: x.flatten()[:4, None],
    lambda x: x.reshape(len(x), 1, -1)[:, 0],
    lambda x: x.unflatten(1, (-1, 2)).sum(2).repeat_interleave(2, 1),
    lambda x: x.detach(),
]
BINARY = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.matmul,
    F.linear,
    lambda x, y: x / (2 + y.sin()),
    lambda x, y: torch.where(y > 0, x, 0),
    lambda x, y: torch.stack([x, y]).sum(0),
    lambda x, y: torch.addmm(x, x, y),
    lambda x, y: torch.einsum("ij,ij->i", x, y)[:, None],
    lambda x, y: x.clone().add_(y),
]
TRANSITIONS = ["redistribute"] * 5 + [
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "convert",
    "reinterpret",
]


def leaf(rng, mesh):
    """A tensor of any type, as (this rank's, the single-device one)."""
    types = {axis: rng.choice([R, R, *TYPES]) for axis in AXES}
    whole = torch.randn(4, 4, dtype=torch.float64)
    own = whole
    for axis, type_ in types.items():
        index = mesh.get_local_rank(axis)
        if isinstance(type_, S):
            own = own.chunk(2, type_.dim)[index]
        elif type_ is P:
            other = torch.randn_like(own)
            own = other if index else own - other
    return spmd.assert_type(own.clone().requires_grad_(), types), whole.requires_grad_()


def step(rng, pool):
    """An operation for the ranks, the same for one device, and their operands. Most are mistakes of some kind."""
    recent = rng.choice(pool[-3:])
    if (draw := rng.random()) < 0.6:
        operation = rng.choice(UNARY if draw < 0.2 else BINARY)
        return operation, operation, [recent] if draw < 0.2 else rng.sample([recent, rng.choice(pool)], 2)
    name, axis, dst = rng.choice(TRANSITIONS), rng.choice(AXES), rng.choice([R, *TYPES])
    src = on(recent[0], axis) if rng.random() < 0.8 else rng.choice(TYPES)
    options = {"expert_mode": True} if name in ("convert", "reinterpret") else {}
    return lambda x: getattr(spmd, name)(x, axis, src=src, dst=dst, **options), lambda x: x, [recent]


def record(tensor, whole):
    return tensor.detach(), [on(tensor, axis) for axis in AXES], repr(spmd.get_partition_spec(tensor)), whole.detach()


def run_program(seed, mesh, counts):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    with spmd.no_typecheck():
        leaves = [leaf(rng, mesh) for _ in range(3)]
    pool = list(leaves)
    for _ in range(STEPS):
        parallel, single, operands = step(rng, pool)
        try:
            with spmd.no_typecheck():
                whole = single(*(whole for _, whole in operands))
            pool.append((parallel(*(own for own, _ in operands)), whole))
            counts["accepted", "transition" if parallel is not single else len(operands)] += 1
        except SpmdTypeError:
            counts["refused"] += 1
        except (RuntimeError, ValueError):  # the shapes do not fit
            continue
    records = [record(*pair) for pair in pool]

    losses = []
    for own, whole in pool:
        bend = torch.clone if P in spmd.get_local_type(own).values() else torch.sin
        loss = bend(own).sum()
        for axis in AXES:
            loss = spmd.redistribute(loss, axis, src=on(loss, axis), dst=P)
        with spmd.no_typecheck():
            losses.append((loss, bend(whole).sum()))
    sum(loss for loss, _ in losses).backward()
    with spmd.no_typecheck():
        sum(loss for _, loss in losses).backward()
    return records + [record(own.grad, whole.grad) for own, whole in leaves]


def run_programs():
    mesh, counts = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=AXES), Counter()
    with spmd.set_current_mesh(mesh), spmd.typecheck(local=False):
        return [run_program(seed, mesh, counts) for seed in range(PROGRAMS)], counts


def join(a, b, type_):
    if isinstance(type_, S):
        return torch.cat([a, b], type_.dim)
    if type_ is not P:
        torch.testing.assert_close(a, b)
    return a + b if type_ is P else a


def test_accepted_programs_equal_one_device():
    ranks = run_ranks(4, run_programs)
    for seed, program in enumerate(zip(*(programs for programs, _ in ranks), strict=True)):
        for records in zip(*program, strict=True):
            (a, b, c, d), (_, (dp, tp), spec, whole) = (record[0] for record in records), records[0]
            if "(tp, dp)" in spec:
                found = join(join(a, c, dp), join(b, d, dp), tp)
            else:
                found = join(join(a, b, tp), join(c, d, tp), dp)
            torch.testing.assert_close(found, whole, msg=lambda text, seed=seed: f"program {seed}: {text}")
    assert len(counts := ranks[0][1]) == 4 and min(counts.values()) > 100, counts
