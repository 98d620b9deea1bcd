"""Sequence classification: one label, several labels or a score for each text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamella.data.batch.interface import DatasetInfo
from lamella.data.row_formats import LABELLED
from lamella.data.tokenize.shapes import RowFormat
from lamella.errors import UserError
from lamella.task_options import ClassificationOptions
from lamella.tasks.base import Engine, Loss
from lamella.tasks.documents import Batch, DocumentTask, at_ends
from lamella.tasks.metrics import F1, Accuracy, Mean, Metric


class _OneLabel:
    def __init__(self, classes: Sequence[str]) -> None:
        if len(classes) < 2:
            raise UserError(f"A classifier needs at least two classes, but the labels are only {classes}.")
        self._classes = classes
        self.metrics: dict[str, Any] = {"accuracy": Accuracy(), "f1": F1(len(classes))}

    def loss(self, scores: Tensor, batch: Batch) -> Tensor:
        return F.cross_entropy(scores, at_ends(batch["label"], batch), reduction="sum")

    def measure(self, scores: Tensor, batch: Batch) -> None:
        for metric in self.metrics.values():
            metric.update(scores, at_ends(batch["label"], batch))

    def prediction(self, scores: Tensor) -> dict[str, Any]:
        chances = dict(zip(self._classes, scores.softmax(0).tolist(), strict=True))
        return {"label": max(chances, key=chances.__getitem__), "probabilities": chances}


class _SeveralLabels:
    """Each class is a question of its own, and is chosen at a probability above a half."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes
        self.metrics: dict[str, Any] = {"accuracy": Mean(), "f1": _SetF1(len(classes), micro=False)}
        self.metrics["micro_f1"] = _SetF1(len(classes), micro=True)

    def loss(self, scores: Tensor, batch: Batch) -> Tensor:
        return F.binary_cross_entropy_with_logits(scores, batch["label_values"], reduction="sum") / len(self._classes)

    def measure(self, scores: Tensor, batch: Batch) -> None:
        chosen, true = scores > 0, batch["label_values"] > 0
        self.metrics["accuracy"].update((chosen == true).all(1))
        for name in ("f1", "micro_f1"):
            self.metrics[name].add(torch.stack([(chosen & true).sum(0), chosen.sum(0) + true.sum(0)]))

    def prediction(self, scores: Tensor) -> dict[str, Any]:
        chances = dict(zip(self._classes, scores.sigmoid().tolist(), strict=True))
        return {"labels": [name for name, chance in chances.items() if chance > 0.5], "probabilities": chances}


class _Score:
    def __init__(self, classes: Sequence[str]) -> None:
        self.metrics: dict[str, Any] = {"mae": Mean(), "pearson": _Pearson()}

    def loss(self, scores: Tensor, batch: Batch) -> Tensor:
        return F.mse_loss(scores, batch["label_values"], reduction="sum")

    def measure(self, scores: Tensor, batch: Batch) -> None:
        x, y = scores.double().flatten(), batch["label_values"].double().flatten()
        self.metrics["mae"].update((x - y).abs())
        self.metrics["pearson"].add(torch.stack([torch.ones_like(x), x, y, x * x, y * y, x * y]).sum(1))

    def prediction(self, scores: Tensor) -> dict[str, Any]:
        return {"score": scores.item()}


class _SetF1(Metric):
    """From each class's right choices, and its choices and true rows together. Classes with neither are left out."""

    def __init__(self, classes: int, micro: bool) -> None:
        super().__init__(2 * classes)
        self._micro = micro

    def compute(self, statistics: Tensor) -> float | None:
        right, both = statistics.view(2, -1).sum(1, keepdim=True) if self._micro else statistics.view(2, -1)
        return (2 * right / both)[both > 0].mean().item() if both.any() else None


class _Pearson(Metric):
    def __init__(self) -> None:
        super().__init__(6)

    def compute(self, statistics: Tensor) -> float | None:
        n, x, y, xx, yy, xy = statistics.tolist()
        spreads = n * xx - x * x, n * yy - y * y
        return (n * xy - x * y) / (spreads[0] * spreads[1]) ** 0.5 if min(spreads) > 0 else None


_PROBLEMS: dict[str, type[_OneLabel | _SeveralLabels | _Score]] = {
    "single": _OneLabel,
    "multi": _SeveralLabels,
    "score": _Score,
}


def named_classes(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(",")) if text else ()
    if len(set(names) - {""}) < len(names):
        raise UserError(f"classes={text:.200} has an empty or a repeated name. Name each class once, between commas.")
    return names


class Classification(ClassificationOptions, DocumentTask):
    """With the losses of transformers' sequence classifiers. By default the labels show which `problem` it is.

    `classes` names the classes in order, with commas between them. A model that has others gets a new head.
    """

    rows: str | RowFormat = replace(LABELLED, problem=None)

    def __post_init__(self) -> None:
        if self.problem or self.classes:
            self.rows = replace(LABELLED, problem=self.problem, classes=named_classes(self.classes))

    def start(self, engine: Engine, datasets: Sequence[Any]) -> None:
        info = DatasetInfo.of(datasets[0])
        self._problem = _PROBLEMS[info.problem](info.label_names)
        self.metrics = self._problem.metrics

    def loss(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> Loss:
        scores = at_ends(outputs, batch).float()
        return Loss(total=self._problem.loss(scores, batch), weight=len(scores))

    def measure(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> None:
        self._problem.measure(at_ends(outputs, batch), batch)

    def predictions(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> list[dict[str, Any]]:
        rows, scores = at_ends(batch["example"], batch).tolist(), at_ends(outputs, batch).float().cpu()
        return [{"row": row, **self._problem.prediction(each)} for row, each in zip(rows, scores, strict=True)]
