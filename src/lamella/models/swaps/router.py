"""transformers' routers, with Lamella's balancing."""

import copy
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily

from lamella.backward.footprint import Footprint
from lamella.errors import UserError
from lamella.kernels.backend import use_backend
from lamella.kernels.linear.widening import wide_linear
from lamella.kernels.moe.permute import top_experts
from lamella.kernels.operators import widen
from lamella.models.experts_config import ExpertsConfig
from lamella.models.parts.base import Row
from lamella.models.parts.router import BalancedRouter, chosen, one_hot
from lamella.models.swaps.base import Swap
from lamella.models.swaps.experts import experts_per_token
from lamella.parallel.plan import Plan
from lamella.parallel.styles import boundary
from lamella.spmd import P, R


def _route_by_sigmoids(router: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """DeepSeek-V3's logits, weights and choices. A group of experts counts as much as its best two."""
    logits = wide_linear(x.flatten(0, -2), router.weight)
    scores = logits.sigmoid()
    biased = (scores + router.e_score_correction_bias).detach()
    if router.topk_group < router.num_group:
        groups = biased.unflatten(1, (router.num_group, -1))
        best = top_experts(groups.topk(2).values.sum(2), router.topk_group)
        is_open = one_hot(best, router.num_group).any(1)
        biased = groups.where(is_open.unsqueeze(2), -torch.inf).flatten(1)
    choices = top_experts(biased, router.top_k)
    weights = chosen(scores, choices)
    if router.norm_topk_prob:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return logits, weights * router.routed_scaling_factor, choices


@lru_cache(1)
def _trial_operands(count: int, hidden: int) -> tuple[Tensor, Tensor]:
    """A weight and some tokens. Drawing them takes longer than the trial, and a model has dozens of like routers."""
    noise = torch.randn(count + 32, hidden, generator=torch.Generator().manual_seed(0), device="cpu")
    return noise[:count] / hidden**0.5, noise[count:]


def _is_sigmoid_router(router: Any) -> bool:
    """By trying its own code, with a bias that makes many scores negative."""
    if not (hasattr(router, "e_score_correction_bias") and list(router._parameters) == ["weight"]):
        return False
    with unset_fake_temporarily(), torch.no_grad(), use_backend("reference"):
        weight, x = _trial_operands(*router.weight.shape)
        stand_in = copy.copy(router)
        stand_in._parameters, stand_in.training = {"weight": weight}, True
        stand_in._buffers = {"e_score_correction_bias": torch.linspace(-0.9, -0.7, len(weight), device="cpu")}
        try:
            both = type(router).__bases__[1].forward(stand_in, x), _route_by_sigmoids(stand_in, x)  # type: ignore[attr-defined]
            theirs, ours = (torch.cat([a, torch.zeros_like(a).scatter(1, at, b)]) for a, b, at in both)
        except Exception:  # It has other settings, or returns something else.
            return False
    return torch.allclose(ours, theirs, atol=1e-6)


class SwappedRouter(Swap, BalancedRouter):
    """The choice stays transformers' code, but for DeepSeek-V3's, which would copy its input into fp32."""

    kind = "router"
    balance: Tensor | None = None
    """`[rows, length]`, set before each call of the block, whose code has no argument to pass it on by."""

    @classmethod
    def matches(cls, module: Any) -> bool:
        return type(module).__name__.endswith("Router") and hasattr(getattr(module, "proj", module), "weight")

    def set_up(self) -> None:
        layer: Any = getattr(self, "proj", self)
        count, self.hidden_size = layer.weight.shape
        top_k = getattr(self, "top_k", None) or experts_per_token(self.config)
        self._set_up_balancing(ExpertsConfig(layers=frozenset(), count=count, top_k=top_k, width=0))
        self.by_sigmoids = _is_sigmoid_router(self)

    @property
    def has_choice_bias(self) -> bool:
        return hasattr(self, "e_score_correction_bias")

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.by_sigmoids and not (args or kwargs):
            outputs = _route_by_sigmoids(self, hidden_states)
        else:
            outputs = super().forward(hidden_states, *args, **kwargs)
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
        """With its input, of which transformers' sigmoid routers make a copy in fp32."""
        copies = self.has_choice_bias and not self.by_sigmoids
        return super().footprint(row) + row.footprint(kept=self.hidden_size * (1 + copies))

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
