"""Whole calls of the sampler on one device, from the prompts to the last token, with random weights.

    python benchmarks/generation.py decode-1b-1 decode-1b-64 --peer dynamic --json benchmarks/results/generation.json

Every row has a prompt of its own, and samples at temperature 1. The rate counts new tokens over the wall clock, which
includes the prefill and the recording of the CUDA graph.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers
from cases import CASES, LLAMA_1B, LLAMA_8B, QWEN3_5_2B, Case
from results import merge
from training import DEVICE, kernel_times, peak_gib, release_memory

from lamella.generate.cache import cache_bytes
from lamella.generate.requests import Request, Sampling
from lamella.generate.sampler import Sampler
from lamella.loop.job import Job
from lamella.options import JobConfig

# The shape, the rows, and the tokens of a prompt and of a completion.
DECODING = {
    "decode-1b-1": (LLAMA_1B, 1, 256, 128),
    "decode-1b-64": (LLAMA_1B, 64, 256, 256),
    "decode-8b-64": (LLAMA_8B, 64, 256, 256),
    "decode-qwen3.5-64": (QWEN3_5_2B, 64, 256, 256),
    "tiny": (CASES["tiny"].shape, 3, 8, 4),  # A rehearsal that runs on a CPU.
}


def timed(call, tokens, repeats):
    """The first call compiles kernels, so it is reported apart."""
    seconds = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - started)
    return {"rate": tokens / statistics.median(seconds[1:]), "first_call_s": seconds[0], "gib": peak_gib()}


def run_ours(shape, prompts, new, options, profile):
    with tempfile.TemporaryDirectory() as folder:
        model, data = Case(shape, 1, 8).write(Path(folder))
        job = Job(JobConfig, {"model": model, "data": data, "from_scratch": True, "quiet": True} | options)
        with job.running() as mesh, job.engine(mesh) as engine:
            sampler, stage = Sampler(engine.model, slots=len(prompts)), engine.model.stages[0]
            requests = [Request(prompt, index) for index, prompt in enumerate(prompts.tolist())]

            def call(tokens=new):
                return sampler.generate(requests, Sampling(max_new_tokens=tokens, temperature=1.0))

            release_memory()
            result = timed(call, len(prompts) * new, repeats=3)
            result["graph_replays"] = sampler.graphs.replays if sampler.graphs else 0
            planned = cache_bytes(stage, len(prompts), prompts.shape[1] + new, engine.dtype)
            result["planned_gib"] = (planned + sum(each.nbytes for each in stage.parameters())) / 2**30
            result["prefill_s"] = 1 / timed(lambda: call(1), 1, repeats=1)["rate"]
            result["log_prob_gap"] = gap_to_training(stage, requests[-1], call()[-1])
            return result | ({"profile": kernel_times(call, warm_steps=1)} if profile else {})


@torch.no_grad()
def gap_to_training(model, request, completion):
    """The mean distance of the sampler's log-probabilities from those of one pass over the whole sequence."""
    ids = torch.tensor([request.prompt + completion.tokens], device=DEVICE)
    logits = model(ids, positions=torch.arange(ids.shape[1], device=DEVICE)[None])[0, len(request.prompt) - 1 : -1]
    expected = logits.float().log_softmax(1)[range(len(logits)), completion.tokens]
    return (expected.cpu() - torch.tensor(completion.log_probs)).abs().mean().item()


def run_peer(shape, prompts, new, cache):
    with DEVICE:
        config = transformers.AutoConfig.for_model(**shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    ids = prompts.to(DEVICE)
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
    options |= {"attention_mask": torch.ones_like(ids), "cache_implementation": "static" if cache == "static" else None}
    return timed(lambda: model.generate(ids, **options).cpu(), len(prompts) * new, repeats=1)


def show(name, who, result):
    details = ", ".join(f"{key} {value:.4g}" for key, value in result.items() if key not in ("rate", "profile"))
    print(f"{name:<19}{who:<22}{result['rate']:>8,.0f} tokens/s   {details}", flush=True)
    for kernel, milliseconds, launches in result.pop("profile", ())[:20]:
        print(f"{'':<9}{milliseconds:8.2f} ms {launches:6} × {kernel}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=DECODING)
    peer_help = "transformers' generate with these caches; the static one compiles for about a minute"
    parser.add_argument("--peer", nargs="+", choices=["dynamic", "static"], default=[], help=peer_help)
    parser.add_argument("--options", type=json.loads, default={}, help='for our model, as JSON: {"quantize": "nf4"}')
    parser.add_argument("--json", type=Path, help="a file of results to add these to")
    parser.add_argument("--profile", action="store_true", help="also list the kernels of one of our calls")
    arguments = parser.parse_args()

    for name in arguments.cases:
        shape, rows, length, new = DECODING[name]
        prompts = torch.randint(shape["vocab_size"], (rows, length), generator=torch.Generator().manual_seed(0))
        results = {"lamella": run_ours(shape, prompts, new, arguments.options, arguments.profile)}
        show(name, "lamella", results["lamella"])
        for cache in arguments.peer:
            release_memory()
            results[who := f"transformers-{cache}"] = run_peer(shape, prompts, new, cache)
            show(name, who, results[who])
        release_memory()
        if arguments.json:
            best = max(results.keys() - {"lamella"}, key=lambda who: results[who]["rate"], default=None)
            row = {"case": name, "ours": results["lamella"]["rate"], "peer": best and results[best]["rate"]}
            merge(arguments.json, [row | {"peer_name": best, "unit": "tokens/s", "details": results}])


if __name__ == "__main__":
    main()
