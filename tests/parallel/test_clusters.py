"""What clusters and NCCL ask of a job, as far as gloo ranks on one machine can show it."""

import os
import socket
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lamella import Loss
from lamella.errors import UserError
from lamella.models import Decoder, DecoderConfig, ExpertsConfig
from lamella.models.plans import decoder_plan
from lamella.parallel import Layout, Mesh, Microbatch, ParallelModel, Plan, RankFailure, launch, replicas
from lamella.parallel.launcher.slurm import adopt_slurm_task
from lamella.parallel.mesh import _gpu_backend, uses_nccl, without_timeout
from lamella.parallel.model import connect_groups
from tests.support.ranks import run_ranks
from tests.support.runs import regression, trajectory

SRUN = {"SLURM_JOB_ID": "812", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "20", "SLURM_PROCID": "17"}
SRUN |= {"SLURM_LOCALID": "1", "SLURM_NODEID": "2", "SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-04,07]", "gpu03"), ("a7,b[1-2]", "a7"), ("r[1-2]n[08,10]", "r1n08")]
)
def test_sruns_variables_become_torchruns(nodes, first, monkeypatch):
    monkeypatch.setattr(os, "environ", environment := SRUN | {"SLURM_STEP_NODELIST": nodes})
    assert not adopt_slurm_task(1)
    with pytest.raises(UserError, match="20 tasks, but the layout has 8 ranks"):
        adopt_slurm_task(8)
    assert adopt_slurm_task(20)
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    assert [environment[name] for name in names] == ["17", "1", "20", "4", first]
    monkeypatch.setattr(os, "environ", {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"})  # a batch script
    assert not adopt_slurm_task(8)


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))


def train_as_a_task_of_srun(out, port):
    rank = os.environ["RANK"]
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_USE_AGENT_STORE"):
        del os.environ[name]
    os.environ.update(SRUN, SLURM_PROCID=rank, SLURM_LOCALID="0", SLURM_NODEID=rank, SLURM_STEP_NUM_TASKS="2")
    os.environ.update(SLURM_STEP_TASKS_PER_NODE="1(x2)", SLURM_STEP_NODELIST="127.0.0.[1-2]", MASTER_PORT=str(port))
    regression(out, model=network, task=squared_error, parallel="dp=2", steps=2).fit()


def squared_error(outputs, batch):
    return Loss((outputs - batch["y"]).square().sum(), len(outputs))


def test_the_tasks_of_a_plain_srun_train_one_run(tmp_path):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        launch(train_as_a_task_of_srun, 2, tmp_path / "srun", reserved.getsockname()[1])
    regression(tmp_path / "one", model=network, task=squared_error, steps=2).fit()
    torch.testing.assert_close(trajectory(tmp_path / "srun"), trajectory(tmp_path / "one"), rtol=1e-5, atol=0)


def test_ranks_get_nccl_unless_they_share_a_gpu():
    assert _gpu_backend(["node1 GPU-a", "node1 GPU-b", "node2 GPU-c"], warn=True) == "nccl"
    with pytest.warns(UserWarning, match="2 ranks share 1 GPU"):
        assert _gpu_backend(["node1 GPU-a", "node1 GPU-a"], warn=True) == "gloo"


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "nccl", "cpu:gloo,cuda:nccl", "gloo"])
def test_nccl_is_recognised_however_a_script_asked_for_it(backend):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert uses_nccl() == uses_nccl(dist.new_group([0])) == (backend != "gloo")
    finally:
        dist.destroy_process_group()


def restart_and_wait_for_a_slow_node():
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if os.environ["RANK"] == "0":
        store.set("exception_dump", "1")
    with Mesh.start(Layout(dp=2), "cpu") as mesh:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2), mesh.host_group)
        with without_timeout(mesh):
            time.sleep(mesh.rank)
        return store.check(["exception_dump"])


def test_a_restart_clears_nccls_alarm_and_ranks_outwait_a_node_that_tokenizes():
    assert launch(restart_and_wait_for_a_slow_node, 2) is False


