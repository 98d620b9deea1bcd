"""Grouped matmuls with quantized experts, which are dequantized a slice at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lamella.kernels.moe.permute import Routes, expert_runs, routes_type
from lamella.kernels.operators import autocast, operator, refuse_second_derivative
from lamella.kernels.quant.packed import FORMAT_OF_KEY, dequantized
from lamella.kernels.sizes import ceil_div
from lamella.spmd import rules, with_rule

# All of a layer's experts as floats would take gigabytes.
_SLICE_ELEMENTS = 1 << 27
_TILE, _ALIGNMENT = 128, 8


def slice_outputs(shape: Sequence[int]) -> int:
    """How many outputs of every expert are dequantized together, for a weight `[experts, outputs, inputs]`."""
    experts, outputs, inputs = shape
    slices = ceil_div(experts * outputs * inputs, _SLICE_ELEMENTS)
    return min(ceil_div(outputs, slices * _TILE) * _TILE, outputs)


def _rule(*, x: Tensor, weight: Tensor, routes: Routes) -> Any:
    return rules.einsum("_k,_nk,_->_n", x, weight, routes_type(routes), linear_in=(0,))


@with_rule(_rule)
def packed_grouped_linear(x: Tensor, weight: Tensor, routes: Routes, format: Any) -> Tensor:
    """`grouped_linear` for a weight in a packed format."""
    return _PackedGroupedLinear.apply(autocast(x).contiguous(), weight, routes.ends, routes.owners, format.key)


class _PackedGroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, owners: Tensor | None, key: str) -> Tensor:
        ctx.key = key
        ctx.save_for_backward(weight, ends, owners)
        return _packed_grouped_matmul(x, weight, ends, owners, key, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("grouped_linear")
        weight, ends, owners = ctx.saved_tensors
        return _packed_grouped_matmul(grad.contiguous(), weight, ends, owners, ctx.key, True), *[None] * 4


def _new_output(x: Tensor, weight: Tensor, ends: Tensor, owners: Tensor | None, key: str, backward: bool) -> Tensor:
    return x.new_empty(x.shape[0], FORMAT_OF_KEY[key].shape(weight)[1 + backward])


@operator(_new_output)
def _packed_grouped_matmul(
    x: Tensor, weight: Tensor, ends: Tensor, owners: Tensor | None, key: str, backward: bool
) -> Tensor:
    if owners is None:
        out = _new_output(x, weight, ends, owners, key, backward)
        for expert, rows in expert_runs(ends):
            if rows.stop > rows.start:
                dense = dequantized(weight[expert], key, x.dtype)
                torch.mm(x[rows], dense if backward else dense.T, out=out[rows])
        return out

    def multiply(rows: Tensor, part: Tensor) -> Tensor:
        from lamella.kernels.moe import grouped_triton

        dense = dequantized(part, key, x.dtype)
        width, padding = dense.shape[1 + backward], [-size % _ALIGNMENT for size in dense.shape[1:]]
        if any(padding):
            rows = torch.constant_pad_nd(rows, (0, padding[not backward]))
            dense = torch.constant_pad_nd(dense, (0, padding[1], 0, padding[0]))
        return grouped_triton.matmul(rows.contiguous(), dense, ends, owners, not backward)[:, :width].contiguous()

    step = slice_outputs(FORMAT_OF_KEY[key].shape(weight))
    if step == weight.shape[1]:
        return multiply(x, weight)
    if backward:
        first, *others = zip(x.split(step, 1), weight.split(step, 1), strict=True)
        out = multiply(*first)
        for rows, part in others:
            out += multiply(rows, part)
        return out
    out = _new_output(x, weight, ends, owners, key, backward)
    for place, part in zip(out.split(step, 1), weight.split(step, 1), strict=True):
        place.copy_(multiply(x, part))
    return out
