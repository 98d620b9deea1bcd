"""A chained model that also takes images."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamella import spmd
from lamella.errors import UserError
from lamella.models.parts.head import Head, LogitSettings
from lamella.models.parts.state import Slots, State
from lamella.models.swaps.chain import ADDED, Carried, ChainedModel
from lamella.models.vision.families import FAMILIES, bidirectional_layers
from lamella.models.vision.inputs import Images
from lamella.models.vision.positions import PositionShifts, grid_positions
from lamella.models.vision.tower import image_features
from lamella.residency import send


class VisionLanguageModel(ChainedModel):
    """The tower runs before the first block, and belongs with the embedding: to FSDP's root, and to the first stage.

    So ranks issue the same collectives, however many images each has.
    """

    state: PositionShifts | None = None

    def __init__(self, inner: Any, swaps: Collection[str], head: Head, logits: LogitSettings, packs: bool) -> None:
        super().__init__(inner, swaps, head, logits, packs)
        self.family, self.bidirectional = FAMILIES[inner.config.model_type], bidirectional_layers(inner.config)

    def vision_modules(self, which: str) -> list[str]:
        """The names of the "projector", or of "all" that lies between the pixels and the language model."""
        family, base = self.family, self.inner.base_model_prefix
        names = [name for name in family.projector if which != "all" or not name.startswith(f"{family.tower}.")]
        weighted = {name for name, module in self.named_modules() if any(True for _ in module.parameters())}
        return [
            f"{base}.{name}" for name in [*names, *[family.tower] * (which == "all")] if f"{base}.{name}" in weighted
        ]

    def decoding(self, slots: Slots, states: dict[object, State]) -> AbstractContextManager[None]:
        return PositionShifts(slots).lent_to(self, states)

    def _begin(
        self, ids: Tensor, positions: Tensor | None, packed: bool, rotary: Tensor | None = None, **modules: Any
    ) -> Carried:
        if self.state is not None and positions is not None:
            rotary = self.state.follow(positions if rotary is None else rotary)
        return super()._begin(ids, positions, packed, rotary, **modules)

    def forward(
        self,
        inputs: Tensor | Carried,
        *,
        images: Images | None = None,
        positions: Tensor | None = None,
        packed: bool = True,
        **others: Any,
    ) -> Any:
        if isinstance(inputs, Tensor) and images is not None:
            if positions is None:
                positions, packed = torch.arange(inputs.shape[1], device=inputs.device).expand_as(inputs), False
            with spmd.local():
                inputs = self._begin_with_images(inputs, images, positions, packed)
        elif isinstance(inputs, Tensor) and not self.state and (inputs == self.inner.config.image_token_id).any():
            raise UserError("The rows have image tokens, but the task gives the model no images=batch['images'].")
        return super().forward(inputs, positions=positions, packed=packed, **others)

    def _begin_with_images(self, ids: Tensor, images: Images, positions: Tensor, packed: bool) -> Carried:
        base, config = self.get_submodule(self.inner.base_model_prefix), self.inner.config
        places = send(images.places, ids.device)
        places = F.pad(places, (0, ids.shape[1] - places.shape[1]), value=-1)  # tp and cp lengthen the rows
        is_image = places >= 0
        levels = [_spread(level, places) for level in image_features(base, images, ids.device)]
        table = self.get_submodule(f"{self.body}.embed_tokens")
        trains = torch.is_grad_enabled() and any(
            each.requires_grad for name in self.vision_modules("all") for each in self.get_submodule(name).parameters()
        )

        def embed(ids: Tensor) -> Tensor:
            hidden = table(ids)
            if levels:
                hidden = torch.where(is_image[..., None], levels[0].to(hidden.dtype), hidden)
            # FSDP orders its reductions by which inputs need a gradient, which must be the same without images.
            return hidden.requires_grad_() if trains and not hidden.requires_grad else hidden

        rotary = positions
        if self.family.has_grid_positions:
            rotary = grid_positions(images, places, positions, config.vision_config.spatial_merge_size)
        # Gemma 4 gives each block an embedding of its own, for which an image token counts as padding.
        text = ids.masked_fill(is_image, getattr(self.text_config, "pad_token_id", None) or 0)
        carried = self._begin(text, positions, packed, rotary, embed_tokens=embed)

        starts = is_image & ~F.pad(is_image, (1, -1))
        spans = starts.cumsum(1) * is_image
        for index in self.bidirectional:
            carried.calls[str(index)][1]["image_spans"] = spans
        for (_, kwargs), level in zip(carried.calls.values(), levels[1:], strict=False):
            kwargs[ADDED] = self.cut_tokens(level)
        return carried


def _spread(features: Tensor, places: Tensor) -> Tensor:
    """`[rows, length, hidden]`, with zeros for the text."""
    return F.embedding(places + 1, F.pad(features, (0, 0, 1, 0)), padding_idx=0)
