"""Routed experts with their three matmuls in fp8. Each expert's part of an operand has a scale of its own.

A scale is a power of two, so the rounding does not depend on it unless a value underflows. That lets the kernels guess
it from a sample, where the reference finds the true peak.
"""

from typing import Any

import torch
from torch import Tensor

from lamella.kernels.moe.format import Gating
from lamella.kernels.moe.permute import TILE_ROWS, Routes, expert_runs
from lamella.kernels.operators import full_precision, operator, refuse_second_derivative
from lamella.kernels.quant.fp8_operands import EXPERT_PEAK, GRADIENTS, SMALLEST_SCALE, VALUES, Operand, round_down_
from lamella.kernels.sizes import ceil_div


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """One expert's operand, as fp8 holds it. Like the kernels, it rounds by way of bf16."""
    if not x.numel():
        return x.float()
    scale = (round_down_(x.abs().max().float()) / EXPERT_PEAK[dtype]).clamp(min=SMALLEST_SCALE)
    return (x.bfloat16().float() / scale).to(dtype).float() * scale


class Fp8GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, owners: Tensor | None, by_output: bool) -> Tensor:
        ctx.for_x, ctx.by_output = x.requires_grad, by_output
        ctx.save_for_backward(x if weight.requires_grad else None, weight, ends, owners)
        return _fp8_grouped_matmul(x, weight, ends, owners, by_output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("grouped_linear")
        x, weight, ends, owners = ctx.saved_tensors
        gradients = _fp8_grouped_backward(grad.contiguous(), x, weight, ends, owners, ctx.by_output, ctx.for_x)
        return gradients[0] if ctx.for_x else None, None if x is None else gradients[-1], None, None, None


def _new_output(x: Tensor, weight: Tensor, ends: Tensor, owners: Tensor | None, by_output: bool) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1 if by_output else 2])


@operator(_new_output)
def _fp8_grouped_matmul(x: Tensor, weight: Tensor, ends: Tensor, owners: Tensor | None, by_output: bool) -> Tensor:
    if owners is not None:
        from lamella.kernels.quant.fp8_experts_triton import matmul
        from lamella.kernels.quant.fp8_tiles_triton import cast_rows

        return matmul(cast_rows(x, None, ends, owners, VALUES, straight=True), weight, ends, owners, by_output)
    out = _new_output(x, weight, ends, owners, by_output)
    with full_precision(x):
        for expert, rows in expert_runs(ends):
            own = _rounded(weight[expert], VALUES)
            out[rows] = _rounded(x[rows], VALUES) @ (own.T if by_output else own)
    return out


def _new_gradients(
    grad: Tensor, x: Tensor | None, weight: Tensor, ends: Tensor, owners: Tensor | None, by_output: bool, for_x: bool
) -> list[Tensor]:
    grad_x = [_new_output(grad, weight, ends, owners, not by_output)] if for_x else []
    return grad_x + ([] if x is None else [weight.new_empty(weight.shape)])


@operator(_new_gradients)
def _fp8_grouped_backward(
    grad: Tensor, x: Tensor | None, weight: Tensor, ends: Tensor, owners: Tensor | None, by_output: bool, for_x: bool
) -> list[Tensor]:
    """The gradient of the input if `for_x`, and that of the weight if `x` is given."""
    if owners is not None:
        from lamella.kernels.quant.fp8_experts_triton import matmul, weight_gradient
        from lamella.kernels.quant.fp8_tiles_triton import cast_rows

        grad8 = cast_rows(grad, None, ends, owners, GRADIENTS, straight=for_x, transposed=x is not None)
        gradients = [matmul(grad8, weight, ends, owners, not by_output)] if for_x else []
        if x is not None:
            x8 = cast_rows(x, None, ends, owners, VALUES, transposed=True)
            gradients.append(weight_gradient(grad8, x8, ends, weight, by_output))
        return gradients
    gradients = _new_gradients(grad, x, weight, ends, owners, by_output, for_x)
    with full_precision(grad):
        for expert, rows in expert_runs(ends):
            slope = _rounded(grad[rows], GRADIENTS)
            if for_x:
                own = _rounded(weight[expert], VALUES)
                gradients[0][rows] = slope @ (own if by_output else own.T)
            if x is not None:
                outer = slope.T @ _rounded(x[rows], VALUES)
                gradients[-1][expert] = outer if by_output else outer.T
    return gradients


def fp8_mixture(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    biases: Tensor | None,
    scales: Tensor,
    routes: Routes,
    gating: Gating,
    by_output: bool,
) -> Tensor:
    """Tokens are copied to their experts as they are cast, and the activation only ever exists in fp8."""
    numbers = torch.arange(1, len(x) + 1, dtype=torch.int32, device=x.device)
    sources = routes.arrange(numbers[:, None].expand_as(routes.slots)) - 1
    routing = sources, routes.slots, routes.ends, routes.owners
    trains = torch.is_grad_enabled() and down.requires_grad
    return _Mixture.apply(x, gate_up, down, biases, scales, *routing, gating.halves, gating.clamp, by_output, trains)


