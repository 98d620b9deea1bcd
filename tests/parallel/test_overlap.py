"""Collectives are issued ahead of the compute that hides them."""

from contextlib import closing
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.overlap import Mark, Trace
from lamella import Trainer
from lamella.loop.events import RunStarted, StepRecorded
from lamella.monitoring.logger import Readout
from lamella.parallel import Layout, Mesh
from lamella.parallel.mesh import ranks_on_device
from tests.support.ranks import run_ranks
from tests.support.tiny import VOCAB_SIZE, chat_rows, tiny_model

LAYERS = 3
EXPERTS = {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.fixture
def one_of_eight():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    yield
    dist.destroy_process_group()


def steps_of(model, layout, device="cpu"):
    options = {"parallel": layout, "device": device, "batch_size": 8, "seq_len": 64, "steps": 9, "quiet": True}
    return closing(Trainer(model, chat_rows(200), out=model.with_name("run"), **options).steps())


def starts_in_second_step(model, layout):
    """When each of FSDP's labelled ranges began, by its label and block."""
    with steps_of(model, layout) as steps:
        next(steps)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            next(steps)
    return {
        (label, block): sorted(
            event.time_range.start for event in profile.events() if event.name == f"FSDP::{label} (blocks.{block})"
        )
        for label in ("all_gather", "post_forward", "post_backward_reduce")
        for block in range(LAYERS)
    }


def test_a_blocks_weights_are_gathered_during_the_backward_pass_of_the_one_after_it(one_of_eight, tmp_path):
    starts = starts_in_second_step(tiny_model(tmp_path / "model", num_hidden_layers=LAYERS), "fsdp=8")
    for block in range(LAYERS - 1):
        _, for_backward = starts["all_gather", block]
        assert for_backward < starts["post_backward_reduce", block + 1][0] < starts["post_backward_reduce", block][0]


def test_experts_make_the_host_wait_so_the_next_block_is_gathered_before_they_run(tmp_path):
    model = tiny_model(tmp_path / "model", num_hidden_layers=LAYERS, **EXPERTS)
    starts, _ = run_ranks(2, starts_in_second_step, model, "fsdp=2,ep=2")
    for block in range(LAYERS - 1):
        assert starts["all_gather", block + 1][0] < starts["post_forward", block][0]


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["fsdp=8", "dp=2,fsdp=2,tp=2"])
def test_the_host_never_waits_for_the_device_so_it_issues_collectives_ahead(layout, one_of_eight, tmp_path):
    # No other rank answers for its share of the vocabulary, so all tokens are in this one's.
    model = tiny_model(
        tmp_path / "model", vocab_size=2 * VOCAB_SIZE, hidden_size=128, intermediate_size=256, head_dim=64
    )
    with steps_of(model, layout, "cuda") as steps:
        assert list(islice(steps, 2)) == [1, 2]
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert list(islice(steps, 2)) == [3, 4]
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_a_fake_rank_has_its_device_to_itself(one_of_eight):
    assert ranks_on_device(Mesh(Layout(fsdp=8), torch.device("cpu"))) == 1


def test_the_benchmarks_trace_sees_each_collective_and_keeps_a_fake_ranks_steps_finite(one_of_eight, tmp_path):
    model = tiny_model(tmp_path / "model", num_hidden_layers=LAYERS)
    options = {"parallel": "fsdp=8", "batch_size": 8, "seq_len": 64, "steps": 9, "quiet": True}
    trainer = Trainer(model, chat_rows(200), out=tmp_path / "run", **options)
    with closing(trainer.steps()) as steps:
        traces, records, idle = [], [], Mark()
        trainer.on(RunStarted, lambda _: traces.append(Trace(trainer.model, fake=True)))
        trainer.on(StepRecorded, lambda event: records.append(event.record))
        next(steps)
    Readout(torch.empty(0, device=trainer.engine.mesh.device)).wait()
    counts = {kind: found["count"] for kind, found in traces[0].summary(idle)["collectives"].items()}
    assert counts == {"forward gathers": LAYERS + 1, "backward gathers": LAYERS, "reductions": LAYERS + 1}
    assert 0 < records[0]["grad_norm"] < 1000
