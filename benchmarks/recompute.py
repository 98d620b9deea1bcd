"""Recomputing every block: Lamella beside torch.utils.checkpoint and eae-runtime, in one process.

    python benchmarks/recompute.py [--case 1b] [--only NAME...] [--out FILE]

Whole steps on random tokens: bf16 weights and moments, PyTorch's fused AdamW, clipping at 1.0, cuDNN attention first.
The `eae` rows need `pip install eae-runtime`. `--case tiny` runs on a CPU.
"""

import argparse
import gc
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import results
import torch
import torch.nn.functional as F
import training
import transformers
from cases import CASES
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from lamella.backward import wrap
from lamella.models import Decoder, DecoderConfig

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
ATTENTION_ORDER = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
WARM_STEPS, TIMED_STEPS = 2, 5


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.0, fused=True)


def decoder(config):
    return Decoder(DecoderConfig.from_hugging_face(config)).to(DTYPE)


def ordinary_step(model):
    optimizer = adamw(model)

    def step(ids, targets):
        loss = model(ids, targets=targets).total / targets.numel()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def with_checkpoint(config, length):
    model = decoder(config)
    for block in model.blocks.values():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return ordinary_step(model)


def with_wrap(config, length, policy="recompute", compile=False):
    model = decoder(config)
    wrap(model, policy, compile=compile)
    return ordinary_step(model)


class Unary(nn.Module):
    """eae-runtime's blocks take one float tensor, so token ids travel as floats and other arguments are bound."""

    def __init__(self, module, *args, **kwargs):
        super().__init__()
        self.module, self.args, self.kwargs = module, args, kwargs

    def forward(self, x):
        return self.module(x.long() if isinstance(self.module, nn.Embedding) else x, *self.args, **self.kwargs)


def eae_step(blocks, loss_fn):
    from eae_runtime import EAERuntime, RuntimeConfig

    # Its default pool keeps boundaries that it never reuses, and its profiler is on by default.
    config = RuntimeConfig(grad_clip_norm=1.0, memory="none", enable_profiler=False)
    runtime = EAERuntime(blocks, adamw(nn.ModuleList(blocks)), config)
    return lambda ids, targets: runtime.train_step(ids.float(), lambda outputs: loss_fn(outputs, targets))


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def eae_with_its_blocks(config, length):
    from eae_runtime.contrib import PreNormTransformerBlock, RMSNorm

    embed = nn.Embedding(config.vocab_size, config.hidden_size)
    head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
    head.weight = embed.weight
    shape = config.hidden_size, config.num_attention_heads, config.num_key_value_heads, length, config.intermediate_size
    layers = [PreNormTransformerBlock(*shape) for _ in range(config.num_hidden_layers)]
    blocks = nn.ModuleList([Unary(embed), *layers, nn.Sequential(RMSNorm(config.hidden_size), head)]).to(DTYPE)
    return eae_step(list(blocks), cross_entropy)


def eae_with_transformers(config, length):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    body = model.model
    tables = body.rotary_emb(body.norm.weight, torch.arange(length)[None])
    layers = [Unary(layer, position_embeddings=tables) for layer in body.layers]
    return eae_step([Unary(body.embed_tokens), *layers, nn.Sequential(body.norm, model.lm_head)], cross_entropy)


def eae_with_lamella_kernels(config, length, rows):
    """Tells the runtimes apart from the kernels. The head's gradient goes unclipped: it is part of the loss."""
    model = decoder(config)
    tables = model.rope(torch.arange(length).expand(rows, length))
    blocks = [Unary(model.embed), *(Unary(block, *tables) for block in model.blocks.values()), model.norm]
    return eae_step(blocks, lambda hidden, targets: model.head(hidden, targets).total / targets.numel())


def measure(build, case):
    gc.collect()
    torch.manual_seed(0)
    with DEVICE:
        step = build(case.config(), case.length)
        ids, targets = torch.randint(case.shape["vocab_size"], (2, case.rows, case.length))
    seconds = []
    with sdpa_kernel(ATTENTION_ORDER, set_priority=True):
        for index in range(WARM_STEPS + TIMED_STEPS):
            if index == WARM_STEPS and DEVICE.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            loss = step(ids, targets)  # a float, so the device has finished
            seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else float("nan")
    speed = ids.numel() / statistics.median(seconds[WARM_STEPS:])
    return {"tokens_per_s": speed, "peak_gib": peak / 2**30, "first_step_s": seconds[0], "last_loss": loss}


def measure_trainer(case, memory):
    """As users run it: compiled, with our optimizer. Without a budget, the plan would spend memory on the loss."""
    training.release_memory()
    found = training.measure("lamella", replace(case, options={"policy": "recompute", "memory": memory}))
    if "error" in found:
        raise SystemExit(found["error"])
    return {"tokens_per_s": found["rate"], "peak_gib": found["gib"], "first_step_s": found["first_step_s"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", default="1b", choices=CASES)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--memory", default="11.5GiB", help="the Trainer's budget")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    case = CASES[options.case]
    variants = {
        "checkpoint": with_checkpoint,
        "lamella": with_wrap,
        "lamella-offload": partial(with_wrap, policy="recompute+offload"),
        "eae-own-blocks": eae_with_its_blocks,
        "eae-transformers": eae_with_transformers,
        "eae-lamella-kernels": partial(eae_with_lamella_kernels, rows=case.rows),
        "lamella-compiled": partial(with_wrap, compile=True),
    }
    for name in options.only or [*variants, "lamella-trainer"]:
        row = measure_trainer(case, options.memory) if name == "lamella-trainer" else measure(variants[name], case)
        print(f"{name:20}", *(f"{key} {value:<10.6g}" for key, value in row.items()), flush=True)
        if options.out:
            results.merge(options.out, [{"case": f"{options.case}/{name}", **row}])


if __name__ == "__main__":
    main()
