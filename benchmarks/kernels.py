"""Each kernel beside its best peer, on one GPU.

    python benchmarks/kernels.py [CASE...] --json benchmarks/results/h100.json

Times are medians over turns that alternate between ours and the peer's, so that both meet the same clock and heat.
"""

import argparse
import statistics
import traceback
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from results import merge
from torch.nn.attention import SDPBackend, sdpa_kernel

from lamella import kernels
from lamella.kernels.linear_attention import gated_delta_rule, short_convolution
from lamella.optim import StochasticAdamW

HEAD_START_CYCLES = 40_000_000
PACKED = [122, 1147, 41, 1229, 1147, 410]
normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def seconds(*functions, head_start, turns=5, calls=4):
    """With `head_start` the GPU waits until the host has issued all calls, so that only its own time counts."""
    times = [[] for _ in functions]
    for _ in range(turns):
        for function, found in zip(functions, times, strict=True):
            if head_start:
                torch.cuda._sleep(HEAD_START_CYCLES)
            function()  # compiles the first time, and afterwards keeps the GPU busy while the host gets ahead
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            for _ in range(calls):
                function()
            end.record()
            end.synchronize()
            found.append(start.elapsed_time(end) / calls / 1e3)
    return [statistics.median(found) for found in times]


def compare(work, unit, ours, peer_name, peer, peer_work=None, head_start=False):
    our_time, peer_time = seconds(ours, peer, head_start=head_start)
    return {"ours": work / our_time, "peer": (peer_work or work) / peer_time, "peer_name": peer_name, "unit": unit}


def both_ways(function, *inputs):
    inputs = [x.requires_grad_() for x in inputs]
    grad = torch.randn_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), inputs, grad)


def extra_gib(function):
    """The peak beyond the inputs, so with the gradients."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def against_copy(moved, function):
    source = normal(2**29)
    target = torch.empty_like(source)
    return compare(
        moved / 1e9,
        "GB/s",
        function,
        "device copy",
        lambda: target.copy_(source),
        2 * source.nbytes / 1e9,
        head_start=True,
    )


def loss():
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    hidden, weight = normal(16_384, 2048), normal(128_256, 2048) * 0.02
    targets = torch.randint(len(weight), (len(hidden),), device="cuda")
    liger = LigerFusedLinearCrossEntropyLoss(reduction="sum")
    ours = both_ways(lambda h, w: kernels.linear_cross_entropy(h, w, targets)[0], hidden, weight)
    peer = both_ways(lambda h, w: liger(w, h, targets), hidden, weight)
    row = compare(len(hidden), "tokens/s", ours, "Liger", peer)
    return row | {"extra_gib": extra_gib(ours), "peer_extra_gib": extra_gib(peer)}


def silu_mul():
    gate, up = normal(16_384, 8192), normal(16_384, 8192)
    # Two reads and a write forward, three reads and two writes backward.
    return against_copy(8 * gate.nbytes, both_ways(kernels.silu_mul, gate, up))


def stochastic_copy():
    source, target = normal(2**28, dtype=torch.float32), normal(2**28)
    return against_copy(source.nbytes + target.nbytes, lambda: kernels.copy_stochastic_(target, source, seed=0))


def adamw(layers, hidden, intermediate, kv, state_dtype=torch.bfloat16):
    """The parameters of a Llama's blocks and last norm."""
    attention = [(hidden, hidden), (kv, hidden), (kv, hidden), (hidden, hidden)]
    mlp = [(intermediate, hidden), (intermediate, hidden), (hidden, intermediate)]
    parameters = [normal(shape) for shape in [*attention, *mlp, (hidden,), (hidden,)] * layers + [(hidden,)]]
    for parameter in parameters:
        parameter.requires_grad_().grad = torch.randn_like(parameter)
    ours = StochasticAdamW(parameters, lr=1e-3, state_dtype=state_dtype)
    peer = torch.optim.AdamW(parameters, lr=1e-3, fused=True)
    # The weight and both moments are read and written, and the gradient is read. int8 has a scale for 32 elements.
    moved = (14 if state_dtype == torch.bfloat16 else 10.125) * sum(parameter.numel() for parameter in parameters)
    return compare(moved / 1e9, "GB/s", ours.step, "torch's fused AdamW", peer.step)


def attention(rows, length, head_dim, documents=None):
    """The kernel for packed rows: against cuDNN where a row is one document, else against PyTorch's varlen kernel."""
    from torch.nn.attention.varlen import varlen_attn

    qkv = [normal(rows, length, heads, head_dim) for heads in (32, 8, 8)]
    lengths = (documents or [length]) * rows
    positions = torch.cat([torch.arange(size) for size in lengths]).view(rows, length).cuda()
    starts = torch.tensor([0, *lengths]).cumsum(0).int().cuda()

    def varlen(*qkv):
        return varlen_attn(*(x.flatten(0, 1) for x in qkv), starts, starts, *[max(lengths)] * 2, window_size=(-1, 0))

    def cudnn(*qkv):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            heads_first = (x.transpose(1, 2) for x in qkv)
            return F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(1, 2)

    # Two products forward and five backward, over half of each document's square.
    work = 7 * 32 * head_dim * sum(size**2 for size in lengths) / 1e12
    name, peer = ("PyTorch varlen", varlen) if documents else ("cuDNN, unpacked", cudnn)
    return compare(
        work,
        "TFLOP/s",
        both_ways(lambda *x: kernels.attention(*x, positions), *qkv),
        name,
        both_ways(peer, *qkv),
        head_start=True,
    )


