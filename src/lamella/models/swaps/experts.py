"""transformers' routed experts on Lamella's grouped matmuls, and its routers with Lamella's balancing."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from lamella.backward.footprint import Footprint
from lamella.errors import UserError
from lamella.kernels.linear.projection import Projection
from lamella.kernels.moe.grouped import expert_mlp, swiglu_of_halves
from lamella.kernels.moe.permute import Routes
from lamella.kernels.operators import widen
from lamella.models.experts_config import ExpertsConfig
from lamella.models.linear import is_intercepted
from lamella.models.parts.base import Row
from lamella.models.parts.experts import RoutedExperts
from lamella.models.parts.router import BalancedRouter
from lamella.models.swaps.base import Swap
from lamella.parallel.experts import over_experts
from lamella.parallel.layout import Split
from lamella.parallel.plan import Plan
from lamella.parallel.styles import boundary
from lamella.spmd import P, R


def _top_k(config: Any) -> int:
    return getattr(config, "top_k_experts", None) or config.num_experts_per_tok


class SwappedExperts(Swap, RoutedExperts):
    """Those that describe their layout to transformers' interface. All but SwiGLU keep their own activation."""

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
        self.up_width, self.top_k = self.width * (1 + self.has_gate), _top_k(self.config)
        splits_in_halves = self.has_gate and module._apply_gate.__func__ is getattr(moe, "_default_apply_gate", None)
        self.is_swiglu = splits_in_halves and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation")

    def forward(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        out = super().forward(x, choices, weights)
        if not self.has_bias:
            return out
        # The chosen experts' last biases are a thin matmul, in place of a pass over all the tokens' copies.
        bias = self.down_proj_bias
        chosen = choices.unsqueeze(-1) == torch.arange(len(bias), device=x.device)
        return out + (weights.unsqueeze(-1) * chosen).sum(-2).to(bias.dtype) @ bias

    def _compute(self, rows: Tensor, up: Projection, down: Projection, scales: Tensor, routes: Routes) -> Tensor:
        module: Any = self
        bias = getattr(self, f"{self.weights[0]}_bias") if self.has_bias else None
        if self.is_swiglu and not (self.transposed or is_intercepted(module.act_fn)):
            return expert_mlp(rows, up, down, scales, routes, swiglu_of_halves, bias)
        return expert_mlp(rows, up, down, scales, routes, module._apply_gate if self.has_gate else module.act_fn, bias)

    def plan(self) -> Plan:
        """Under tp each rank applies whole experts to its own tokens: ep is what shards them."""
        return Plan(ep={"": over_experts()}, splits=[Split("experts", self.count, ("ep",))])


class SwappedRouter(Swap, BalancedRouter):
    """The choice stays transformers' code: softmax or sigmoid, grouped or not."""

    kind = "router"
    balance: Tensor | None = None
    """`[rows, length]`, set before each call of the block, whose code has no argument to pass it on by."""

    @classmethod
    def matches(cls, module: Any) -> bool:
        return type(module).__name__.endswith("Router") and hasattr(getattr(module, "proj", module), "weight")

    def set_up(self) -> None:
        layer: Any = getattr(self, "proj", self)
        count, self.hidden_size = layer.weight.shape
        top_k = getattr(self, "top_k", None) or _top_k(self.config)
        self._set_up_balancing(ExpertsConfig(layers=frozenset(), count=count, top_k=top_k, width=0))

    @property
    def has_choice_bias(self) -> bool:
        return hasattr(self, "e_score_correction_bias")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().forward(*args, **kwargs)
        if self.balance is None:
            return outputs
        first, weights, last = outputs
        scores, choices = (first, last) if first.is_floating_point() else (last, first)
        scores = widen(scores).view(*self.balance.shape, -1)
        if self.has_choice_bias:  # As in DeepSeek-V3's sequence-wise loss.
            scores = scores.sigmoid() / scores.sigmoid().sum(-1, keepdim=True)
        elif not hasattr(self, "proj"):  # Gemma 4's gives probabilities, not logits.
            scores = scores.softmax(-1)
        return first, self._balanced(weights, scores, choices.view(*self.balance.shape, -1), self.balance), last

    def footprint(self, row: Row) -> Footprint:
        """With its input, of which a sigmoid router makes a copy in fp32."""
        return super().footprint(row) + row.footprint(kept=self.hidden_size * (1 + self.has_choice_bias))

    def move_bias(self, steps: Tensor) -> None:
        self.get_buffer("e_score_correction_bias").add_(steps, alpha=self.routing.bias_rate)

    def plan(self) -> Plan:
        styles = {"whole_row": boundary(output=(P, R))}
        return Plan(tp=styles, cp=styles)


def balance_routers(model: nn.Module, config: Any) -> None:
    """Give the routers the balancing that the config asks for, which transformers' own code then leaves alone."""
    routers = [module for module in model.modules() if isinstance(module, SwappedRouter)]
    weight = getattr(config, "router_aux_loss_coef", 0.0) if getattr(config, "output_router_logits", False) else 0.0
    rate = getattr(config, "router_bias_rate", 0.0)
    if routers:
        config.output_router_logits = False
    for router in routers:
        if rate and not router.has_choice_bias:
            raise UserError(f"{type(router).__name__} has no bias on its choice to balance by. Use --balancing-loss.")
        router.routing = replace(
            router.routing, layers=frozenset(range(len(routers))), loss_weight=weight, bias_rate=rate
        )
