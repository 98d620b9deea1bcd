"""Training steps under FSDP: Lamella beside torchtitan on the same ranks, or one rank of a larger job.

    torchrun --standalone --nproc-per-node 8 benchmarks/ranks.py 8b --json benchmarks/results/ranks.json
    python benchmarks/ranks.py 70b --fake-ranks 64

Each rank gets the case's batch. With `--fake-ranks`, one process is rank 0 and its collectives are local copies, so its
rate is an upper bound. Either way it reports the rank's memory beside its plan, how much compute each collective has
to hide behind, and whether the device ever waits for the host.
"""

import argparse
import json
import os
import statistics
import tempfile
import warnings
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from cases import CASES, LLAMA_70B, Case
from overlap import ON_GPU, Mark, Trace
from peers import training_step
from results import merge
from torch.testing._internal.distributed.fake_pg import FakeStore
from training import DEVICE, now, peak_gib, release_memory

import lamella
from lamella.loop.events import RunStarted, StepRecorded

SHARDED = {name: CASES[name] for name in ("1b", "8b", "tiny")}
# Only for --fake-ranks: the peer is built whole on each device before it is sharded.
SHARDED["70b"] = Case(LLAMA_70B, 1, 8192, warm_steps=2, timed_steps=1)
SHARDED["8b"] = replace(SHARDED["8b"], recomputed=0)  # Sharded, the peer has room to keep every activation.


@contextmanager
def counting_waits():
    """The calls at which the host waits for the device, and the times that the allocator does to free its cache."""
    found = {}
    if not ON_GPU:
        yield found
        return
    retries = torch.cuda.memory_stats()["num_alloc_retries"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [each for each in caught if "called a synchronizing" in str(each.message)]
    found["host_syncs"] = dict(Counter(f"{Path(each.filename).name}:{each.lineno}" for each in waits))
    found["allocator_retries"] = torch.cuda.memory_stats()["num_alloc_retries"] - retries


def run_ours(case, folder, fake, more):
    ranks = dist.get_world_size()
    whole = replace(case, rows=case.rows * ranks)
    if dist.get_rank() == 0:
        replace(whole, warm_steps=0, timed_steps=0).write(folder)  # The steps go round a few batches.
    dist.barrier()
    options = {"from_scratch": True, "lr": 1e-4, "schedule": "constant", "warmup": 0, "quiet": True, "steps": 1000}
    options |= {"batch_size": whole.rows, "seq_len": case.length, "parallel": f"fsdp={ranks}"} | more
    trainer = lamella.Trainer(folder / "model", folder / "data.jsonl", out=folder / "run", **options)
    records, traces, started = [], [], now()
    trainer.on(RunStarted, lambda _: traces.append(Trace(trainer.model, fake)))
    trainer.on(StepRecorded, lambda event: records.append(event.record))
    # The run is left long before its end, so it writes no checkpoint.
    with closing(trainer.steps()) as steps:
        next(steps)
        result, idle = {"first_step_s": now() - started}, Mark()
        list(islice(steps, case.warm_steps - 1))  # In these the host gets ahead of the device again.
        traces[0].clear()
        with counting_waits() as waits:
            list(islice(steps, case.timed_steps))
        now()
        plan = trainer.engine.memory
        result |= {"gib": peak_gib(), "planned_gib": plan.peak_bytes / 2**30, "plan": plan.summary()}
        result["reserved_gib"] = torch.cuda.max_memory_reserved() / 2**30
        result |= traces[0].summary(idle) | waits
    timed = records[case.warm_steps :]
    # A fake rank counts only its own tokens.
    result["rate"] = statistics.median(record["tokens_per_s"] for record in timed) * (ranks if fake else 1)
    return result | {"steps": len(timed), "skipped_steps": sum("skipped" in record for record in records)}


def show(results):
    for who, result in results.items():
        print(f"{who:<12}{result['rate']:>10,.0f} tokens/s {result['gib']:6.1f} GiB")
    ours = results["lamella"]
    print(f"{ours['plan']} First step after {ours['first_step_s']:.0f} s; {ours['skipped_steps']} skipped.")
    print(f"In {ours['steps']} step(s):")
    for kind, found in ours["collectives"].items():
        exposed = found["exposed"]
        print(
            f"  {found['count'] - exposed.total()} of {found['count']} {kind} start ahead of compute to hide them, "
            f"by a median of {found['median_lead_ms']:.1f} ms for {found['median_mb']:,.0f} MB. "
            f"Exposed: {', '.join(list(exposed)[:5]) or 'none'}."
        )
    if ON_GPU:
        print(
            f"  The host is at least {ours['least_host_lead_ms']:.1f} ms ahead of the device. Calls that wait for the "
            f"device: {ours['host_syncs'] or 'none'}. Allocator retries: {ours['allocator_retries']}."
        )


def run_peer(peer, case):
    step = training_step(peer, case, DEVICE, sharded=True)
    ids = torch.randint(case.shape["vocab_size"], (case.rows, case.length + 1), device=DEVICE)
    batch = {"input_ids": ids[:, :-1].contiguous(), "targets": ids[:, 1:].contiguous()}
    for _ in range(case.warm_steps):
        step(batch)
    started = now()
    for _ in range(case.timed_steps):
        step(batch)
    tokens = dist.get_world_size() * case.rows * case.length * case.timed_steps
    return {"rate": tokens / (now() - started), "gib": peak_gib(), "recomputed": case.recomputed}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=SHARDED)
    parser.add_argument("--fake-ranks", type=int, help="be rank 0 of so many, alone and without a peer")
    parser.add_argument("--recomputed", type=int, help="the blocks that the peer recomputes")
    parser.add_argument("--options", type=json.loads, default={}, help="for our Trainer, as JSON")
    parser.add_argument("--json", type=Path, help="a file of results to add these to")
    arguments = parser.parse_args()
    case = SHARDED[arguments.case]
    case = case if arguments.recomputed is None else replace(case, recomputed=arguments.recomputed)

    if ON_GPU:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    with ExitStack() as stack:
        folders = [stack.enter_context(tempfile.TemporaryDirectory())]
        if arguments.fake_ranks:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=arguments.fake_ranks)
        else:
            dist.init_process_group()
            dist.broadcast_object_list(folders)
        stack.callback(dist.destroy_process_group)
        results = {"lamella": run_ours(case, Path(folders[0]), bool(arguments.fake_ranks), arguments.options)}
        peer = case.peers[-1] if case.peers and not arguments.fake_ranks else None
        if peer:
            release_memory()
            results[peer] = run_peer(peer, case)
        if dist.get_rank() == 0:
            show(results)
            row = {
                "case": f"{arguments.case}/{dist.get_world_size()}{'-fake' * bool(arguments.fake_ranks)}",
                "unit": "tokens/s",
            }
            row |= {"ours": results["lamella"]["rate"], "peer": peer and results[peer]["rate"], "peer_name": peer}
            if arguments.json:
                merge(arguments.json, [row | {"details": results}])


if __name__ == "__main__":
    main()
