"""A whole SwiGLU feed-forward layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamella.errors import UserError
from lamella.kernels import spmd_rules
from lamella.kernels.backend import wants_triton
from lamella.kernels.gated import swiglu
from lamella.kernels.operators import autocast, check_floats, operator, refuse_second_derivative
from lamella.spmd import with_rule


@with_rule(spmd_rules.gated_mlp)
def gated_mlp(x: Tensor, gate_up_weight: Tensor, down_weight: Tensor) -> Tensor:
    """`F.linear(swiglu(F.linear(x, gate_up_weight)), down_weight)`.

    On a GPU the activation is not kept for the backward pass, and on Hopper it is made inside the products.
    """
    x, gate_up_weight, down_weight = autocast(x), autocast(gate_up_weight), autocast(down_weight)
    inputs = x.shape[-1] if x.ndim else 0
    if inputs == 0 or down_weight.ndim != 2 or gate_up_weight.shape != (2 * down_weight.shape[1], inputs):
        raise UserError(
            "gated_mlp needs x as [..., inputs], gate_up_weight as [2 * width, inputs] and down_weight as "
            f"[outputs, width], not {tuple(x.shape)}, {tuple(gate_up_weight.shape)} and {tuple(down_weight.shape)}."
        )
    check_floats("gated_mlp", x=x, gate_up_weight=gate_up_weight, down_weight=down_weight)
    if not wants_triton(x):
        return F.linear(swiglu(F.linear(x, gate_up_weight)), down_weight)
    out = GatedMlp.apply(x.reshape(-1, x.shape[-1]), gate_up_weight, down_weight)
    return out.view(*x.shape[:-1], down_weight.shape[0])


class GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_up_weight: Tensor, down_weight: Tensor) -> Tensor:
        out, gate_up = _gated_linears(x, gate_up_weight, down_weight)
        ctx.wanted = (x.requires_grad, gate_up_weight.requires_grad, down_weight.requires_grad)
        ctx.save_for_backward(gate_up_weight, down_weight, gate_up, *([x] if gate_up_weight.requires_grad else []))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("gated_mlp")
        for_x, for_gate_up, for_down = ctx.wanted
        gate_up_weight, down_weight, gate_up, *x = ctx.saved_tensors
        grad_gate_up, *grad_down = _gated_linears_backward(grad.contiguous(), down_weight, gate_up, for_down)
        return (
            grad_gate_up @ gate_up_weight if for_x else None,
            grad_gate_up.T @ x[0] if for_gate_up else None,
            grad_down[0] if for_down else None,
        )


@operator(lambda x, *weights: tuple(x.new_empty(x.shape[0], weight.shape[0]) for weight in reversed(weights)))
def _gated_linears(x: Tensor, gate_up_weight: Tensor, down_weight: Tensor) -> tuple[Tensor, Tensor]:
    from lamella.kernels import gated_triton, product_triton

    gate_up, activation = x.new_empty(len(x), len(gate_up_weight)), x.new_empty(len(x), down_weight.shape[1])
    if product_triton.accepts(x, gate_up_weight, activation):
        product_triton.gate_up(x, gate_up_weight, gate_up, activation)
    else:
        gated_triton.forward(torch.mm(x, gate_up_weight.T, out=gate_up), None, activation)
    return torch.mm(activation, down_weight.T, out=x.new_empty(len(x), len(down_weight))), gate_up


def _new_gradients(grad: Tensor, down_weight: Tensor, gate_up: Tensor, for_down: bool) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in ([gate_up, down_weight] if for_down else [gate_up])]


@operator(_new_gradients)
def _gated_linears_backward(grad: Tensor, down_weight: Tensor, gate_up: Tensor, for_down: bool) -> list[Tensor]:
    from lamella.kernels import gated_triton, product_triton

    gradients = _new_gradients(grad, down_weight, gate_up, for_down)
    shape = (len(grad), down_weight.shape[1])
    if product_triton.accepts(grad, down_weight):
        activation = grad.new_empty(shape) if for_down else None
        product_triton.down_gradient(grad, down_weight, gate_up, gradients[0], activation)
    else:
        scratch = torch.mm(grad, down_weight, out=grad.new_empty(shape))
        gated_triton.backward(scratch, gate_up, None, gradients[0])
        if for_down:
            gated_triton.forward(gate_up, None, activation := scratch)
    if for_down and activation is not None:
        torch.mm(grad.T, activation, out=gradients[1])
    return gradients
