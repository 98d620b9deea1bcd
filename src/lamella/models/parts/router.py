"""The router of a mixture of experts, and the two ways of keeping their load even."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lamella.backward.footprint import Footprint
from lamella.kernels.moe.permute import top_experts
from lamella.kernels.operators import widen
from lamella.models.experts_config import ExpertsConfig
from lamella.models.initialise import linear_weight
from lamella.models.parts.base import SEQUENCE, Part, Row
from lamella.parallel.plan import Plan
from lamella.parallel.styles import boundary
from lamella.spmd import I, P, R, rules


class BalancedRouter(Part):
    """What every router has for keeping the load even."""

    routing: ExpertsConfig
    hidden_size: int
    load: Tensor | None = None
    """If set, a leaf whose gradient is the number of tokens that chose each expert. A forward pass may be repeated, but
    a backward pass counts once."""

    def _set_up_balancing(self, routing: ExpertsConfig) -> None:
        self.routing = routing
        self.whole_row = nn.Identity()
        """Where counts are summed if the rows are cut over ranks."""

    def _balanced(self, weights: Tensor, probabilities: Tensor, choices: Tensor, balance: Tensor) -> Tensor:
        """`weights`, whose backward pass also gives the balancing loss's gradient and the load.

        A row's balancing loss is `count * sum(share of its tokens that chose e * their mean probability of e)`.
        """
        routing, balance = self.routing, balance.unsqueeze(-1)
        counts = (one_hot(choices, routing.count).any(-2) & (balance > 0)).float().sum(1, keepdim=True)
        slope = None
        if routing.loss_weight:
            whole = self.whole_row(counts)
            shares = routing.top_k * whole / whole.sum(-1, keepdim=True).clamp(min=1)
            slope = balance * shares * (routing.count * routing.loss_weight / len(routing.layers))
        return _AddGradients.apply(weights, probabilities, slope, self.load, counts)

    def move_bias(self, steps: Tensor) -> None:
        """By -1, 0 or 1 times the rate, for each expert."""
        raise NotImplementedError

    def flops(self, context: float) -> float:
        return 2 * self.routing.count * self.hidden_size

    def footprint(self, row: Row) -> Footprint:
        """The probabilities are kept in fp32."""
        return row.footprint(kept=2 * self.routing.count, matmuls=self.routing.count)


class Router(BalancedRouter):
    """Chooses each token's experts and their weights."""

    choice_bias: Tensor | None
    """The balancing bias in steps of its rate: as integers, it survives a cast of the model to bf16."""

    def __init__(self, hidden_size: int, config: ExpertsConfig) -> None:
        super().__init__()
        self.config, self.hidden_size = config, hidden_size
        self.weight = linear_weight(config.count, hidden_size)
        self.register_buffer("choice_bias", torch.zeros(config.count, dtype=torch.int32) if config.bias_rate else None)
        self._set_up_balancing(config)

    def forward(self, x: Tensor, balance: Tensor | None = None) -> tuple[Tensor, Tensor]:
        config = self.config
        logits = F.linear(x, self.weight)
        probabilities = widen(logits).softmax(-1)
        scores = logits if self.choice_bias is None else probabilities + config.bias_rate * self.choice_bias
        choices = top_experts(scores, config.top_k)
        weights = chosen(probabilities, choices)
        if config.normalise:
            weights = weights / weights.sum(-1, keepdim=True)
        return choices, weights if balance is None else self._balanced(weights, probabilities, choices, balance)

    def move_bias(self, steps: Tensor) -> None:
        self.get_buffer("choice_bias").add_(steps)

    def plan(self) -> Plan:
        styles = {"": boundary({"balance": (I, SEQUENCE)}), "whole_row": boundary(output=(P, R))}
        return Plan(tp=styles, cp=styles)


def chosen(scores: Tensor, choices: Tensor) -> Tensor:
    """`scores.gather(-1, choices)`, but cheaper, since a gather's backward pass scatters."""
    return (scores.unsqueeze(-2) * one_hot(choices, scores.shape[-1])).sum(-1)


def one_hot(choices: Tensor, count: int) -> Tensor:
    return choices.unsqueeze(-1) == torch.arange(count, device=choices.device)


class _AddGradients(torch.autograd.Function):
    """The identity on `weights`, whose backward gives `slope` to `probabilities` and `counts` to `load`.

    The balancing loss is linear in the probabilities, so its value need not travel to the last pipeline stage.
    """

    @staticmethod
    def spmd_typecheck(*, weights: Tensor, probabilities: Tensor, slope: Any, load: Any, counts: Tensor) -> Any:
        rules.ignore(load, counts)
        rules.einsum("...,...->...", probabilities, probabilities if slope is None else slope)
        return rules.einsum("...->...", weights)

    @staticmethod
    def forward(ctx: Any, weights: Tensor, probabilities: Tensor, slope: Any, load: Any, counts: Tensor) -> Tensor:
        ctx.save_for_backward(slope, None if load is None else counts)
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slope, counts = ctx.saved_tensors
        return grad, slope, None, None if counts is None else counts.sum((0, 1)), None
