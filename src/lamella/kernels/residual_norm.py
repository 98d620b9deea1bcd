"""An RMS norm where a branch leaves the residual stream, so that the two gradients meet inside its backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamella.kernels.backend import wants_triton
from lamella.kernels.operators import autocast_dtype, operator, refuse_second_derivative
from lamella.spmd import register_decomposition

# Narrower blocks are so quick that the host's time to launch the kernel counts for more. Wider rows spill registers.
MIN_WIDTH, MAX_WIDTH = 512, 8192


def can_fuse(x: Tensor, weight: Tensor) -> bool:
    fits = x.shape[-1:] == weight.shape and x.numel() > 0 and MIN_WIDTH <= len(weight) <= MAX_WIDTH
    return fits and x.dtype == weight.dtype and wants_triton(x) and autocast_dtype(x) == x.dtype


class ResidualNorm(torch.autograd.Function):
    """`x` and its norm. The forward pass is PyTorch's, which the compiler fuses with the sum that made `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        ctx.eps, ctx.for_weight = eps, weight.requires_grad
        ctx.save_for_backward(x, weight)
        return _unfused(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad_residual: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A decoder block")
        x, weight = ctx.saved_tensors
        gradients = residual_norm_backward(grad, grad_residual, x, weight, ctx.eps, 0.0, ctx.for_weight)
        return gradients[0], gradients[1] if ctx.for_weight else None, None


def _unfused(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return x.view_as(x), F.rms_norm(x, weight.shape, weight, eps)


register_decomposition(ResidualNorm, _unfused)


class Norm(torch.autograd.Function):
    """The norm alone, with a gain of `weight + offset`, for a block whose residual sums are someone else's code.

    In a compiled block, `fusion.py` moves those sums into the two operators.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        ctx.settings = eps, offset, weight.requires_grad
        ctx.save_for_backward(x, weight)
        return residual_norm(x, None, None, weight, eps, offset)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A block's norm")
        grad_x, *grad_weight = residual_norm_backward(grad, None, *ctx.saved_tensors, *ctx.settings)
        return grad_x, grad_weight[0] if grad_weight else None, None, None


def plain_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return (F.rms_norm(x.float(), weight.shape, None, eps) * (weight.float() + offset)).to(x.dtype)


register_decomposition(Norm, plain_norm)


@operator(lambda x, branch, _, weight, *rest: [x.new_empty(x.shape) for each in (branch, weight) if each is not None])
def residual_norm(
    x: Tensor, branch: Tensor | None, branch_weight: Tensor | None, weight: Tensor | None, eps: float, offset: float
) -> list[Tensor]:
    """`x + branch` if there is a branch, which `branch_weight` norms first. Then its norm, if there is a `weight`."""
    from lamella.kernels.residual_norm_triton import THROUGHPUT, forward

    return forward(x, branch, branch_weight, weight, eps, offset, THROUGHPUT)


@operator(lambda grad, _, x, weight, *rest: [each.new_empty(each.shape) for each in [x, weight][: 1 + rest[2]]])
def residual_norm_backward(
    grad: Tensor, grad_residual: Tensor | None, x: Tensor, weight: Tensor, eps: float, offset: float, for_weight: bool
) -> list[Tensor]:
    from lamella.kernels import residual_norm_triton

    grad, x, weight = (each.contiguous() for each in (grad, x, weight))
    grad_residual = None if grad_residual is None else grad_residual.contiguous()
    return residual_norm_triton.backward(grad_residual, grad, x, weight, eps, offset, for_weight)
