"""The operands of fp8 matmuls, and the matmuls themselves."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lamella.kernels.backend import wants_triton

# Gradients trade a bit of precision for range.
VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
# What every side of an fp8 matmul has to be a multiple of.
ALIGNMENT = 16
# An expert's peak is scaled to between this and its double. The room above is for what a sample does not show.
EXPERT_PEAK = {VALUES: 2.0**6, GRADIENTS: 2.0**9}
SMALLEST_PEAK, SMALLEST_SCALE = 1e-30, 2.0**-100


class Operand(NamedTuple):
    """A matrix over its scale, and its transpose, padded with zeros. fp8 matmuls sum along rows only."""

    scale: Tensor
    straight: Any = None
    transposed: Any = None

    def turned(self) -> "Operand":
        return Operand(self.scale, self.transposed, self.straight)


def new_operand(scale: Tensor, shape: Any, dtype: torch.dtype, *, straight: bool, transposed: bool) -> Operand:
    padded = (shape[0] + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    return Operand(
        scale,
        scale.new_empty(shape, dtype=dtype) if straight else None,
        scale.new_empty(shape[1], padded, dtype=dtype) if transposed else None,
    )


def new_peak(x: Tensor) -> Tensor:
    return x.new_full((), SMALLEST_PEAK, dtype=torch.float32)


def to_scale_(peak: Tensor, dtype: torch.dtype) -> Tensor:
    """What one unit of `dtype` has to stand for, if `peak` is to fill its range.

    A gradient's is a power of two, which rounds alike whether `peak` is exact or a bound. It leaves 1.75 times room.
    """
    if dtype == GRADIENTS:
        return round_down_(peak).div_(2**14)
    return peak.div_(torch.finfo(dtype).max)


def round_down_(peak: Tensor) -> Tensor:
    """A float32 to a power of two. A NaN becomes infinite."""
    peak.view(torch.int32).bitwise_and_(0x7F800000)
    return peak


def find_peak(x: Tensor) -> Tensor:
    peak = new_peak(x)
    if wants_triton(x):
        from lamella.kernels.quant import fp8_triton

        fp8_triton.find_peak(x, peak)
    elif x.numel():
        peak.clamp_(min=x.abs().max())
    return peak


def cast(
    x: Tensor, dtype: torch.dtype, scale: Tensor | None = None, *, straight: bool = True, transposed: bool = False
) -> Operand:
    scale = to_scale_(find_peak(x), dtype) if scale is None else scale
    operand = new_operand(scale, x.shape, dtype, straight=straight, transposed=transposed)
    if wants_triton(x):
        from lamella.kernels.quant import fp8_triton

        fp8_triton.cast(x, operand)
        return operand
    values = x.bfloat16().float() * scale.reciprocal()  # As the kernel does.
    if straight:
        operand.straight.copy_(values)
    if transposed:
        operand.transposed.zero_()[:, : len(x)] = values.T
    return operand


def matmul(a: Operand, b: Operand, dtype: torch.dtype, fast: bool = False) -> Tensor:
    """`a @ b.T`. `fast` lets the tensor cores keep their sums in less than fp32."""
    if a.straight.is_cuda and a.straight.numel():
        return torch._scaled_mm(a.straight, b.straight.T, a.scale, b.scale, out_dtype=dtype, use_fast_accum=fast)
    with torch.autocast(a.scale.device.type, enabled=False):
        return (a.straight.float() @ b.straight.float().T * a.scale * b.scale).to(dtype)


def input_gradient(grad: Operand, weight: Tensor, weight_scale: Tensor) -> Tensor:
    turned = cast(weight, VALUES, weight_scale, straight=False, transposed=True).turned()
    return matmul(grad, turned, weight.dtype)
