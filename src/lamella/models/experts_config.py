"""The shape of a mixture of experts, and how it is read from a Hugging Face config."""

from dataclasses import dataclass
from typing import Any

from lamella.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    """Which blocks have experts, how a token chooses among them, and how their load is kept even."""

    layers: frozenset[int]
    count: int
    top_k: int
    width: int
    normalise: bool = True
    """Whether a token's weights are scaled to sum to 1."""
    shared_width: int = 0
    """Of an expert that every token takes, through a sigmoid gate."""
    loss_weight: float = 0.0
    """Of the balancing loss, which is averaged over the layers."""
    bias_rate: float = 0.0
    """How far a step moves the bias that is added to an expert's probability when the choice is made."""

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.count:
            raise UserError(f"A token cannot choose {self.top_k} of {self.count} experts. Correct num_experts_per_tok.")


def mixtral_experts(config: Any) -> ExpertsConfig | None:
    return _read(config, frozenset(range(config.num_hidden_layers)), width=config.intermediate_size)


def qwen_experts(config: Any, shared_width: int = 0) -> ExpertsConfig | None:
    step = config.decoder_sparse_step
    if step < 1:
        raise UserError(f"The model's decoder_sparse_step must be at least 1, not {step}.")
    layers = frozenset(range(step - 1, config.num_hidden_layers, step)).difference(config.mlp_only_layers)
    shape = {"width": config.moe_intermediate_size, "normalise": config.norm_topk_prob, "shared_width": shared_width}
    return _read(config, layers, **shape) if layers and config.num_experts else None


def _read(config: Any, layers: frozenset[int], **shape: Any) -> ExpertsConfig:
    return ExpertsConfig(
        layers=layers,
        count=config.num_experts,
        top_k=config.num_experts_per_tok,
        loss_weight=config.router_aux_loss_coef if config.output_router_logits else 0.0,
        bias_rate=getattr(config, "router_bias_rate", 0.0),
        **shape,
    )
