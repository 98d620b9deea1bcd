"""The weight formats by name, and switching a model to one."""

from torch import nn

from lamella.errors import UserError
from lamella.kernels.quant.fp8 import FP8
from lamella.models.linear import as_linear, is_linear
from lamella.models.parts.base import Part
from lamella.models.parts.experts import RoutedExperts

FORMATS = {each.name: each for each in (FP8,)}


def use_format(model: nn.Module, name: str) -> None:
    """Switch the parts' large matmuls, in place and before any sharding. The head and the routers stay as they are."""
    format = FORMATS[name]
    layers = {
        f"{prefix}.{child}": part.get_submodule(child)
        for prefix, part in model.named_modules()
        if isinstance(part, Part)
        for child in part.matmuls
    }
    if not layers:
        raise UserError(
            f"{name} needs Lamella's own decoder layers or parts, and {type(model).__name__} has none; turn it off."
        )
    for path, layer in layers.items():
        if not is_linear(layer) or "forward" in vars(layer):
            raise UserError(f"{name} needs plain linear layers, but {path} is wrapped or sharded; turn it off.")
        format.check(layer.get_parameter("weight"))
    for layer in layers.values():
        as_linear(layer).format = format
    for module in model.modules():
        if isinstance(module, RoutedExperts):
            module.formats = dict.fromkeys(module.weights, format)
