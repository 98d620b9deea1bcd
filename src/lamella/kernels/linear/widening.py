"""Matmuls of 16-bit operands whose result stays in fp32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamella.kernels.backend import wants_triton
from lamella.kernels.operators import full_precision, operator, refuse_second_derivative, widen
from lamella.spmd import is_type_checking


def add_matmul(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """`total + a @ b` in fp32 at least, in place."""
    if not a.is_cuda or a.itemsize > 2:
        return widen(a) @ widen(b) if total is None else total.addmm_(widen(a), widen(b))
    if total is None:
        return torch.mm(a, b, out_dtype=torch.float32)
    return torch.addmm(total, a, b, out_dtype=torch.float32, out=total)


def wide_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` of two matrices in fp32. Tensor cores sum in fp32 anyway, so on a GPU neither is copied."""
    if x.dtype == weight.dtype == torch.bfloat16 and wants_triton(x) and not is_type_checking():
        return _WideLinear.apply(x, weight)
    with full_precision(x):
        return F.linear(widen(x), widen(weight))


class _WideLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.wanted = x.requires_grad, weight.requires_grad
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _wide_linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A router")
        x, weight = ctx.saved_tensors
        grad = grad.to(weight.dtype)
        return grad @ weight if ctx.wanted[0] else None, grad.T @ x if ctx.wanted[1] else None


@operator(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32))
def _wide_linear(x: Tensor, weight: Tensor) -> Tensor:
    with full_precision(x):
        return add_matmul(None, x, weight.T)
