"""Matmuls in which each run of rows has its own expert's weight."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamella.errors import UserError
from lamella.kernels import backend
from lamella.kernels.linear.format import DENSE, WeightFormat
from lamella.kernels.linear.projection import Projection
from lamella.kernels.mlp.gated import swiglu
from lamella.kernels.moe.clamped import ClampedSwiglu
from lamella.kernels.moe.format import Gating, GroupedFormat
from lamella.kernels.moe.packed import packed_grouped_linear
from lamella.kernels.moe.permute import TILE_ROWS, Routes, combine, expert_runs, permute, routes_type
from lamella.kernels.operators import autocast, operator, refuse_second_derivative, widen
from lamella.spmd import is_type_checking, rules, with_rule

# The kernels read rows that start on multiples of 16 bytes.
_ALIGNMENT = 8


def _linear_rule(*, x: Tensor, weight: Tensor, routes: Routes, format: WeightFormat) -> Any:
    linear_in = () if format.rounds_inputs else (0, 1)
    return rules.einsum("_k,_nk,_->_n", x, weight, routes_type(routes), linear_in=linear_in)


@with_rule(_linear_rule)
def grouped_linear(x: Tensor, weight: Tensor, routes: Routes, format: WeightFormat = DENSE) -> Tensor:
    """`F.linear` of each expert's rows of `x` with its slice of `weight`, `[experts, outputs, inputs]`.

    With tiled routes the kernels run, and the host does not wait. With others, a loop over the experts does.
    """
    x, weight = autocast(x), autocast(weight)
    _require_fit(x.shape, x.dtype, weight, routes)
    if routes.owners is None:
        return _linear(x, weight, routes, format, True)
    outputs, inputs = weight.shape[1:]
    if _padding(inputs, format) or _padding(outputs, format):
        x = torch.constant_pad_nd(x, (0, _padding(inputs, format)))
        weight = torch.constant_pad_nd(weight, (0, _padding(inputs, format), 0, _padding(outputs, format)))
    by_output = _lies_by_output(weight)
    return _linear(x.contiguous(), _as_stored(weight, by_output), routes, format, by_output)[:, :outputs]


def _padding(size: int, format: WeightFormat) -> int:
    """Below the format's alignment, part of an fp8 word is a constant, and ptxas 12.8 leaves garbage there."""
    return max(-size % _ALIGNMENT, format.alignment - size)


def _lies_by_output(weight: Tensor) -> bool:
    """A transposed view, as gpt-oss's weights are, is read as it lies."""
    return weight.is_contiguous() or not weight.mT.is_contiguous()


def _as_stored(weight: Tensor, by_output: bool) -> Tensor:
    return (weight if by_output else weight.mT).contiguous()


def _linear(x: Tensor, weight: Tensor, routes: Routes, format: WeightFormat, by_output: bool) -> Tensor:
    if isinstance(format, GroupedFormat):
        return format.grouped_linear(x, weight, routes, by_output)
    return GroupedLinear.apply(x, weight, routes.ends, routes.owners, format, by_output)


def _mlp_rule(*, x: Tensor, gate_up: Tensor, down: Tensor, scales: Tensor, routes: Routes) -> Any:
    # Gates and ups alternate, so the experts' width can be cut.
    activation = rules.einsum("__,_f_,_,_->_f", x, gate_up, scales, routes_type(routes))
    return rules.einsum("_f,_df->_d", activation, down, linear_in=(1,))


@with_rule(_mlp_rule)
def grouped_mlp(x: Tensor, gate_up: Tensor, down: Tensor, scales: Tensor, routes: Routes) -> Tensor:
    """Each expert's SwiGLU layer on its rows, times `scales` `[rows]`.

    The scale is applied to the narrow activation, so the backward pass does not need the wide output.
    """
    return _swiglu_mlp(x, gate_up, down, scales, routes, swiglu)


def swiglu_of_halves(wide: Tensor) -> Tensor:
    """SwiGLU where all gates come before all ups, as in transformers' experts."""
    gate, up = wide.chunk(2, -1)
    return F.silu(gate) * up


