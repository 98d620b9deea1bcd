"""The swaps that Lamella knows, and making them in a model's blocks."""

from collections.abc import Collection, Iterable

from torch import nn

from lamella.models.swaps.attention import SwappedAttention
from lamella.models.swaps.base import Swap
from lamella.models.swaps.experts import SwappedExperts
from lamella.models.swaps.linear_attention import GatedConvolution, GatedDeltaNet, Mamba2
from lamella.models.swaps.mlp import SwappedMLP
from lamella.models.swaps.norm import swap_norms
from lamella.models.swaps.router import SwappedRouter

SWAPS: list[type[Swap]] = [
    SwappedAttention,
    GatedDeltaNet,
    Mamba2,
    GatedConvolution,
    SwappedMLP,
    SwappedExperts,
    SwappedRouter,
]


def possible_swaps(blocks: Iterable[nn.Module]) -> dict[nn.Module, type[Swap]]:
    modules = (module for block in blocks for module in block.modules())
    return {module: swap for module in modules for swap in SWAPS if swap.matches(module)}


def swap_parts(blocks: Iterable[nn.Module], kinds: Collection[str]) -> None:
    blocks = list(blocks)
    for block in blocks:
        swap_norms(block)
    for module, swap in possible_swaps(blocks).items():
        if swap.kind in kinds:
            swap.take_over(module)
