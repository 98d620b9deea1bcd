"""Learning from replies that are each marked good or bad: KTO (Ethayarajh et al., 2024)."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lamella.data import TokenRows
from lamella.data.read.rows import BadRow
from lamella.data.row_formats import make_chat, read_pair, read_reply
from lamella.data.row_rewrites import rewrite_pair
from lamella.data.tokenize.dialects import truth
from lamella.data.tokenize.fields import Fields
from lamella.data.tokenize.shapes import Document, RowFormat, Shapes, Text
from lamella.errors import UserError
from lamella.options import JobConfig
from lamella.task_options import UnpairedOptions
from lamella.tasks.base import Loss
from lamella.tasks.documents import Batch, at_ends, sums
from lamella.tasks.metrics import Mean
from lamella.tasks.reference import ReferenceTask


def _last_reply(fields: Fields) -> Document:
    """The label is about what follows the last question."""
    turns = fields.messages("messages")
    start = max((at + 1 for at, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    return make_chat(fields, turns[:start], turns[start:])


def _single(read: Callable[[Fields], Document], needs_label: bool, fields: Fields) -> list[Document]:
    if (is_good := truth(fields.get("label"))) is None and needs_label:
        raise BadRow(f"'label' must be true for a good reply or false for a bad one, not {fields.get('label')!r:.60}")
    fields.values, document = [bool(is_good)], read(fields)
    return [replace(document, may_split=False) if isinstance(document, Text) else document]


def _pair(fields: Fields) -> list[Document]:
    fields.values = [True, False]
    return read_pair(fields)


def _check_rows(rows: TokenRows) -> None:
    if (alone := int((rows.documents_per_row == 1).sum())) > len(rows) / 2:
        remedy = f"Raise --seq-len, which is {rows.seq_len}." if rows.lengths is None else "This model cannot pack."
        rows.report.warnings.append(
            f"In {alone:,} of {len(rows):,} rows a reply is alone, and there KTO's estimate of the KL is 0. {remedy}"
        )


def _shapes(needs_label: bool) -> Shapes:
    def single(reply: str | None) -> Callable[[Fields], list[Document]]:
        return partial(_single, partial(read_reply, name=reply) if reply else _last_reply, needs_label)

    questions = ("prompt", "instruction", "input", "messages")
    shapes: Shapes = {(each, reply): single(reply) for reply in ("completion", "output") for each in questions}
    return shapes | {("chosen", "rejected"): _pair, ("messages",): single(None), ("completion",): single("completion")}


class Unpaired(UnpairedOptions, ReferenceTask):
    """A reply gains or loses against the KL to the reference, which is estimated on prompts with others' replies.

    Those come from its packed row. Drawing them from the microbatch would make the gradient depend on how the batch
    is split.
    """

    rows = RowFormat(
        name="kto",
        shapes=_shapes(needs_label=True),
        prediction_shapes=_shapes(needs_label=False),
        rewrite=rewrite_pair,
        has_targets=True,
        takes_images=True,
        examples_per_row=8,
        check=_check_rows,
    )
    flags = ("dpo_beta",)
    metrics: dict[str, Mean]

    def __post_init__(self) -> None:
        ReferenceTask.__init__(self, self.reference)
        self.beta, self.weights = self.dpo_beta, (self.desirable_weight, self.undesirable_weight)
        self.metrics = {name: Mean() for name in ("chosen_reward", "rejected_reward", "kl")}

    def prepare_evaluation(self, config: JobConfig) -> str:
        if (reference := super().prepare_evaluation(config)) is None:
            raise UserError(
                f"KTO needs the model that {config.model} was trained from: --task-options reference=MODEL."
            )
        return reference

    def prepare(self, batch: Batch) -> Batch:
        """The batch's rows are followed by their mismatched twins, so its second half of documents is too."""
        twins = _mismatched(batch)
        batch = super().prepare(batch | {name: torch.cat([batch[name], twins[name]]) for name in twins})
        is_good = torch.tensor([label for labels in batch["values"] for label in labels], dtype=torch.bool)
        row = batch["first"][: len(is_good)] // batch["input_ids"].shape[1]
        same_row = row[:, None] == row
        # `[documents, documents]`: each one's mean over its row. A lone reply has no other prompt to be moved to.
        counts = same_row.sum(1, keepdim=True)
        return batch | {"is_good": is_good, "row_mean": same_row * (counts > 1) / counts}

    def loss(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> Loss:
        log_ratios, mismatched = (sums(outputs, batch) - batch["reference"]).view(2, len(batch["is_good"]))
        kl = (batch["row_mean"] * mismatched.detach()).sum(1).clamp(min=0)
        state["rewards"], state["kl"], is_good = self.beta * log_ratios, kl, batch["is_good"]
        gains = self.beta * torch.where(is_good, log_ratios - kl, kl - log_ratios)
        return Loss(total=(torch.where(is_good, *self.weights) * torch.sigmoid(-gains)).sum(), weight=len(is_good))

    def measure(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> None:
        self.metrics["chosen_reward"].update(state["rewards"], batch["is_good"])
        self.metrics["rejected_reward"].update(state["rewards"], ~batch["is_good"])
        self.metrics["kl"].update(state["kl"])

    def predictions(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> list[dict[str, Any]]:
        rows, log_probs = at_ends(batch["example"], batch).tolist(), sums(outputs, batch).tolist()
        return [{"row": rows[at], "log_prob": log_probs[at]} for at in range(len(batch["is_good"]))]

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return {"beta": self.beta, "desirable_weight": self.weights[0], "undesirable_weight": self.weights[1]}


def _mismatched(batch: Batch) -> dict[str, Tensor]:
    """The rows again, with each prompt followed by the reply before its own. A row holds the same tokens as before."""
    twins = {name: batch[name].numpy().copy() for name in ("input_ids", "targets", "positions", "example")}
    for ids, targets, positions, example in zip(*twins.values(), strict=True):
        end = int((example >= 0).sum())
        starts = np.flatnonzero(positions[:end] == 0)
        if len(starts) < 2:
            continue
        labels = np.append(-100, targets[: end - 1])  # aligned with the ids
        documents = np.split(np.arange(end), starts[1:])
        prompts, replies = zip(*(np.split(at, [np.argmax(labels[at] != -100)]) for at in documents), strict=True)
        documents = [np.append(prompt, replies[number - 1]) for number, prompt in enumerate(prompts)]
        order = np.concatenate(documents)
        ids[:end], example[:end], targets[:end] = ids[order], example[order], np.append(labels[order][1:], -100)
        positions[:end] = np.concatenate([np.arange(len(document)) for document in documents])
    # The twins are no examples of their own, which keeps them out of the experts' balancing loss.
    return {name: torch.from_numpy(values) for name, values in twins.items()} | {"part": batch["part"] + 1}