def _swiglu_mlp(
    x: Tensor, gate_up: Tensor, down: Tensor, scales: Tensor, routes: Routes, activation: Callable[[Tensor], Tensor]
) -> Tensor:
    x, gate_up, down = autocast(x), autocast(gate_up), autocast(down)
    _require_fit(x.shape, x.dtype, gate_up, routes)
    _require_fit((routes.rows, gate_up.shape[1] // 2), x.dtype, down, routes)
    if routes.owners is None or any(size % _ALIGNMENT for size in (x.shape[1], *down.shape[1:])):
        return _unfused_mlp(x, Projection.plain(gate_up), Projection.plain(down), scales, routes, activation, None)
    operands = (operand.contiguous() for operand in (x, gate_up, down, scales.float()))
    return GroupedMlp.apply(*operands, routes.ends, routes.owners, activation is swiglu_of_halves)


def expert_mlp(
    x: Tensor,
    up: Projection,
    down: Projection,
    scales: Tensor,
    routes: Routes,
    activation: Callable[[Tensor], Tensor] | None = None,
    up_bias: Tensor | None = None,
) -> Tensor:
    """`grouped_mlp` for weights of any format, with or without adapters, and with any `activation`."""
    if up_bias is None and up.is_plain and down.is_plain:
        if activation is None:
            return grouped_mlp(x, up.weight, down.weight, scales, routes)
        if activation is swiglu_of_halves and not is_type_checking():
            return _swiglu_mlp(x, up.weight, down.weight, scales, routes, activation)
    return _unfused_mlp(x, up, down, scales, routes, swiglu if activation is None else activation, up_bias)


def mix_experts(
    x: Tensor,
    up: Projection,
    down: Projection,
    scales: Tensor,
    routes: Routes,
    activation: Callable[[Tensor], Tensor] | None = None,
    up_bias: Tensor | None = None,
) -> Tensor:
    """`expert_mlp` between `permute` and `combine`: from `[tokens, hidden]` to the same."""
    format = up.format
    if isinstance(format, GroupedFormat) and routes.owners is not None and not is_type_checking():
        gating = fused_gating(up, down, activation, up_bias)
        if gating is not None:
            x, by_output = autocast(x), _lies_by_output(up.weight)
            _require_fit((routes.rows, x.shape[1]), x.dtype, gate_up := autocast(up.weight), routes)
            weights = _as_stored(gate_up, by_output), _as_stored(autocast(down.weight), by_output)
            biases = None if up_bias is None else _bias_of_tiles(up_bias, routes)
            return format.mixture(x.contiguous(), *weights, biases, scales.float(), routes, gating, by_output)
    return combine(expert_mlp(permute(x, routes), up, down, scales, routes, activation, up_bias), routes)


def fused_gating(
    up: Projection, down: Projection, activation: Callable[[Tensor], Tensor] | None, up_bias: Tensor | None
) -> Gating | None:
    """The activation as a `GroupedFormat` takes it, if these can run as its `mixture`."""
    if up.a is not None or down.a is not None or up.format.name != down.format.name:
        return None
    if any(_padding(size, down.format) for size in down.weight.shape[1:]):
        return None
    if isinstance(activation, ClampedSwiglu):
        return Gating(False, (activation.alpha, activation.limit))
    if activation is swiglu_of_halves and up_bias is None and _lies_by_output(up.weight):
        return Gating(True, ())
    return Gating(False, ()) if activation is None else None


def _unfused_mlp(
    x: Tensor,
    up: Projection,
    down: Projection,
    scales: Tensor,
    routes: Routes,
    activation: Callable[[Tensor], Tensor],
    up_bias: Tensor | None,
) -> Tensor:
    """The compiler makes one kernel of the bias `[experts, outputs]`, the activation and the scales.

    gpt-oss has a kernel of its own, since the compiler's reads its alternating columns one at a time.
    """
    wide = _project(x, up, routes)
    if up_bias is not None:
        biases = _bias_of_tiles(up_bias, routes)
        if isinstance(activation, ClampedSwiglu) and routes.owners is not None and not is_type_checking():
            return _project(activation.fused(wide, biases, scales), down, routes)
        tile = 1 if routes.owners is None else TILE_ROWS
        wide = (wide.unflatten(0, (len(biases), tile)) + biases[:, None]).flatten(0, 1).to(wide.dtype)
    return _project((activation(wide) * scales[:, None]).to(x.dtype), down, routes)


def _bias_of_tiles(bias: Tensor, routes: Routes) -> Tensor:
    """Or of rows, if there are no tiles. By tiles, the bias's gradient is mostly a plain sum, and in fp32."""
    owners = routes.owners
    if owners is None:
        owners = (torch.arange(routes.rows, device=bias.device)[:, None] >= routes.ends).sum(1)
    # The undefined rows after the last expert's get a bias of their own, whose gradient is dropped.
    return F.pad(widen(bias), (0, 0, 0, 1)).index_select(0, owners)


def _project(x: Tensor, layer: Projection, routes: Routes) -> Tensor:
    y = (packed_grouped_linear if layer.format.packed else grouped_linear)(x, layer.weight, routes, layer.format)
    return y if layer.a is None else y + grouped_linear(grouped_linear(x, layer.a, routes), layer.b, routes)


def _require_fit(shape: tuple[int, ...], dtype: torch.dtype, weight: Tensor, routes: Routes) -> None:
    fits = weight.ndim == 3 and len(weight) == len(routes.ends) and tuple(shape) == (routes.rows, weight.shape[2])
    if not fits or dtype != weight.dtype:
        raise UserError(
            f"A grouped matmul over these routes needs [{routes.rows}, inputs] and [{len(routes.ends)}, outputs, "
            f"inputs] of one dtype, not {list(shape)} {dtype} and {list(weight.shape)} {weight.dtype}."
        )


class GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, owners: Tensor | None, format: WeightFormat, by_output: bool
    ) -> Tensor:
        ctx.wanted, ctx.format, ctx.by_output = (x.requires_grad, weight.requires_grad), format, by_output
        ctx.save_for_backward(x if weight.requires_grad else None, weight, ends, owners)
        return _grouped_matmul(x, format.dequantize(weight, x.dtype), ends, owners, by_output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("grouped_linear")
        x, weight, ends, owners = ctx.saved_tensors
        grad, weight = grad.contiguous(), ctx.format.dequantize(weight, grad.dtype)
        grad_x = _grouped_matmul(grad, weight, ends, owners, not ctx.by_output) if ctx.wanted[0] else None
        left, right = (grad, x) if ctx.by_output else (x, grad)
        grad_weight = _grouped_outer(left, right, ends, owners is not None) if ctx.wanted[1] else None
        return grad_x, grad_weight, None, None, None, None


class GroupedMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor, scales: Tensor, ends: Tensor, owners: Tensor, halves: bool
    ) -> Tensor:
        pairs, activation = _grouped_gate_up(x, gate_up, scales, ends, owners, halves)
        ctx.wanted, ctx.halves = (x.requires_grad, gate_up.requires_grad, down.requires_grad), halves
        inputs = (x if gate_up.requires_grad else None, activation if down.requires_grad else None)
        ctx.save_for_backward(*inputs, gate_up, down, pairs, scales, ends, owners)
        return _grouped_matmul(activation, down, ends, owners, True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("grouped_mlp")
        x, activation, gate_up, down, pairs, scales, ends, owners = ctx.saved_tensors
        grad = grad.contiguous()
        grad_down = _grouped_outer(grad, activation, ends, True) if ctx.wanted[2] else None
        grad_pairs, grad_scales = _grouped_down_gradient(grad, down, pairs, scales, ends, owners, ctx.halves)
        grad_gate_up = _grouped_outer(grad_pairs, x, ends, True) if ctx.wanted[1] else None
        grad_x = _grouped_matmul(grad_pairs, gate_up, ends, owners, False) if ctx.wanted[0] else None
        return grad_x, grad_gate_up, grad_down, grad_scales, None, None, None


def _kernels(*operands: Tensor) -> Any:
    if backend.suits_hopper_matmul(*operands) and backend.has_gluon(operands[0].device):
        from lamella.kernels.moe import grouped_gluon

        return grouped_gluon
    from lamella.kernels.moe import grouped_triton

    return grouped_triton


def _new_matmul(x: Tensor, weight: Tensor, ends: Tensor, owners: Tensor | None, transposed: bool) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1 if transposed else 2])


