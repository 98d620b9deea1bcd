"""What a run says of its model before the first step."""

import math
from collections.abc import Iterable

from torch import nn

from lamella.models.parts.base import Part, outside_parts
from lamella.models.parts.head import language_head
from lamella.models.quantized import packed_matrices


def describe_model(model: nn.Module, blocks: Iterable[nn.Module]) -> str:
    """How many parameters train, which parts run on Lamella's kernels, and which layers of the blocks do not."""
    unpacked = {each.parameter: math.prod(each.shape) for each in packed_matrices(model)}
    total = sum(unpacked.get(parameter, parameter.numel()) for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    said = [f"Model: {total:,} parameters, of which {'all' if trained == total else f'{trained:,}'} train."]
    fast = [module.kind for module in model.modules() if isinstance(module, Part) and module.kind]
    if fast := [*dict.fromkeys(fast), *["fused loss"] * (language_head(model) is not None)]:
        said.append(f"Fast parts: {', '.join(fast)}.")
        slow = (type(each).__name__ for block in blocks for each in outside_parts(block) if _is_slow(each, block))
        said += [f"On their own code: {', '.join(names)}."] if (names := list(dict.fromkeys(slow))) else []
    return " ".join(said)


def _is_slow(module: nn.Module, block: nn.Module) -> bool:
    """Whether it is a layer with matrices of its own that no part has taken over."""
    if module is block or isinstance(module, nn.Linear) or any(isinstance(each, Part) for each in module.modules()):
        return False
    return any(each.ndim > 1 for each in module.parameters()) and not type(module).__name__.startswith("Conv")