def model_attention(heads, kv_heads, head_dim, window=None, sinks=False, documents=None):
    """A layer at 4 × 4096, against compiled flex attention with the same mask. That gets sinks from its log-sum-exp."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    inputs = [normal(4, 4096, count, head_dim) for count in (heads, kv_heads, kv_heads)] + [normal(heads)] * sinks
    positions = torch.cat([torch.arange(size) for size in documents or [4096]]).cuda()
    seen = (positions + 1).clamp(max=window or 4096)
    mask = create_block_mask(lambda row, head, i, j: (j <= i) & (j > i - seen[i]), None, None, 4096, 4096)

    def ours(q, k, v, sink=None):
        return kernels.attention(q, k, v, positions[None] if documents else None, window, sinks=sink)

    @torch.compile
    def flex(q, k, v, sink=None):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out, lse = flex_attention(*heads_first, block_mask=mask, enable_gqa=True, return_lse=True)
        out = out if sink is None else (out * torch.sigmoid(lse - sink[:, None])[..., None]).to(out.dtype)
        return out.transpose(1, 2)

    work = 14 * 4 * heads * head_dim * seen.sum().item() / 1e12
    return compare(
        work, "TFLOP/s", both_ways(ours, *inputs), "flex attention", both_ways(flex, *inputs), head_start=True
    )


def delta_rule():
    """A layer of Qwen3.5-2B at 4 × 4096, against FLA, which first tunes its kernels for minutes."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    gates = torch.rand(2, 4, 4096, 16, device="cuda")
    inputs = [*(normal(4, 4096, 16, 128) for _ in range(3)), -gates[0], gates[1].bfloat16()]
    peer = both_ways(lambda *x: chunk_gated_delta_rule(*x, use_qk_l2norm_in_kernel=True)[0], *inputs)
    return compare(4 * 4096, "tokens/s", both_ways(gated_delta_rule, *inputs), "FLA", peer, head_start=True)


def convolution():
    x, weight = normal(4, 4096, 6144), normal(6144, 4)
    positions = torch.cat([torch.arange(size) for size in PACKED]).cuda()[None]
    # A read and a write forward, two reads and a write backward.
    return against_copy(5 * x.nbytes, both_ways(lambda *xw: short_convolution(*xw, None, positions, "silu"), x, weight))


def fp8_linear():
    x, weight = normal(8192, 4096), normal(28_672, 4096) * 0.02
    work = 6 * len(x) * weight.numel() / 1e12
    return compare(work, "TFLOP/s", both_ways(kernels.fp8_linear, x, weight), "bf16", both_ways(F.linear, x, weight))


CASES = {
    "loss": loss,
    "silu_mul": silu_mul,
    "stochastic-copy": stochastic_copy,
    "adamw": partial(adamw, 16, 2048, 8192, 512),
    "adamw-int8": partial(adamw, 16, 2048, 8192, 512, torch.int8),
    "adamw-106m": partial(adamw, 30, 576, 1536, 192),
    "attention-64": partial(attention, 8, 2048, 64),
    "attention-128": partial(attention, 2, 8192, 128),
    "packed-attention-64": partial(attention, 8, 2048, 64, [70, 1201, 250, 527]),
    "packed-attention-128": partial(attention, 2, 8192, 128, [3900, 50, 1111, 2500, 631]),
    "attention-gemma3": partial(model_attention, 4, 1, 256, window=512),
    "attention-qwen3.5": partial(model_attention, 8, 2, 256),
    "attention-gpt-oss": partial(model_attention, 64, 8, 64, window=128, sinks=True),
    "packed-attention-256": partial(model_attention, 20, 20, 256, documents=PACKED),
    "delta-rule": delta_rule,
    "convolution": convolution,
    "fp8_linear": fp8_linear,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--json", type=Path, help="a file of results to add these to")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"unknown case {', '.join(sorted(unknown))}; choose from {', '.join(CASES)}")
    if not torch.cuda.is_available():
        parser.error("the kernels are measured on a GPU, and there is none")

    failed = False
    print(f"{'case':22}{'ours':>11}{'peer':>11}{'':10}ratio")
    for case in arguments.cases or CASES:
        try:
            row = {"case": case, **CASES[case]()}
        except Exception:  # a peer that is missing should not cost the other cases
            traceback.print_exc()
            failed = True
            continue
        memory = f" (+{row['extra_gib']:.2f} GiB against +{row['peer_extra_gib']:.2f})" if "extra_gib" in row else ""
        rates = f"{row['ours']:11,.0f}{row['peer']:11,.0f} {row['unit']:9}"
        print(f"{case:22}{rates}{row['ours'] / row['peer']:.2f} × {row['peer_name']}{memory}", flush=True)
        if arguments.json:
            merge(arguments.json, [row])
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