def start_on_a_wrong_interface():
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    Mesh.start(Layout(dp=2), "cpu")


def fail_in_nccl(message):
    with Mesh.start(Layout(dp=2), "cpu") as mesh:
        mesh.barrier()
        if mesh.rank == 1:
            raise dist.DistBackendError(message)
        with without_timeout(mesh):
            pass


def test_network_errors_name_their_cause():
    with pytest.raises(UserError, match=r"interface absent0.*GLOO_SOCKET_IFNAME.* has lo"):
        launch(start_on_a_wrong_interface, 2)
    with pytest.raises(dist.DistBackendError, match="out of memory"):
        launch(fail_in_nccl, 2, "NCCL error: ncclUnhandledCudaError. Last error: Cuda failure 2 'out of memory'")
    with pytest.raises(RankFailure, match=r"NCCL says: .*Connection refused"):
        launch(fail_in_nccl, 2, "NCCL error: ncclRemoteError. Last error: socketPollConnect: Connection refused")


class Branching(nn.Module):
    """Only even ranks use the scalars, which FSDP leaves replicated, and the float64 one has a bucket of its own."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.last = nn.ParameterList([torch.ones((), dtype=torch.float64), torch.ones(())])

    def forward(self, x, branches):
        y = self.blocks(x)
        return y * self.last[0] * self.last[1] if branches else y


def record_collectives(log):
    def recording(name, collective):
        def call(*args, **options):
            tensor = [*args, *options.values()][0]
            log.append((name, options.get("group"), tensor.numel(), tensor.dtype))
            return collective(*args, **options)

        return call

    for name in (
        "all_reduce",
        "all_gather_into_tensor",
        "reduce_scatter_tensor",
        "all_gather_single",
        "reduce_scatter_single",
    ):
        if hasattr(dist, name):
            setattr(dist, name, recording(name, getattr(dist, name)))


def orders_and_groups():
    replicas.BUCKET_BYTES, found = 1, {}
    record_collectives(log := [])
    for layout in ("dp=2", "fsdp=2"):
        source, plan, mesh = Branching(), Plan(blocks="blocks"), Mesh.start(Layout.parse(layout), "cpu")
        log.clear()
        connect_groups(source, plan, mesh, "1f1b")
        warm = {group for _, group, *_ in log} | {mesh.host_group}
        model = ParallelModel(source, plan, mesh)
        for _ in range(2):
            log.clear()
            model.run([Microbatch((torch.ones(4), mesh.rank == 0), {}, torch.sum)], train=True)
        # The flags that the host group carries do not pass through NCCL.
        order = [(name, size, str(dtype)) for name, _, size, dtype in log if dtype != torch.uint8]
        found[layout] = order, {group for _, group, _, dtype in log if dtype != torch.uint8} <= warm
    return found


def gathered_when_each_block_starts():
    shape = {"hidden_size": 8, "intermediate_size": 8, "layers": 3, "heads": 2, "kv_heads": 2, "head_dim": 4}
    source = Decoder(
        DecoderConfig(
            **shape, vocab_size=16, experts=ExpertsConfig(layers=frozenset(range(3)), count=4, top_k=2, width=8)
        )
    )
    model = ParallelModel(source, decoder_plan(source), Mesh.start(Layout(fsdp=2, ep=2), "cpu"))
    record_collectives(log := [])
    counts = []
    for block in source.blocks.children():
        block.register_forward_pre_hook(lambda *_: counts.append(sum("all_gather" in name for name, *_ in log)))
    model.run([Microbatch((torch.arange(8)[None],), {}, torch.sum)], train=True)
    return counts


def on_two_ranks():
    return orders_and_groups(), gathered_when_each_block_starts()


def test_ranks_that_take_different_branches_issue_collectives_in_one_order_on_warm_groups():
    (first, gathered), (second, _) = run_ranks(2, on_two_ranks)
    assert first == second
    assert all(len(order) >= 6 and warm for order, warm in first.values())
    assert gathered == [3, 4, 4], "with experts, the root and each block gather the next block before they run"
