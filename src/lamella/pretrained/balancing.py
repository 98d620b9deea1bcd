"""The options that balance a model's experts, as its transformers config states them."""

import warnings
from typing import Any

from lamella.errors import UserError
from lamella.host import is_first_rank
from lamella.models.config import FAMILIES
from lamella.options import ModelConfig, RunConfig


def set_balancing(config: Any, options: ModelConfig) -> dict[str, Any]:
    """Write the options into a transformers config, and return what an export of the model must add to its own."""
    config = config.get_text_config()
    loss, bias = options.balancing_loss, options.balancing_bias
    stored = getattr(config, "router_bias_rate", 0.0)
    if stored and bias not in (None, stored):
        raise UserError(
            f"The balancing bias of {options.model} is stored in steps of {stored}, so another rate would change its "
            "routing at once. Leave out --balancing-bias."
        )
    if (bias or stored) and options.uses_lora:
        raise UserError("An adapter cannot carry a balancing bias. Train the whole model, or use --balancing-loss.")
    if loss is not None:
        config.update({"output_router_logits": loss > 0, "router_aux_loss_coef": loss})
    config.update({"router_bias_rate": bias} if bias else {})
    # The other families' routers have a bias of their own, which transformers applies.
    exported = {"router_bias_rate": bias} if bias and config.model_type in FAMILIES else {}
    if exported and isinstance(options, RunConfig) and is_first_rank():
        warnings.warn(
            "transformers has no balancing bias for this model and ignores it, so the exported model routes as it was "
            "trained only in Lamella. For a model that others will load, use --balancing-loss.",
            stacklevel=1,
        )
    return exported
