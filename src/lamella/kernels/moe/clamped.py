"""gpt-oss's activation, in one pass with its experts' biases and the router's weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lamella.kernels.operators import operator, refuse_second_derivative


@dataclass(frozen=True)
class ClampedSwiglu:
    """For rows in which gates and ups alternate."""

    alpha: float
    limit: float

    def __call__(self, wide: Tensor) -> Tensor:
        gate, up = wide[..., ::2].clamp(max=self.limit), wide[..., 1::2].clamp(-self.limit, self.limit)
        return gate * (self.alpha * gate).sigmoid() * (up + 1)

    def fused(self, wide: Tensor, biases: Tensor, scales: Tensor) -> Tensor:
        """`self(wide + biases) * scales`, where `biases` has a row for each tile of `wide` and `scales` is `[rows]`."""
        return _Fused.apply(wide.contiguous(), biases.float(), scales.float().contiguous(), self.alpha, self.limit)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wide: Tensor, biases: Tensor, scales: Tensor, alpha: float, limit: float) -> Tensor:
        ctx.settings = alpha, limit
        ctx.save_for_backward(wide, biases, scales)
        return _clamped_swiglu(wide, biases, scales, alpha, limit)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("An expert's activation")
        return *_clamped_swiglu_backward(grad.contiguous(), *ctx.saved_tensors, *ctx.settings), None, None


@operator(lambda wide, *rest: wide.new_empty(wide.shape[0], wide.shape[1] // 2))
def _clamped_swiglu(wide: Tensor, biases: Tensor, scales: Tensor, alpha: float, limit: float) -> Tensor:
    from lamella.kernels.moe import clamped_triton

    return clamped_triton.forward(wide, biases, scales, alpha, limit)


@operator(lambda grad, *rest: tuple(x.new_empty(x.shape) for x in rest[:3]))
def _clamped_swiglu_backward(
    grad: Tensor, wide: Tensor, biases: Tensor, scales: Tensor, alpha: float, limit: float
) -> tuple[Tensor, Tensor, Tensor]:
    from lamella.kernels.moe import clamped_triton

    return clamped_triton.backward(grad, wide, biases, scales, alpha, limit)
