"""Linear layers with low-rank adapters (Hu et al., 2021)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lamella.models.lora_product import adapted_linear


class Part(NamedTuple):
    """One of the layers that a fused weight holds. The parts take turns, each with `rows` rows at a time."""

    rows: int = 1
    adapted: bool = True


class LoraLinear(nn.Linear):
    """Computes with `weight + scale * B @ A`, and shares `weight` and `bias` with the layer that it replaces.

    Each adapted part has an A and a B of its own. `lora_a` stacks the As, and `lora_b` interleaves the Bs as `weight`
    does the parts, so that both shard as `weight` does.
    """

    def __init__(
        self, base: nn.Linear, rank: int, scale: float, dropout: float = 0.0, parts: tuple[Part, ...] = (Part(),)
    ) -> None:
        super().__init__(base.in_features, base.out_features, bias=False, device="meta")
        self.weight, self.bias = base.weight, base.bias
        self.scale, self.dropout, self.parts = scale, dropout, parts
        self.turns = base.out_features // sum(part.rows for part in parts)
        adapted = [part.rows for part in parts if part.adapted]
        self.lora_a = nn.Parameter(base.weight.new_empty(len(adapted) * rank, base.in_features))
        self.lora_b = nn.Parameter(base.weight.new_empty(self.turns * sum(adapted), rank))

    def forward(self, x: Tensor) -> Tensor:
        b = self._spread(self.lora_b)
        if self.training and self.dropout:
            return F.linear(x, self.weight, self.bias) + F.linear(F.linear(F.dropout(x, self.dropout), self.lora_a), b)
        y = adapted_linear(x, self.weight, self.lora_a, b)
        return y if self.bias is None else y + self.bias

    def change(self, a: Tensor, b: Tensor) -> Tensor:
        """What whole adapters add to the weight."""
        return self._spread(b) @ a

    def _spread(self, b: Tensor) -> Tensor:
        """The scaled B of one adapter that does the work of all: a part's rows are zero outside its own columns."""
        if len(self.parts) == 1:
            return b * self.scale
        sizes = [part.rows for part in self.parts if part.adapted]
        pieces = iter(b.unflatten(0, (-1, sum(sizes))).split(sizes, dim=1))
        columns, above, turn = [], 0, sum(part.rows for part in self.parts)
        for part in self.parts:
            if part.adapted:
                columns.append(F.pad(next(pieces), (0, 0, above, turn - above - part.rows)))
            above += part.rows
        return torch.cat(columns, dim=2).flatten(0, 1) * self.scale
