"""The options of low-rank adaptation. Nothing here imports torch."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator


class LoraOptions(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)

    lora_rank: PositiveInt | None = None
    """Freeze the model, and train low-rank adapters of this rank on its linear layers."""
    lora_alpha: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """An adapter's output is scaled by alpha / rank. By default twice the rank."""
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Dropout on an adapter's input. By default none."""
    lora_targets: list[str] = []
    """The layers to adapt, named as in PEFT, such as q_proj v_proj. By default all linear layers but the head."""
    lora_full: list[str] = []
    """Modules to train in full beside the adapters, such as embed_tokens lm_head."""
    adapter: str | None = None
    """A PEFT adapter's folder or id, to run or to go on training. It brings its own rank, alpha and targets."""

    @property
    def uses_lora(self) -> bool:
        return self.lora_rank is not None or self.adapter is not None

    @model_validator(mode="after")
    def _one_adapter(self) -> Self:
        settings = ("lora_rank", "lora_alpha", "lora_targets", "lora_full", "lora_dropout")
        given = [f"--{name.replace('_', '-')}" for name in settings if getattr(self, name) not in (None, [])]
        if given and not self.uses_lora:
            raise ValueError(f"{given[0]} needs --lora-rank.")
        if self.adapter is not None and given[:1] not in ([], ["--lora-dropout"]):
            raise ValueError(f"An --adapter brings its own settings. Leave out {given[0]}.")
        return self
