"""The fp8 format: each operand of each matmul, forward and backward, is scaled as a whole into fp8."""

from typing import Any

import torch
from torch import Tensor

from lamella.errors import UserError
from lamella.kernels import spmd_rules
from lamella.kernels.linear.format import LowRank
from lamella.kernels.linear.projection import project
from lamella.kernels.moe.format import GroupedFormat
from lamella.kernels.moe.permute import TILE_ROWS, Routes
from lamella.kernels.operators import autocast, check_floats, operator
from lamella.kernels.quant.fp8_experts import Fp8GroupedLinear, fp8_mixture
from lamella.kernels.quant.fp8_operands import (
    ALIGNMENT,
    GRADIENTS,
    SMALLEST_PEAK,
    VALUES,
    Operand,
    cast,
    find_peak,
    input_gradient,
    matmul,
    new_operand,
    new_peak,
    to_scale_,
)
from lamella.kernels.sizes import ceil_div
from lamella.spmd import with_rule


class Fp8(GroupedFormat):
    """Weights and their gradients keep their dtype. In an MLP, the activation only ever exists in fp8."""

    name = "fp8"
    alignment = ALIGNMENT
    rounds_inputs = True
    input_itemsize = 1
    kept_if_frozen = 1
    recomputes_mlp = False
    mlp_working = 3.5

    def check(self, weight: Tensor, x: Tensor | None = None) -> None:
        if weight.shape[0] % ALIGNMENT or weight.shape[1] % ALIGNMENT:
            raise UserError(
                f"fp8 needs both sides of a weight to be multiples of {ALIGNMENT}, not {tuple(weight.shape)}; "
                "train this model in bf16."
            )
        if x is not None:
            _require_fp8(x)

    def forward(self, x: Tensor, weight: Tensor, trains: bool, low_rank: LowRank | None = None) -> list[Tensor]:
        y, *kept = _fp8_linear_forward(x.contiguous(), weight.contiguous(), trains)
        return [y if low_rank is None else y.addmm(*low_rank), *kept]

    def backward(
        self, grad: Tensor, weight: Tensor, kept: list[Tensor], for_x: bool, low_rank: LowRank | None = None
    ) -> tuple[Any, Any]:
        gradients = _fp8_linear_backward(grad.contiguous(), weight.contiguous(), kept[0], kept[1:], for_x)
        grad_x = None if not for_x else gradients[0] if low_rank is None else gradients[0].addmm(*low_rank)
        return grad_x, gradients[-1] if kept[1:] else None

    def fuses_mlp(self, x: Tensor, gate_up: Tensor, down: Tensor) -> bool:
        alike = all(each.dtype == x.dtype and each.requires_grad and each.is_contiguous() for each in (gate_up, down))
        return alike and x.shape[-1:] == gate_up.shape[1:] and _has_fp8(x)

    def mlp_forward(self, x: Tensor, gate_up: Tensor, down: Tensor, trains: bool, keep: bool) -> list[Tensor]:
        pairs, *for_gate_up = _fp8_linear_forward(x.contiguous(), gate_up, trains)
        out, *for_down = _fp8_gated_linear(pairs, down)
        return [out, pairs, *for_gate_up, *for_down]

    def mlp_backward(
        self, grad: Tensor, gate_up: Tensor, down: Tensor, kept: list[Any], wanted: list[bool]
    ) -> list[Tensor]:
        gradients = _fp8_mlp_backward(grad, kept[0], gate_up, down, kept[1:])
        return [gradient for gradient, is_wanted in zip(gradients, wanted, strict=True) if is_wanted]

    def grouped_linear(self, x: Tensor, weight: Tensor, routes: Routes, by_output: bool) -> Tensor:
        _require_fp8(x)
        return Fp8GroupedLinear.apply(x, weight, routes.ends, routes.owners, by_output)

    def mixture(self, x: Tensor, *rest: Any) -> Tensor:  # type: ignore[override]
        _require_fp8(x)
        return fp8_mixture(x, *rest)

    def mixture_bytes(self, hidden: int, width: int, itemsize: int) -> tuple[int, int]:
        pairs = _whole_tiles(2 * width)
        steps = (
            _whole_tiles(hidden) + max(hidden, itemsize * width),  # The output's gradient, and the activation's.
            pairs + 2 * width + max(hidden, itemsize * width),  # The pairs' in both layouts, and the input.
            pairs + itemsize * hidden,  # The input's.
        )
        return (2 * itemsize + 1) * width, max(steps)

    def cast_bytes(self, outputs: int, inputs: int) -> int:
        return _whole_tiles(outputs) * _whole_tiles(inputs)


FP8 = Fp8()


@with_rule(spmd_rules.fp8_linear)
def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with each operand of each matmul, forward and backward, scaled as a whole into fp8.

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
    out = project(x, weight, format=FP8)
    return out if bias is None else out + bias.to(out.dtype)


