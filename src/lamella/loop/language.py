"""Next-token prediction: pretraining and supervised fine-tuning."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from lamella.loop.metrics import Mean
from lamella.loop.task import Inputs, Loss, Task
from lamella.models import TokenLoss

if TYPE_CHECKING:
    from lamella.loop.engine import Engine


class LanguageModelling(Task):
    """Cross-entropy over the targets. With several data sources, it also reports the loss of each."""

    def start(self, engine: "Engine", datasets: Sequence[Any]) -> None:
        mixed = [names for dataset in datasets if len(names := getattr(dataset, "source_names", ())) > 1]
        self._source_losses = {name: Mean() for names in mixed for name in names}
        self.metrics = {f"loss/{name}": mean for name, mean in self._source_losses.items()}

    def prepare(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch | {"target_count": int((batch["targets"] != -100).sum())}

    def inputs(self, model: nn.Module, batch: dict[str, Any], state: dict[str, Any]) -> Inputs:
        named = {name: batch[name] for name in ("positions", "packed", "targets") if name in batch}
        return Inputs((batch["input_ids"],), named | {"max_targets": batch["target_count"]})

    def loss(self, outputs: TokenLoss, batch: dict[str, Any], state: dict[str, Any]) -> Loss:
        return Loss(total=outputs.total, weight=batch["target_count"])

    def measure(self, outputs: TokenLoss, batch: dict[str, Any], state: dict[str, Any]) -> None:
        if len(names := batch.get("source_names", ())) > 1:
            for index, name in enumerate(names):
                mask = (batch["source"] == index) & (batch["targets"] != -100)
                self._source_losses[name].update(outputs.per_token, mask)
