"""Frozen weights in a packed format: which of a model's can be, and what they then cost."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lamella.kernels.moe.packed import slice_outputs
from lamella.kernels.quant.fp8_weights import Fp8Weights
from lamella.kernels.quant.nf4 import Nf4
from lamella.kernels.quant.packed import FORMAT_OF_KEY, Packed
from lamella.models.linear import as_linear, format_of
from lamella.models.parts.experts import RoutedExperts

QUANTIZED: dict[str, Callable[[int], Packed]] = {"nf4": Nf4, "fp8": Fp8Weights}
"""The choices of `--quantize`. Each makes a format for records of so many inputs."""


@dataclass(frozen=True)
class Matrix:
    """The weight of a linear layer, or one of the two of a layer's experts."""

    layer: Any
    attribute: str

    @property
    def parameter(self) -> nn.Parameter:
        return getattr(self.layer, self.attribute)

    @property
    def format(self) -> Any:
        is_experts = isinstance(self.layer, RoutedExperts)
        return self.layer.format_of(self.attribute) if is_experts else format_of(self.layer)

    @property
    def transposed(self) -> bool:
        """Whether it is `[..., inputs, outputs]` as floats."""
        return getattr(self.layer, "transposed", not isinstance(self.layer, nn.Linear))

    @property
    def shape(self) -> tuple[int, ...]:
        """`[..., outputs, inputs]`."""
        turned = self.transposed and not self.format.packed
        return self.format.shape(self.parameter.mT if turned else self.parameter)

    @property
    def dequantized_at_once(self) -> int:
        """The elements that exist as floats during a matmul, once it is packed."""
        shape = self.shape
        return math.prod(shape) if len(shape) == 2 else shape[0] * slice_outputs(shape) * shape[2]

    def store_as(self, format: Packed) -> None:
        """Give the layer an empty weight of this format."""
        # Layers of one shape share the object, and so their compiled code.
        format = FORMAT_OF_KEY[format.key]
        empty = self.parameter.new_empty(format.stored_shape(self.shape), dtype=torch.uint8)
        if isinstance(self.layer, RoutedExperts):
            self.layer.formats = {**self.layer.formats, self.attribute: format}
        else:
            as_linear(self.layer).format = format
        setattr(self.layer, self.attribute, nn.Parameter(empty, requires_grad=False))


def matrices(model: nn.Module, linears: Iterable[str]) -> dict[str, Matrix]:
    """Those of the named linear layers and of all experts, by their parameter's name."""
    found = {f"{name}.weight": Matrix(model.get_submodule(name), "weight") for name in linears}
    for name, layer in model.named_modules():
        if isinstance(layer, RoutedExperts):
            found |= {f"{name}.{attribute}": Matrix(layer, attribute) for attribute in layer.weights}
    return found


def packed_matrices(model: nn.Module) -> list[Matrix]:
    linears = [name for name, layer in model.named_modules() if format_of(layer).packed]
    return [each for each in matrices(model, linears).values() if each.format.packed]
