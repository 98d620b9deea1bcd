# mypy: allow-untyped-defs
"""gpt-oss's activation. A program takes a run of columns down one tile of rows, which have one bias."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamella.kernels.moe.permute import TILE_ROWS
from lamella.kernels.sizes import ceil_div

TILE, ROWS, COLUMNS = tl.constexpr(TILE_ROWS), tl.constexpr(16), tl.constexpr(64)


@triton.jit
def _columns(biases, WIDTH: tl.constexpr):
    """This program's columns of the result and of the pairs, and the pairs' bias."""
    narrow = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    pairs = tl.program_id(1) * 2 * COLUMNS + tl.arange(0, 2 * COLUMNS)[None, :]
    return narrow, pairs, tl.load(biases + tl.program_id(0).to(tl.int64) * 2 * WIDTH + pairs, pairs < 2 * WIDTH, 0.0)


@triton.jit
def _clamped(wide, row, pairs, bias, limit, WIDTH: tl.constexpr):
    """The gates, the ups, and where each is cut off. A NaN is passed on."""
    values = tl.load(wide + row * 2 * WIDTH + pairs, pairs < 2 * WIDTH, 0.0).to(tl.float32) + bias
    gate, up = values.reshape(ROWS, COLUMNS, 2).split()
    gate_cut, up_cut = gate > limit, tl.abs(up) > limit
    return tl.where(gate_cut, limit, gate), tl.where(up_cut, tl.where(up > 0, limit, -limit), up), gate_cut, up_cut


@triton.jit
def clamped_swiglu(wide, biases, scales, out, alpha, limit, WIDTH: tl.constexpr):
    narrow, pairs, bias = _columns(biases, WIDTH)
    for first in range(0, TILE, ROWS):
        row = tl.program_id(0).to(tl.int64) * TILE + first + tl.arange(0, ROWS)[:, None]
        gate, up, _, _ = _clamped(wide, row, pairs, bias, limit, WIDTH)
        activation = gate * tl.sigmoid(alpha * gate) * (up + 1)
        tl.store(out + row * WIDTH + narrow, activation * tl.load(scales + row), narrow < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def clamped_swiglu_backward(
    grad, wide, biases, scales, grad_wide, grad_biases, grad_scales, rows, alpha, limit, WIDTH: tl.constexpr
):
    narrow, pairs, bias = _columns(biases, WIDTH)
    total = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
    for first in range(0, TILE, ROWS):
        row = tl.program_id(0).to(tl.int64) * TILE + first + tl.arange(0, ROWS)[:, None]
        slope, scale = tl.load(grad + row * WIDTH + narrow, narrow < WIDTH, 0.0).to(tl.float32), tl.load(scales + row)
        gate, up, gate_cut, up_cut = _clamped(wide, row, pairs, bias, limit, WIDTH)
        sigmoid = tl.sigmoid(alpha * gate)
        gated = gate * sigmoid
        grad_scale = tl.sum(slope * gated * (up + 1), 1, keep_dims=True)
        tl.store(grad_scales + tl.program_id(1).to(tl.int64) * rows + row, grad_scale)
        grad_gate = tl.where(gate_cut, 0.0, slope * scale * (up + 1) * (sigmoid + alpha * gated * (1 - sigmoid)))
        both = tl.interleave(grad_gate, tl.where(up_cut, 0.0, slope * scale * gated))
        tl.store(grad_wide + row * 2 * WIDTH + pairs, both, pairs < 2 * WIDTH)
        total += both
    at = tl.program_id(0).to(tl.int64) * 2 * WIDTH + pairs
    tl.store(grad_biases + at, tl.sum(total, 0, keep_dims=True), pairs < 2 * WIDTH)


def forward(wide: Tensor, biases: Tensor, scales: Tensor, alpha: float, limit: float) -> Tensor:
    width = wide.shape[1] // 2
    out = wide.new_empty(len(wide), width)
    clamped_swiglu[len(biases), ceil_div(width, COLUMNS.value)](wide, biases, scales, out, alpha, limit, width)
    return out


def backward(
    grad: Tensor, wide: Tensor, biases: Tensor, scales: Tensor, alpha: float, limit: float
) -> tuple[Tensor, Tensor, Tensor]:
    (rows, width), grad_wide, grad_biases = grad.shape, torch.empty_like(wide), torch.empty_like(biases)
    parts = scales.new_empty(ceil_div(width, COLUMNS.value), rows)
    clamped_swiglu_backward[len(biases), len(parts)](
        grad, wide, biases, scales, grad_wide, grad_biases, parts, rows, alpha, limit, width
    )
    return grad_wide, grad_biases, parts.sum(0)