def _has_fp8(x: Tensor) -> bool:
    return not x.is_cuda or (torch.version.hip is None and torch.cuda.get_device_capability(x.device) >= (8, 9))


def _require_fp8(x: Tensor) -> None:
    if not _has_fp8(x):
        raise UserError("fp8 needs an NVIDIA GPU of the Ada or Hopper generation or newer; train in bf16 instead.")


def _whole_tiles(size: int) -> int:
    return ceil_div(size, TILE_ROWS) * TILE_ROWS


def _new_outputs(x: Tensor, weight: Tensor, for_weight: bool) -> list[Tensor]:
    kept = new_operand(new_peak(x), x.shape, VALUES, straight=False, transposed=True)
    return [x.new_empty(x.shape[0], weight.shape[0]), new_peak(x), *([kept.scale, kept.transposed] * for_weight)]


def _new_gradients(grad: Tensor, weight: Tensor, weight_scale: Tensor, kept: list[Tensor], for_x: bool) -> list[Tensor]:
    shapes = ([(grad.shape[0], weight.shape[1])] if for_x else []) + ([weight.shape] if kept else [])
    return [grad.new_empty(shape) for shape in shapes]


@operator(_new_outputs)
def _fp8_linear_forward(x: Tensor, weight: Tensor, for_weight: bool) -> list[Tensor]:
    """The matmul and the weight's scale; for the weight's gradient, also the scale and the fp8 transpose of `x`."""
    x8, weight8 = cast(x, VALUES, transposed=for_weight), cast(weight, VALUES)
    return [matmul(x8, weight8, x.dtype, fast=True), weight8.scale, *([x8.scale, x8.transposed] * for_weight)]


# One operator, so that no compiler moves the weight's second cast to the forward pass and keeps a copy of the model.
@operator(_new_gradients)
def _fp8_linear_backward(
    grad: Tensor, weight: Tensor, weight_scale: Tensor, kept: list[Tensor], for_x: bool
) -> list[Tensor]:
    grad8 = cast(grad, GRADIENTS, straight=for_x, transposed=bool(kept))
    gradients = [input_gradient(grad8, weight, weight_scale)] if for_x else []
    return gradients + ([matmul(grad8.turned(), Operand(*kept), grad.dtype)] if kept else [])


@operator(lambda gate_up, weight: (gate_up.new_empty(gate_up.shape[0], weight.shape[0]), *map(new_peak, [weight] * 3)))
def _fp8_gated_linear(gate_up: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The matmul, the scales of the weight and of the activation, and the peak of `gate_up`."""
    from lamella.kernels.quant import fp8_triton

    shape, peak, pairs_peak = (len(gate_up), weight.shape[1]), new_peak(gate_up), new_peak(gate_up)
    fp8_triton.find_gated_peaks(gate_up, peak, pairs_peak)
    activation = new_operand(to_scale_(peak, VALUES), shape, VALUES, straight=True, transposed=False)
    fp8_triton.gated_cast(gate_up, activation)
    weight8 = cast(weight, VALUES)
    return matmul(activation, weight8, gate_up.dtype, fast=True), weight8.scale, activation.scale, pairs_peak


def _new_mlp_gradients(
    grad: Tensor, _: Tensor, first: Tensor, second: Tensor, kept: list[Tensor]
) -> tuple[Tensor, ...]:
    return tuple(map(grad.new_empty, [(grad.shape[0], first.shape[1]), first.shape, second.shape]))


@operator(_new_mlp_gradients)
def _fp8_mlp_backward(
    grad: Tensor, gate_up: Tensor, gate_up_weight: Tensor, down_weight: Tensor, kept: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    from lamella.kernels.quant import fp8_triton

    gate_up_weight_scale, x_scale, x_transposed, down_weight_scale, activation_scale, pairs_peak = kept
    grad8 = cast(grad, GRADIENTS, transposed=True)
    grad_activation = input_gradient(grad8, down_weight, down_weight_scale)
    # SiLU's slope is at most 1.1, so this bounds the gradient without a pass over `gate_up`. e5m2 has range to spare.
    scale = to_scale_(find_peak(grad_activation).mul_(pairs_peak).clamp_(min=SMALLEST_PEAK), GRADIENTS)
    grad_gate_up = new_operand(scale, gate_up.shape, GRADIENTS, straight=True, transposed=True)
    activation = new_operand(activation_scale, grad_activation.shape, VALUES, straight=False, transposed=True)
    fp8_triton.gated_cast(gate_up, activation, grad_activation, grad_gate_up)
    del grad_activation  # The matmuls below need the room.
    return (
        input_gradient(grad_gate_up, gate_up_weight, gate_up_weight_scale),
        matmul(grad_gate_up.turned(), Operand(x_scale, x_transposed), grad.dtype),
        matmul(grad8.turned(), activation.turned(), grad.dtype),
    )
