"""The fused dense MLP, for a layer whose gate and up are two weights, as transformers stores them."""

from typing import Any

import torch
from torch import Tensor

from lamella.kernels.linear.format import gated_linears, gated_linears_backward
from lamella.kernels.linear.joined import join_weights
from lamella.kernels.operators import refuse_second_derivative


def separate_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, gelu: bool) -> Tensor:
    """`down(act(gate(x)) * up(x))` in Triton, where `act` is SiLU, or with `gelu` the tanh form of GELU.

    Each pass interleaves the two weights anew, so it pays only if there are many more tokens than inputs.
    """
    out = _SeparateMlp.apply(x.reshape(-1, x.shape[-1]), gate, up, down, gelu)
    return out.view(*x.shape[:-1], out.shape[1])


class _SeparateMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, gelu: bool) -> Tensor:
        ctx.wanted, ctx.gelu = [x.requires_grad, gate.requires_grad or up.requires_grad, down.requires_grad], gelu
        out, gate_up = gated_linears(x, join_weights(x, [gate, up], len(gate)), down, True, gelu)
        ctx.save_for_backward(gate, up, down, gate_up, x if ctx.wanted[1] else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A fused MLP")
        (gate, up, down, gate_up, x), wanted = ctx.saved_tensors, ctx.wanted
        weight = join_weights(grad, [gate, up], len(gate))
        found = gated_linears_backward(grad.contiguous(), weight, down, gate_up, x, wanted, ctx.gelu)
        grad_x, grad_both, grad_down = (found[sum(wanted[:at])] if wanted[at] else None for at in range(3))
        grad_gate, grad_up = (None if grad_both is None else grad_both[at::2].contiguous() for at in range(2))
        return grad_x, grad_gate, grad_up, grad_down, None
