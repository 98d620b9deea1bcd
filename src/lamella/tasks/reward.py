"""A reward model: one score for a conversation, learned from pairs (Bradley and Terry, 1952)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamella.data.read.rows import BadRow
from lamella.data.row_formats import LANGUAGE, PAIRS, read_pair
from lamella.data.tokenize.fields import Fields
from lamella.data.tokenize.shapes import Chat, Document, Shapes, Text
from lamella.models.parts.head import Head
from lamella.task_options import RewardOptions
from lamella.tasks.base import Loss
from lamella.tasks.documents import Batch, DocumentTask, at_ends
from lamella.tasks.metrics import Mean


def _as_rendered(read: Callable[[Fields], list[Document]], fields: Fields) -> list[Document]:
    """The score is read at the last token, which must be the one that the chat template gives at inference."""
    documents = read(fields)
    for at, document in enumerate(documents):
        if isinstance(document, Chat):
            documents[at] = replace(document, add_stop=False)
        elif isinstance(document, Text):
            documents[at] = replace(document, may_split=False)
    return documents


def _pair(fields: Fields) -> list[Document]:
    if (margin := fields.get("margin", "")) != "":
        try:
            fields.values = float(margin)
        except (TypeError, ValueError, OverflowError):
            fields.values = math.nan
        if not math.isfinite(fields.values):
            raise BadRow(f"'margin' must be a number, not {margin!r:.60}")
    return _as_rendered(read_pair, fields)


_PAIR: Shapes = {("chosen", "rejected"): _pair}
_SINGLE = {shape: partial(_as_rendered, read) for shape, read in LANGUAGE.shapes.items() if shape not in _PAIR}


class Reward(RewardOptions, DocumentTask):
    """`centering` weights a loss on the square of a pair's summed scores, which keeps the scores around zero."""

    rows = replace(PAIRS, name="reward", shapes=_PAIR, prediction_shapes=_PAIR | _SINGLE)
    metrics: dict[str, Mean]

    def __post_init__(self) -> None:
        self.metrics = {name: Mean() for name in ("accuracy", "chosen_reward", "rejected_reward")}

    def model_head(self, classes: Sequence[str]) -> Head:
        return Head("classifier", ("reward",))

    def prepare(self, batch: Batch) -> Batch:
        margins = [margin or 0.0 for margin in batch.get("values", [0.0])]
        return super().prepare(batch) | {"margin": torch.tensor(margins)}

    def loss(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> Loss:
        # A rejected document follows its chosen one.
        chosen, rejected = state["rewards"] = at_ends(outputs, batch).float().view(-1, 2).T
        losses = -F.logsigmoid(chosen - rejected - batch["margin"]) + self.centering * (chosen + rejected).square()
        return Loss(total=losses.sum(), weight=len(losses))

    def measure(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> None:
        chosen, rejected = state["rewards"]
        for metric, values in zip(self.metrics.values(), (chosen > rejected, chosen, rejected), strict=True):
            metric.update(values)

    def predictions(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> list[dict[str, Any]]:
        columns = (at_ends(values, batch).tolist() for values in (batch["example"], batch["part"], outputs[..., 0]))
        return [{"row": row, "part": part, "reward": reward} for row, part, reward in zip(*columns, strict=True)]

    def join(self, pieces: list[dict[str, Any]]) -> dict[str, Any]:
        rewards = {piece["part"]: piece["reward"] for piece in pieces}
        if 1 in rewards:
            return {"row": pieces[0]["row"], "chosen_reward": rewards[0], "rejected_reward": rewards[1]}
        return {"row": pieces[0]["row"], "reward": rewards[0]}

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return {"centering": self.centering}
