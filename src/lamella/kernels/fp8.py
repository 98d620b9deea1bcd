"""A linear layer whose three matrix products run in fp8."""

from typing import Any

import torch
from torch import Tensor

from lamella.errors import UserError
from lamella.kernels import spmd_rules
from lamella.kernels.backend import wants_triton
from lamella.kernels.operators import autocast, check_floats, operator, refuse_second_derivative
from lamella.spmd import with_rule

# Gradients trade a bit of precision for range.
VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
# What every side of an fp8 product has to be a multiple of.
ALIGNMENT = 16


@with_rule(spmd_rules.fp8_linear)
def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with each operand of each product, forward and backward, scaled as a whole into fp8.

    A scale comes from its tensor's current peak, so there is no state. A CPU rounds alike and multiplies in fp32.
    """
    x, weight = autocast(x), autocast(weight)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:] or weight.numel() == 0:
        raise UserError(
            "fp8_linear needs x as [..., inputs] and weight as [outputs, inputs], not "
            f"{tuple(x.shape)} and {tuple(weight.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise UserError(f"fp8_linear needs a bias of shape ({weight.shape[0]},), not {tuple(bias.shape)}.")
    check_floats("fp8_linear", x=x, weight=weight)
    check_weight(weight)
    if x.is_cuda and (torch.version.hip is not None or torch.cuda.get_device_capability(x.device) < (8, 9)):
        raise UserError("fp8 needs an NVIDIA GPU of the Ada or Hopper generation or newer; train in bf16 instead.")
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    out = Fp8Linear.apply(rows, weight.contiguous(), torch.is_grad_enabled() and weight.requires_grad)
    out = out.view(*x.shape[:-1], weight.shape[0])
    return out if bias is None else out + bias.to(out.dtype)


def check_weight(weight: Tensor) -> None:
    if weight.shape[0] % ALIGNMENT or weight.shape[1] % ALIGNMENT:
        raise UserError(
            f"fp8 needs both sides of a weight to be multiples of {ALIGNMENT}, not {tuple(weight.shape)}; "
            "train this model in bf16."
        )


class Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, for_weight: bool) -> Tensor:
        out, *kept = _fp8_linear(x, weight, for_weight)
        ctx.save_for_backward(weight, *kept)
        ctx.wanted = (x.requires_grad, for_weight)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("fp8_linear")
        for_x, for_weight = ctx.wanted
        weight, weight_scale, *for_weight_gradient = ctx.saved_tensors
        gradients = _fp8_linear_backward(grad.contiguous(), weight, weight_scale, for_weight_gradient, for_x)
        return gradients[0] if for_x else None, gradients[-1] if for_weight else None, None


def _scale(x: Tensor, dtype: torch.dtype) -> Tensor:
    """What one unit of `dtype` has to stand for, if `x` is to fill its range."""
    peak = x.new_full((), 1e-30, dtype=torch.float32)
    if wants_triton(x):
        from lamella.kernels import fp8_triton

        fp8_triton.find_peak(x, peak)
    elif x.numel():
        peak.clamp_(min=x.abs().max())
    return peak.div_(torch.finfo(dtype).max)


def _new_transposed(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape[1], (x.shape[0] + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT, dtype=dtype)


def _cast(x: Tensor, scale: Tensor, dtype: torch.dtype, *, straight: bool, transposed: bool) -> tuple[Any, Any]:
    """`x / scale` and its transpose, padded with zeros. fp8 products sum along rows only, so both are needed."""
    plain = x.new_empty(x.shape, dtype=dtype) if straight else None
    turned = _new_transposed(x, dtype) if transposed else None
    if wants_triton(x):
        from lamella.kernels import fp8_triton

        fp8_triton.cast(x, scale, plain, turned)
        return plain, turned
    values = x.float() * scale.reciprocal()
    if plain is not None:
        plain.copy_(values)
    if turned is not None:
        turned.zero_()[:, : len(x)] = values.T
    return plain, turned


def _product(a: Tensor, b: Tensor, scales: tuple[Tensor, Tensor], dtype: torch.dtype, fast: bool = False) -> Tensor:
    """`a @ b.T`. `fast` lets the tensor cores keep their sums in less than fp32."""
    if a.is_cuda and a.numel():
        return torch._scaled_mm(a, b.T, *scales, out_dtype=dtype, use_fast_accum=fast)
    with torch.autocast(a.device.type, enabled=False):
        return (a.float() @ b.float().T * scales[0] * scales[1]).to(dtype)


def _new_outputs(x: Tensor, weight: Tensor, for_weight: bool) -> list[Tensor]:
    scales = [x.new_empty((), dtype=torch.float32) for _ in range(1 + for_weight)]
    return [x.new_empty(x.shape[0], weight.shape[0]), *scales, *([_new_transposed(x, VALUES)] if for_weight else [])]


def _new_gradients(grad: Tensor, weight: Tensor, weight_scale: Tensor, kept: list[Tensor], for_x: bool) -> list[Tensor]:
    shapes = ([(grad.shape[0], weight.shape[1])] if for_x else []) + ([weight.shape] if kept else [])
    return [grad.new_empty(shape) for shape in shapes]


@operator(_new_outputs)
def _fp8_linear(x: Tensor, weight: Tensor, for_weight: bool) -> list[Tensor]:
    """The product and the weight's scale; for the weight's gradient, also the scale and the fp8 transpose of `x`."""
    x_scale = _scale(x, VALUES)
    x8, x8_turned = _cast(x, x_scale, VALUES, straight=True, transposed=for_weight)
    weight_scale = _scale(weight, VALUES)
    weight8, _ = _cast(weight, weight_scale, VALUES, straight=True, transposed=False)
    out = _product(x8, weight8, (x_scale, weight_scale), x.dtype, fast=True)
    return [out, weight_scale, *([x_scale, x8_turned] if for_weight else [])]


# One operator, so that no compiler moves the weight's second cast to the forward pass and keeps a copy of the model.
@operator(_new_gradients)
def _fp8_linear_backward(
    grad: Tensor, weight: Tensor, weight_scale: Tensor, kept: list[Tensor], for_x: bool
) -> list[Tensor]:
    scale = _scale(grad, GRADIENTS)
    grad8, grad8_turned = _cast(grad, scale, GRADIENTS, straight=for_x, transposed=bool(kept))
    gradients = []
    if for_x:
        _, weight8_turned = _cast(weight, weight_scale, VALUES, straight=False, transposed=True)
        gradients.append(_product(grad8, weight8_turned, (scale, weight_scale), grad.dtype))
    if kept:
        x_scale, x8_turned = kept
        gradients.append(_product(grad8_turned, x8_turned, (scale, x_scale), grad.dtype))
    return gradients
