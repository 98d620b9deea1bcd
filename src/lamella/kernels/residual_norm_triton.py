# mypy: allow-untyped-defs
"""RMS norms beside a residual connection. Each direction is one pass over the activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamella.kernels import backend
from lamella.kernels.partial_sums_triton import NARROW, add_partial_sums
from lamella.kernels.sizes import ceil_div, next_power_of_2

# Elements a step, and the steps over which a program sums the weight's gradient.
BLOCK, STEPS = 4096, 32
# Elements for a thread of the forward pass: to move the most bytes, and to finish a few rows soonest.
THROUGHPUT, LATENCY = 32, 8


@triton.jit
def _normed(row, gains, eps, offset, WIDTH: tl.constexpr):
    wide = row.to(tl.float32)
    return (wide * tl.rsqrt(tl.sum(wide * wide, 0) / WIDTH + eps) * (gains.to(tl.float32) + offset)).to(row.dtype)


@triton.jit
def add_and_norm_row(x, branch, branch_weight, weight, total, normed, eps, offset, WIDTH: tl.constexpr):
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    row = tl.load(x + at, inside, 0.0)
    gains = None if weight is None else tl.load(weight + column, inside, 0.0)
    if branch is not None:
        added = tl.load(branch + at, inside, 0.0)
        if branch_weight is not None:
            added = _normed(added, tl.load(branch_weight + column, inside, 0.0), eps, offset, WIDTH)
        row = (row.to(tl.float32) + added.to(tl.float32)).to(row.dtype)
        tl.store(total + at, row, inside)
    if weight is not None:
        tl.store(normed + at, _normed(row, gains, eps, offset, WIDTH), inside)


def forward(
    x: Tensor, branch: Tensor | None, branch_weight: Tensor | None, weight: Tensor | None, eps: float, offset: float,
    per_thread: int,
) -> list[Tensor]:  # fmt: skip
    """The sum if there is a `branch`, then its norm if there is a `weight`."""
    inputs = [None if each is None else each.contiguous() for each in (x, branch, branch_weight, weight)]
    outputs, width = [None if each is None else x.new_empty(x.shape) for each in (branch, weight)], x.shape[-1]
    warps = min(max(next_power_of_2(width) // (32 * per_thread), 1), 8)
    add_and_norm_row[(x.numel() // width,)](*inputs, *outputs, eps, offset, width, num_warps=warps)
    return [each for each in outputs if each is not None]


@triton.jit(do_not_specialize=["tokens"])
def residual_norm_backward(
    grad_residual, grad, x, weight, grad_x, weight_parts, tokens, eps, offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, STEPS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    gains = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32) + offset
    total = tl.zeros((ROWS, column.shape[0]), tl.float32)
    for step in tl.range(STEPS, num_stages=STAGES):
        row = (tl.program_id(0).to(tl.int64) * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        at, inside = row * WIDTH + column, (row < tokens) & (column < WIDTH)
        values = tl.load(x + at, inside, 0.0).to(tl.float32)
        slope = tl.load(grad + at, inside, 0.0).to(tl.float32)
        bypass = 0.0 if grad_residual is None else tl.load(grad_residual + at, inside, 0.0).to(tl.float32)
        inverse = tl.where(row < tokens, tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps), 0.0)
        normed = values * inverse
        along = tl.sum(slope * gains * normed, 1, keep_dims=True) / WIDTH
        tl.store(grad_x + at, bypass + (slope * gains - normed * along) * inverse, inside)
        total += slope * normed
    if weight_parts is not None:
        tl.store(weight_parts + tl.program_id(0).to(tl.int64) * WIDTH + column, tl.sum(total, 0), column < WIDTH)


def backward(
    grad_residual: Tensor | None, grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float, for_weight: bool
) -> list[Tensor]:
    width = len(weight)
    tokens, padded = x.numel() // width, next_power_of_2(width)
    rows, steps = max(1, BLOCK // padded), STEPS if for_weight else 1
    programs = ceil_div(tokens, rows * steps)
    # Each stage takes shared memory, of which other cards have less.
    stages = 3 if steps > 1 and x.itemsize == 2 and backend.is_hopper(x.device) else 1
    grad_x, parts = x.new_empty(x.shape), x.new_empty(programs, width, dtype=torch.float32) if for_weight else None
    residual_norm_backward[(programs,)](
        grad_residual, grad, x, weight, grad_x, parts, tokens, eps, offset, width, rows, steps, stages,
        num_warps=8 * max(1, padded // BLOCK),
    )  # fmt: skip
    return [grad_x] if parts is None else [grad_x, add_partial_sums(parts, weight.dtype, NARROW)]