class _Mixture(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate_up: Tensor, down: Tensor, biases: Tensor | None, scales: Tensor,
        sources: Tensor, slots: Tensor, ends: Tensor, owners: Tensor,
        halves: bool, clamp: tuple[float, ...], by_output: bool, trains: bool,
    ) -> Tensor:  # fmt: skip
        ctx.settings = halves, list(clamp), by_output
        ctx.wanted = x.requires_grad, gate_up.requires_grad, trains, biases is not None, True
        pairs, activation_scales, activation, *transposed = _fp8_grouped_gate_up(
            x, gate_up, biases, scales, sources, ends, owners, halves, list(clamp), by_output, trains
        )
        kept = [activation_scales, *transposed] if trains else []
        inputs = x if gate_up.requires_grad else None, gate_up, down, biases, scales
        ctx.save_for_backward(*inputs, pairs, sources, slots, ends, owners, *kept)
        return _fp8_grouped_down(x, activation_scales, activation, down, slots, ends, owners, by_output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("grouped_mlp")
        saved = ctx.saved_tensors
        arguments: Any = *saved[:10], list(saved[10:]), *ctx.settings, ctx.wanted[0]
        gradients = iter(_fp8_mixture_backward(grad.contiguous(), *arguments))
        return *[next(gradients) if is_wanted else None for is_wanted in ctx.wanted], *[None] * 8


def _new_activation(x: Tensor, weight: Tensor, biases: Tensor | None, scales: Tensor, *rest: Any) -> list[Tensor]:
    *_, by_output, for_down = rest
    rows, width = scales.shape[0], weight.shape[1 if by_output else 2] // 2
    shapes = [(ceil_div(width, TILE_ROWS), rows, TILE_ROWS)] + [(rows // TILE_ROWS, width, TILE_ROWS)] * for_down
    tiles = [x.new_empty(shape, dtype=VALUES) for shape in shapes]
    return [x.new_empty(rows, 2 * width), scales.new_empty(2, weight.shape[0]), *tiles]


@operator(_new_activation)
def _fp8_grouped_gate_up(
    x: Tensor, weight: Tensor, biases: Tensor | None, scales: Tensor, sources: Tensor, ends: Tensor, owners: Tensor,
    halves: bool, clamp: list[float], by_output: bool, for_down: bool,
) -> list[Tensor]:  # fmt: skip
    """The matmul, in pairs of a gate and its up; then the activation's scales, its tiles, and its transpose's."""
    from lamella.kernels.quant.fp8_experts_triton import matmul
    from lamella.kernels.quant.fp8_tiles_triton import cast_activation, cast_rows

    pairs = matmul(cast_rows(x, sources, ends, owners, VALUES, straight=True), weight, ends, owners, by_output, halves)
    activation = cast_activation(pairs, biases, scales, clamp, ends, owners, transposed=for_down)
    return [pairs, activation.scale, activation.straight, *[activation.transposed] * for_down]


# Apart from the first half, so that a recomputed block need not run it.
@operator(lambda like, *rest: like.new_empty(like.shape))
def _fp8_grouped_down(
    like: Tensor, scales: Tensor, activation: Tensor, weight: Tensor, slots: Tensor, ends: Tensor, owners: Tensor,
    by_output: bool,
) -> Tensor:  # fmt: skip
    from lamella.kernels.moe import permute_triton
    from lamella.kernels.quant.fp8_experts_triton import matmul

    rows = matmul(Operand(scales, activation), weight, ends, owners, by_output)
    permute_triton.combine(rows, slots, out := like.new_empty(like.shape))
    return out


def _new_mixture_gradients(
    grad: Tensor, x: Tensor | None, gate_up: Tensor, down: Tensor, biases: Tensor | None, scales: Tensor, *rest: Any
) -> list[Tensor]:
    *_, activation, _, _, _, for_x = rest
    likes = [grad if for_x else None, None if x is None else gate_up, down if activation else None, biases, scales]
    return [like.new_empty(like.shape) for like in likes if like is not None]


# One operator, so that no compiler moves a cast to the forward pass and keeps its result.
@operator(_new_mixture_gradients)
def _fp8_mixture_backward(
    grad: Tensor, x: Tensor | None, gate_up: Tensor, down: Tensor, biases: Tensor | None, scales: Tensor,
    pairs: Tensor, sources: Tensor, slots: Tensor, ends: Tensor, owners: Tensor, activation: list[Tensor],
    halves: bool, clamp: list[float], by_output: bool, for_x: bool,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the input, the two weights, `biases` and `scales`. A weight's is made if its input is given."""
    from lamella.kernels.moe import permute_triton
    from lamella.kernels.quant.fp8_experts_triton import matmul, weight_gradient
    from lamella.kernels.quant.fp8_tiles_triton import cast_pair_gradients, cast_rows

    # Each step lets go of what it has used: `Fp8.mixture_bytes` counts on that.
    gradients = []
    grad8 = cast_rows(grad, sources, ends, owners, GRADIENTS, straight=True, transposed=bool(activation))
    if activation:
        gradients.append(weight_gradient(grad8, Operand(activation[0], None, activation[1]), ends, down, by_output))
        grad8 = grad8._replace(transposed=None)
    grad_activation = matmul(grad8, down, ends, owners, not by_output)
    del grad8
    grad8, *small = cast_pair_gradients(
        grad_activation, pairs, biases, scales, clamp, ends, owners, halves, straight=for_x, transposed=x is not None
    )
    del grad_activation
    if x is not None:
        x8 = cast_rows(x, sources, ends, owners, VALUES, transposed=True)
        gradients.insert(0, weight_gradient(grad8, x8, ends, gate_up, by_output))
        grad8 = grad8._replace(transposed=None)
        del x8
    if for_x:
        rows = matmul(grad8, gate_up, ends, owners, not by_output, halves)
        del grad8
        gradients.insert(0, grad.new_empty(grad.shape))
        permute_triton.combine(rows, slots, gradients[0])
    return gradients + small
