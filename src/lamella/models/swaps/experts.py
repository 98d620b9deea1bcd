"""transformers' routed experts on Lamella's grouped matmuls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

from lamella.kernels.moe.clamped import ClampedSwiglu
from lamella.kernels.moe.grouped import swiglu_of_halves
from lamella.models.linear import is_intercepted
from lamella.models.parts.experts import RoutedExperts
from lamella.models.parts.router import one_hot
from lamella.models.swaps.base import Swap
from lamella.parallel.experts import over_experts
from lamella.parallel.layout import Split
from lamella.parallel.plan import Plan


def experts_per_token(config: Any) -> int:
    return getattr(config, "top_k_experts", None) or config.num_experts_per_tok


def _known_activation(experts: Any) -> Callable[[Tensor], Tensor] | None:
    """The one that has a kernel and gives what their own code does, from small values to beyond any clamp."""
    known: Any = None if experts.is_transposed else swiglu_of_halves
    if hasattr(experts, "alpha") and hasattr(experts, "limit"):
        known = ClampedSwiglu(float(experts.alpha), float(experts.limit))
    if known is None or any(child.state_dict() for child in experts.children()):
        return None
    with unset_fake_temporarily():
        noise = torch.randn(4, 4, experts.up_width, generator=torch.Generator().manual_seed(0), device="cpu")
        wide = (noise * noise.new_tensor([0.01, 1, 10, 1e4])[:, None, None]).flatten(0, 1)
        return known if torch.allclose(known(wide), experts._apply_gate(wide), 1e-5, 1e-7) else None


class SwappedExperts(Swap, RoutedExperts):
    """Those that describe their layout to transformers' interface. An activation with no kernel stays their own."""

    has_gate: bool
    has_bias: bool
    down_proj_bias: Tensor

    @classmethod
    def matches(cls, module: Any) -> bool:
        return hasattr(module, "is_concatenated") and hasattr(module, "down_proj")

    def set_up(self) -> None:
        module: Any = self
        self.weights, self.transposed = (
            ("gate_up_proj" if self.has_gate else "up_proj", "down_proj"),
            module.is_transposed,
        )
        self.count, self.hidden_size, self.width = self._projection("down_proj").weight.shape
        self.up_width, self.top_k = self.width * (1 + self.has_gate), experts_per_token(self.config)
        self.known_activation = _known_activation(module) if self.has_gate else None

    def forward(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        out = super().forward(x, choices, weights)
        if not self.has_bias:
            return out
        # The chosen experts' last biases are a thin matmul, in place of a pass over all the tokens' copies.
        bias = self.down_proj_bias
        return out + (weights.unsqueeze(-1) * one_hot(choices, len(bias))).sum(-2).to(bias.dtype) @ bias

    def _activation(self) -> tuple[Callable[[Tensor], Tensor] | None, Tensor | None]:
        module: Any = self
        bias = getattr(self, f"{self.weights[0]}_bias") if self.has_bias else None
        activation = self.known_activation
        if activation is None or any(is_intercepted(child) for child in self.children()):
            activation = module._apply_gate if self.has_gate else module.act_fn
        return activation, bias

    def plan(self) -> Plan:
        """Under tp each rank applies whole experts to its own tokens: ep is what shards them."""
        return Plan(ep={"": over_experts()}, splits=[Split("experts", self.count, ("ep",))])
