"""The architecture of a model that is run on images: transformers' whole class, with its tower."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import transformers
from torch import nn

from lamella.backward.footprint import ModelFootprint
from lamella.errors import UserError
from lamella.host import is_first_rank
from lamella.models.inputs import Inputs
from lamella.models.parts.base import Row
from lamella.models.parts.head import Head
from lamella.models.vision.costs import with_images
from lamella.models.vision.families import bidirectional_layers
from lamella.models.vision.model import VisionLanguageModel
from lamella.models.vision.tower import prepare_tower
from lamella.parallel import Plan
from lamella.parallel.styles import replicated
from lamella.pretrained.adaptation import Lora
from lamella.pretrained.architectures import token_ids
from lamella.pretrained.peft_format import StoredAdapter
from lamella.pretrained.transformers_code import TransformersCode


class VisionLanguage(TransformersCode):
    def __init__(self, text: Any, trained: str | None, largest_image: int) -> None:
        """`text` is the model's architecture for text, whose probe holds for this too: the language model is the same.

        `trained` is the option `train_vision`, and `largest_image` is in tokens.
        """
        vars(self).update(vars(text))
        self._trained, self._largest_image = trained, largest_image
        self._auto_class = transformers.AutoModelForImageTextToText
        self.settings = self.settings | {"images": True} | ({"train_vision": trained} if trained else {})
        is_bidirectional = bool(bidirectional_layers(self._config))
        if not self.swaps or (is_bidirectional and "attention" not in self.swaps):
            raise UserError(f"With this config, {self._name} cannot be run on images. {' '.join(self.drawbacks)}")
        if is_bidirectional and is_first_rank():
            warnings.warn(
                f"In {self._name} the tokens of an image see each other. The layers where they do use PyTorch's "
                "attention with a mask, as transformers does, which is slower than Lamella's kernel on long rows.",
                stacklevel=1,
            )

    def _wrap(self, inner: Any, head: Head) -> nn.Module:
        return self._chained(VisionLanguageModel, inner, head)

    def freeze(self, model: Any, lora: Lora | None, adapter: StoredAdapter | None) -> Lora | None:
        """All but the language model and the modules that were asked for. Returns `lora`, training those in full."""
        trained = model.vision_modules(self._trained) if self._trained else []
        if trained and adapter:
            raise UserError("An --adapter brings its own settings. Leave out --train-vision.")
        kept = tuple(f"{name}." for name in (model.body, model.head_name, *trained))
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and name.startswith(kept))
        return lora and replace(lora, full=[*lora.full, *trained])

    def plan(self, model: Any) -> Plan:
        prepare_tower(model.inner.base_model)
        plan = super().plan(model)
        # Each rank runs the tower on all images, and gets the gradient of its own stretch of the rows.
        tower = dict.fromkeys(model.vision_modules("all"), replicated())
        return replace(plan, tp=plan.tp and {**plan.tp, **tower}, cp=plan.cp and {**plan.cp, **tower})

    def footprint(self, model: Any, row: Inputs, on_gpu: bool, compiled: bool) -> ModelFootprint | None:
        text = super().footprint(model, row, on_gpu, compiled)
        size = Row(token_ids(row).numel(), next(model.parameters()).itemsize, on_gpu)
        return text and with_images(text, model, size, min(self._largest_image, size.tokens))

    def _linears(self, model: Any, adapts_all: bool) -> Iterator[str]:
        return (name for name in super()._linears(model, adapts_all) if name.startswith(f"{model.blocks}."))
