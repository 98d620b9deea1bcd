"""Linear layers that read one input, as one matmul. Their weights are joined anew in each pass, and never kept."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamella.kernels.operators import operator, refuse_second_derivative


def joined_linear(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], turns: int) -> Tensor:
    """The layers' outputs, which take `turns` turns, each with an equal share of its channels. Biases are optional."""
    out = _JoinedLinear.apply(x.reshape(-1, x.shape[-1]), _in_turns(biases, turns) if biases else None, turns, *weights)
    return out.view(*x.shape[:-1], out.shape[1])


def _in_turns(tensors: Sequence[Tensor], turns: int) -> Tensor:
    return torch.cat([each.unflatten(0, (turns, -1)) for each in tensors], 1).flatten(0, 1)


@operator(lambda beside, weights, turns: weights[0].new_empty(sum(map(len, weights)), weights[0].shape[1]))
def join_weights(beside: Tensor, weights: list[Tensor], turns: int) -> Tensor:
    """`beside` is not read. It stops the compiler from keeping the forward pass's copy for the backward pass."""
    return _in_turns(weights, turns)


class _JoinedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, turns: int, *weights: Tensor) -> Tensor:
        ctx.turns, ctx.for_x, ctx.for_bias = turns, x.requires_grad, bias is not None and bias.requires_grad
        ctx.save_for_backward(x if any(weight.requires_grad for weight in weights) else None, *weights)
        return F.linear(x, join_weights(x, list(weights), turns), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A joined linear layer")
        x, *weights = ctx.saved_tensors
        grad_weights: list[Tensor | None] = [None] * len(weights)
        if x is not None:
            shares = (grad.T @ x).unflatten(0, (ctx.turns, -1)).split([len(each) // ctx.turns for each in weights], 1)
            grad_weights = [share.clone(memory_format=torch.contiguous_format).flatten(0, 1) for share in shares]
        grad_x = grad @ join_weights(grad, weights, ctx.turns) if ctx.for_x else None
        return grad_x, grad.sum(0) if ctx.for_bias else None, None, *grad_weights
