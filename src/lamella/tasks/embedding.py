"""Contrastive text embeddings."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamella.task_options import EmbeddingOptions
from lamella.tasks.base import Loss
from lamella.tasks.documents import Batch, DocumentTask, at_ends
from lamella.tasks.metrics import Accuracy


class Embedding(EmbeddingOptions, DocumentTask):
    """InfoNCE on the cosines of the last tokens' hidden states.

    An anchor must tell its positive from all the other positives and negatives in its packed row. Drawing them from
    the microbatch instead would make the gradient depend on how the batch is split.
    """

    rows = "embed"
    flags = ("temperature",)
    metrics: dict[str, Accuracy]

    def __post_init__(self) -> None:
        self.metrics = {"accuracy": Accuracy()}

    def prepare(self, batch: Batch) -> Batch:
        batch = super().prepare(batch)
        part, example = at_ends(batch["part"], batch), at_ends(batch["example"], batch)
        row = batch["last"] // batch["example"].shape[1]
        anchors = (part == 0).nonzero().flatten()
        # Unpacked, an example's documents have a row each, and only its own negatives remain.
        rivals = (part > 0) & ((row[anchors, None] == row) | (example[anchors, None] == example))
        return batch | {"anchors": anchors, "rivals": rivals}

    def loss(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> Loss:
        vectors, anchors = _vectors(outputs, batch), batch["anchors"]
        scores = vectors.index_select(0, anchors) @ vectors.T / self.temperature
        state["scores"] = scores = scores.masked_fill(~batch["rivals"], -torch.inf)
        # A positive follows its anchor.
        return Loss(total=F.cross_entropy(scores, anchors + 1, reduction="sum"), weight=len(anchors))

    def measure(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> None:
        self.metrics["accuracy"].update(state["scores"], batch["anchors"] + 1)

    def predictions(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> list[dict[str, Any]]:
        pairs = zip(at_ends(batch["example"], batch).tolist(), _vectors(outputs, batch).tolist(), strict=True)
        return [{"row": row, "embedding": vector} for row, vector in pairs]

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return {"temperature": self.temperature}


def _vectors(hidden: Tensor, batch: Batch) -> Tensor:
    return F.normalize(at_ends(hidden, batch).float(), dim=-1)
