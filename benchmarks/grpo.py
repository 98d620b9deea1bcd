"""Whole GRPO steps, from sampling to the update: Lamella beside TRL, on one device, in one run.

    python benchmarks/grpo.py grpo grpo-8b-qlora --json benchmarks/results/generation.json

The weights are random, so nearly every completion runs to the limit. Each contender has a process of its own.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import traceback
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import transformers
from cases import CASES as TRAINING_CASES, LLAMA_1B, LLAMA_8B
from results import merge
from tokenizers import Tokenizer, models, pre_tokenizers
from training import DEVICE, cap_memory, now, peak_gib, receive

import lamella
from lamella.loop.events import StepRecorded


@dataclass(frozen=True)
class Case:
    shape: dict
    prompts: int = 8
    group_size: int = 8
    prompt_tokens: int = 256
    new_tokens: int = 512
    options: dict = field(default_factory=dict)
    """For our Trainer, beyond its defaults. With `memory`, the allocator is really capped at that size."""
    has_peer: bool = True
    timed_steps: int = 4

    def write(self, folder):
        """A model folder without weights, with a word for each token; and the prompts."""
        size = self.shape["vocab_size"]
        transformers.AutoConfig.for_model(**self.shape, bos_token_id=None, eos_token_id=0).save_pretrained(folder)
        words = Tokenizer(
            models.WordLevel({f"w{token}" if token else "<end>": token for token in range(size)}, "<end>")
        )
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")
        tokenizer.save_pretrained(folder)
        ids = np.random.default_rng(0).integers(1, size, (8 * self.prompts, self.prompt_tokens))
        return [{"prompt": " ".join(f"w{token}" for token in row)} for row in ids]


CASES = {
    "grpo": Case(LLAMA_1B),
    "grpo-8b-qlora": Case(
        LLAMA_8B, options={"lora_rank": 16, "quantize": "nf4", "memory": "15GiB"}, has_peer=False, timed_steps=1
    ),
    # A rehearsal that runs on a CPU.
    "tiny": Case(TRAINING_CASES["tiny"].shape, prompts=2, prompt_tokens=8, new_tokens=8, timed_steps=2),
}


def reward(completions, **_):
    return [len(completion) % 7 for completion in completions]


def run_ours(case, folder):
    """The times at which steps ended, and details. The first step compiles."""
    rows, records, sampled = case.write(folder / "model"), [], []

    def timed_reward(completions):
        sampled.append(now())
        return reward(completions)

    options = {"from_scratch": True, "lr": 1e-6, "schedule": "constant", "warmup": 0, "quiet": True} | case.options
    options |= {"batch_size": case.prompts, "group_size": case.group_size, "max_new_tokens": case.new_tokens}
    trainer = lamella.Trainer(
        folder / "model", rows, "grpo", out=folder / "run", reward=timed_reward, steps=99, **options
    )
    trainer.on(StepRecorded, lambda event: records.append(event.record))
    # The run is left long before its end, so it writes no checkpoint.
    with closing(trainer.steps()) as steps:
        started = now()
        ends = [next(steps) and now()]
        with torch.compiler.set_stance("fail_on_recompile"):
            ends += [next(steps) and now() for _ in range(case.timed_steps)]
        plan = trainer.engine.memory
    more = {"first_step_s": ends[0] - started, "sampling_s": sampled[-1] - ends[-2]}
    more |= {name: records[-1][name] for name in ("completion_length", "sampler_gap", "grad_norm")}
    return ends, more | {"plan": plan.summary(), "planned_gib": plan.peak_bytes / 2**30}


def run_trl(case, folder):
    import datasets
    import trl

    rows, ends = case.write(folder / "model"), []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            ends.append(now())

    torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for every new length, which would slow TRL down.
    on_gpu = DEVICE.type == "cuda"
    with DEVICE:
        config = transformers.AutoConfig.from_pretrained(folder / "model")
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32)
    # It samples all of a step's completions at once, and trains on a quarter of them at a time.
    settings = {"per_device_train_batch_size": case.prompts * case.group_size // 4, "gradient_accumulation_steps": 4}
    settings |= {"num_generations": case.group_size, "max_completion_length": case.new_tokens, "max_steps": 3}
    settings |= {"gradient_checkpointing": False, "bf16": on_gpu, "use_cpu": not on_gpu, "disable_tqdm": True}
    arguments = trl.GRPOConfig(folder / "run", save_strategy="no", report_to=[], **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    data = datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(model, reward, arguments, data, processing_class=tokenizer, callbacks=[Clock()])
    trainer.train()
    return ends, {"completion_length": trainer.state.log_history[-1].get("completions/mean_length")}


def contender(who, case, pipe):
    cap_memory(case.options.get("memory"))
    try:
        with tempfile.TemporaryDirectory() as folder:
            ends, more = (run_ours if who == "lamella" else run_trl)(case, Path(folder))
        pipe.send({"seconds": statistics.median(b - a for a, b in pairwise(ends)), "gib": peak_gib(), **more})
    except Exception:
        pipe.send({"error": traceback.format_exc()})


def measure(who, case, timeout):
    context = multiprocessing.get_context("spawn")
    mine, theirs = context.Pipe()
    process = context.Process(target=contender, args=(who, case, theirs))
    process.start()
    theirs.close()
    result = receive(mine, timeout)
    process.kill()
    process.join()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--no-peer", action="store_true", help="leave TRL out")
    parser.add_argument("--options", type=json.loads, default={}, help="for our Trainer, as JSON")
    parser.add_argument("--json", type=Path, help="a file of results to add these to")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each contender")
    arguments = parser.parse_args()

    for name in arguments.cases:
        case, results = CASES[name], {}
        case.options.update(arguments.options)
        for who in ["lamella", *["trl"] * (case.has_peer and not arguments.no_peer)]:
            results[who] = result = measure(who, case, arguments.timeout)
            print(name, who, result.get("error") or json.dumps(result), flush=True)
        if arguments.json and "seconds" in results["lamella"]:
            peer = results.get("trl", {}).get("seconds")
            row = {"case": name, "ours": results["lamella"]["seconds"], "peer": peer, "peer_name": peer and "trl"}
            merge(arguments.json, [row | {"unit": "s", "details": results}])


if __name__ == "__main__":
    main()
