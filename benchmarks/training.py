"""Whole training steps: Lamella's Trainer beside its peers, on one device, in one run.

    python benchmarks/training.py 135m 1b --json benchmarks/results/h100.json

Each contender has a process of its own. They compile side by side on a two-block model, and are then timed one at a
time on the whole one.
"""

import argparse
import gc
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
import transformers
from cases import CASES, VisionCase
from peers import image_inputs, training_step
from results import merge

import lamella
from lamella.data.images.processor import ImageProcessor
from lamella.loop.events import StepRecorded
from lamella.monitoring.logger import Readout
from lamella.options import parse_bytes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PEERS = ("transformers", "liger", "liger-compiled", "flex-compiled", "torchtitan", "torchtitan-float8", "unsloth")
# Not transformers' models: they import torchao, which starts CUDA.
_PRELOADED = ["torch._inductor.compile_fx", "transformers.models.auto.tokenization_auto"]


def run_ours(case, folder, profile):
    model, data = case.write(folder)
    options = {"lr": 1e-4, "schedule": "constant", "warmup": 0, "quiet": True} | case.options
    options["from_scratch"] = not any(model.glob("*.safetensors"))
    trainer = lamella.Trainer(
        model, data, out=folder / "run", batch_size=case.rows, seq_len=case.length, steps=1000, **options
    )
    records, started = [], time.perf_counter()
    trainer.on(StepRecorded, lambda event: records.append(event.record))
    # The run is left long before its end, so it writes no checkpoint.
    with closing(trainer.steps()) as steps:
        next(steps)
        Readout(torch.empty(0, device=DEVICE)).wait()
        more = {"first_step_s": time.perf_counter() - started, "plan": trainer.engine.memory.summary()}
        more["planned_gib"] = trainer.engine.memory.peak_bytes / 2**30
        with torch.compiler.set_stance("fail_on_recompile"):
            list(islice(steps, case.warm_steps + case.timed_steps - 1))
        more["graph_replays"] = trainer.engine.graphs.replays if trainer.engine.graphs else 0
        if profile:
            more["profile"] = kernel_times(lambda: next(steps), case.warm_steps)
    return records[: case.warm_steps + case.timed_steps], more


def run_peer(peer, case, folder):
    model, data = case.write(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    options = lamella.data.DataOptions(seq_len=case.length)
    images = ImageProcessor(model, case.config().image_token_id) if isinstance(case, VisionCase) else None
    rows = lamella.data.prepare(data, tokenizer, options, vocab_size=case.shape["vocab_size"], images=images).train
    order = lamella.data.Order(len(rows), case.rows)
    batches = [rows.collate([rows[row] for row in order.rows(at)]) for at in range(case.warm_steps + case.timed_steps)]
    tokens = [int((batch["example"] >= 0).sum()) for batch in batches]
    starts = [(batch["positions"].flatten() == 0).nonzero().flatten().int() for batch in batches]
    for batch, own in zip(batches, starts, strict=True):
        # Empty documents at the end give every batch one shape, so that compiled blocks are not compiled again.
        batch["starts"] = torch.nn.functional.pad(
            own, (0, max(map(len, starts)) + 1 - len(own)), value=case.rows * case.length
        )
        batch.update(image_inputs(batch, DEVICE) if images else {})
        batch.update({name: batch[name].to(DEVICE) for name in ("input_ids", "targets", "positions", "starts")})

    step = training_step(peer, case, DEVICE)
    readouts = [Readout(torch.empty(0, device=DEVICE))]
    readouts += [Readout(torch.stack([value.float() for value in step(batch)])) for batch in batches]
    records = []
    for count, before, after in zip(tokens, readouts, readouts[1:], strict=False):
        loss, norm = after.wait().tolist()
        records.append({"loss": loss, "grad_norm": norm, "tokens_per_s": count / after.seconds_since(before)})
    return records, {"recomputed": case.recomputed}


def kernel_times(step, warm_steps):
    """The milliseconds and launches of each kernel in one step. The card cools while the profiler starts."""
    schedule = torch.profiler.schedule(wait=0, warmup=warm_steps, active=1, repeat=1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], schedule=schedule) as profile:
        for _ in range(warm_steps + 1):
            step()
            torch.cuda.synchronize()
            profile.step()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    return [[k.key[:100], round(k.self_device_time_total / 1000, 2), k.count] for k in kernels[:100]]


def now():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gib():
    return torch.cuda.max_memory_allocated() / 2**30 if DEVICE.type == "cuda" else 0


def cap_memory(size):
    """Make PyTorch's allocator fail beyond `size`, as it would on a card with so much free."""
    if size and DEVICE.type == "cuda":
        total = torch.cuda.get_device_properties(DEVICE).total_memory
        torch.cuda.set_per_process_memory_fraction(min(parse_bytes(size) / total, 1.0))