@operator(_new_matmul)
def _grouped_matmul(x: Tensor, weight: Tensor, ends: Tensor, owners: Tensor | None, transposed: bool) -> Tensor:
    if owners is not None:
        return _kernels(x, weight).matmul(x, weight, ends, owners, transposed)
    out = _new_matmul(x, weight, ends, owners, transposed)
    for expert, rows in expert_runs(ends):
        torch.mm(x[rows], weight[expert].T if transposed else weight[expert], out=out[rows])
    return out


def _new_outer(left: Tensor, right: Tensor, ends: Tensor, tiled: bool) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


@operator(_new_outer)
def _grouped_outer(left: Tensor, right: Tensor, ends: Tensor, tiled: bool) -> Tensor:
    """Each expert's `left.T @ right`. One without tokens has a tile of zeros or an empty matmul, so gets zeros."""
    if tiled:
        return _kernels(left, right).outer(left, right, ends)
    out = _new_outer(left, right, ends, tiled)
    for expert, rows in expert_runs(ends):
        torch.mm(left[rows].T, right[rows], out=out[expert])
    return out


@operator(lambda x, weight, *rest: tuple(x.new_empty(x.shape[0], weight.shape[1] // parts) for parts in (1, 2)))
def _grouped_gate_up(
    x: Tensor, weight: Tensor, scales: Tensor, ends: Tensor, owners: Tensor, halves: bool
) -> tuple[Tensor, Tensor]:
    return _kernels(x, weight).gate_up(x, weight, scales, ends, owners, halves)


@operator(lambda grad, weight, pairs, scales, *rest: (pairs.new_empty(pairs.shape), scales.new_empty(scales.shape)))
def _grouped_down_gradient(
    grad: Tensor, weight: Tensor, pairs: Tensor, scales: Tensor, ends: Tensor, owners: Tensor, halves: bool
) -> tuple[Tensor, Tensor]:
    return _kernels(grad, weight).down_gradient(grad, weight, pairs, scales, ends, owners, halves)