def measure(who, case, profile=False):
    if ours := who == "lamella":
        cap_memory(case.options.get("memory"))
    try:
        with tempfile.TemporaryDirectory() as folder:
            records, more = run_ours(case, Path(folder), profile) if ours else run_peer(who, case, Path(folder))
        peak = peak_gib()
        peak = max(peak, records[-1].get("peak_bytes", 0) / 2**30) if peak else 0  # which counts CUDA graphs too
        rate = statistics.median(record["tokens_per_s"] for record in records[case.warm_steps :])
        return {"rate": rate, "gib": peak, "loss": records[0]["loss"], "norm": records[0]["grad_norm"], **more}
    except Exception:
        return {"error": traceback.format_exc()}


def release_memory():
    if DEVICE.type == "cuda":
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def contender(who, case, profile, rehearsals, pipe):
    if rehearsals is not None:
        with rehearsals:
            started = time.perf_counter()
            outcome = measure(who, case.shrunk()).get("error", "")
            print(
                f"{who} has rehearsed in {time.perf_counter() - started:.0f} s. {outcome}", file=sys.stderr, flush=True
            )
            release_memory()
    pipe.send("ready")
    pipe.recv()
    result = measure(who, case, profile)
    while who != "lamella" and "OutOfMemoryError" in result.get("error", "") and not case.recomputes_all:
        release_memory()
        case = replace(case, recomputed=case.recomputed + 1)
        result = measure(who, case, profile)
    pipe.send(result)


def receive(pipe, seconds):
    try:
        return pipe.recv() if pipe.poll(seconds) else {"error": f"no answer in {seconds} s"}
    except EOFError:
        return {"error": "the process died"}


def run_all(entries, arguments):
    context = multiprocessing.get_context("forkserver")
    # The server imports these once for all contenders. It must not touch CUDA, which does not survive a fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    if not arguments.cold:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context.set_forkserver_preload([] if arguments.cold else _PRELOADED)
    rehearsals = None if arguments.cold else context.Semaphore(arguments.side_by_side)
    workers = []
    for _, who, case in entries:
        mine, theirs = context.Pipe()
        process = context.Process(target=contender, args=(who, case, arguments.profile, rehearsals, theirs))
        process.start()
        theirs.close()
        workers.append((process, mine))
    answers = [receive(pipe, arguments.timeout) for _, pipe in workers]
    for (name, who, _), (process, pipe), answer in zip(entries, workers, answers, strict=True):
        if answer == "ready":
            pipe.send("go")
            answer = receive(pipe, arguments.timeout)
        process.kill()
        process.join()
        yield name, who, answer


def show(name, who, result):
    if "error" in result:
        print(f"{name:<9}{who:<18}failed\n{result['error']}", flush=True)
        return
    print(
        f"{name:<9}{who:<18}{result['rate']:>10,.0f} tokens/s {result['gib']:6.1f} GiB   "
        f"first loss {result['loss']:.3f}, gradient norm {result['norm']:.3f}",
        flush=True,
    )
    if "plan" in result:
        print(f"{'':<27}first step after {result['first_step_s']:.1f} s. {result['plan']}", flush=True)
    for kernel, milliseconds, launches in result.get("profile", ()):
        print(f"{'':<9}{milliseconds:8.2f} ms {launches:5} × {kernel}", flush=True)


def summary(name, results):
    """Ours beside the best peer in bf16; the details have them all."""
    peers = {who: result for who, result in results.items() if who != "lamella" and "error" not in result}
    best = max(peers.keys() - {"torchtitan-float8"}, key=lambda who: peers[who]["rate"], default=None)
    ours = {key: value for key, value in results["lamella"].items() if key != "profile"}
    row = {"case": name, "ours": ours["rate"], "peer": best and peers[best]["rate"], "peer_name": best}
    return row | {"unit": "tokens/s", "details": {"lamella": ours, **peers}}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="by default each case's fastest; none if empty")
    parser.add_argument("--options", type=json.loads, default={}, help="for our Trainer, as JSON")
    parser.add_argument("--json", type=Path, help="a file of results to add these to")
    parser.add_argument("--profile", action="store_true", help="also list the kernels of one of our steps")
    parser.add_argument("--cold", action="store_true", help="do not rehearse, so that the first step's time counts")
    parser.add_argument("--side-by-side", type=int, default=6, help="contenders that rehearse at once")
    parser.add_argument("--timeout", type=float, default=400, help="seconds for each contender")
    arguments = parser.parse_args()

    entries = []
    for name in arguments.cases:
        case = CASES[name]
        entries.append((name, "lamella", replace(case, options=case.options | arguments.options)))
        entries += [(name, peer, case) for peer in (case.peers if arguments.peers is None else arguments.peers)]
    results = {name: {} for name in arguments.cases}
    for name, who, result in run_all(entries, arguments):
        show(name, who, result)
        results[name][who] = result
        if arguments.json:
            done = [name for name, found in results.items() if "rate" in found.get("lamella", ())]
            merge(arguments.json, [summary(at, results.get(CASES[at].peers_of, {}) | results[at]) for at in done])


if __name__ == "__main__":
    main()
