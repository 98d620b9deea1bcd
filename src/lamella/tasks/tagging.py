"""A tag for each word, such as the entities of a sentence."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamella.data.batch.interface import DatasetInfo
from lamella.data.classes import ids_by_label
from lamella.data.framing import Words
from lamella.data.read.rows import BadRow
from lamella.data.tokenize.fields import Fields
from lamella.data.tokenize.messages import as_list, as_text
from lamella.data.tokenize.shapes import Document, RowFormat, class_name
from lamella.errors import UserError
from lamella.models.parts.head import Head
from lamella.task_options import TaggingOptions
from lamella.tasks.base import Engine, Loss
from lamella.tasks.classification import named_classes
from lamella.tasks.documents import Batch, DocumentTask, at_ends
from lamella.tasks.metrics import Accuracy, Metric

_PREFIXED = re.compile(r"([BIESLU])(?:[-_](.+))?")


def _items(fields: Fields, name: str) -> list[Any]:
    """A table's cell holds a list as JSON, or its items with spaces between them."""
    value = fields[name]
    is_spaced = isinstance(value, str) and not (value.startswith("[") and value.rstrip().endswith("]"))
    return value.split() if is_spaced else as_list(value, repr(name))


def _find_tags(fields: Fields) -> None:
    """The row's `label` becomes the set of its tags, from which the classes are collected."""
    if "tags" not in fields and "label" in fields:
        fields.derive("tags", fields.peek("label"), "label")
    if "words" not in fields and "tags" in fields and "text" in fields:
        fields.derive("words", fields.peek("text"), "text")
    if "tags" in fields:
        fields.derive("tags", tags := [class_name(tag, "a tag") for tag in _items(fields, "tags")], "tags")
        fields.derive("label", sorted(set(tags)), "tags")


def _words(fields: Fields) -> list[Document]:
    words = [as_text(word, "a word") for word in _items(fields, "words")]
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    fields.values = {"words": words}
    return [Words(" ".join(words), spans=[(at, at + len(word)) for at, word in zip(starts, words, strict=False)])]


def _tagged_words(fields: Fields) -> list[Document]:
    documents, tags = _words(fields), fields["tags"]
    if len(tags) != len(words := fields.values["words"]):
        raise BadRow(f"the row has {len(words)} words and {len(tags)} tags; give one tag for each word")
    fields.values = {"tags": tags}
    return documents


def _text(fields: Fields) -> list[Document]:
    """Punctuation is set apart, as it is in tagged corpora."""
    words = list(re.finditer(r"[^\s!-/:-@\[-`{-~\u2010-\u2027\u3001\u3002]+|\S", text := fields.text("text")))
    spans = [word.span() for word in words]
    fields.values = {"words": [word[0] for word in words], "spans": spans, "text": text}
    return [Words(text, spans=spans)]


class Scheme:
    """Finds entities as CoNLL's scorer does, in IOB, IOB2, BIOES or BILOU tags. Equal tags without a prefix join."""

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        matches = [_PREFIXED.fullmatch(name) for name in names]
        self.kinds = [(match[2] or "") if match else name for match, name in zip(matches, names, strict=True)]
        prefixes = [match[1] if match else "I" for match in matches]
        self._kind = torch.tensor([-1 if kind == "O" else self.kinds.index(kind) for kind in self.kinds], device=device)
        self._opens = torch.tensor([prefix in "BSU" for prefix in prefixes], device=device)
        self._closes = torch.tensor([prefix in "ESLU" for prefix in prefixes], device=device)

    def entities(self, tags: Tensor, first_words: Tensor) -> tuple[Tensor, Tensor]:
        """For each word: the kind of the entity that ends with it, or -1, and the word with which that began."""
        kind = self._kind[tags]
        begins = first_words | self._opens[tags] | self._closes[tags].roll(1) | (kind != kind.roll(1))
        starts = torch.arange(len(tags), device=tags.device).where(begins, 0).cummax(0).values
        return kind.where(begins.roll(-1), -1), starts


class EntityScore(Metric):
    """The share of entities whose kind and bounds are both right: of those predicted, the true ones, or both."""

    def __init__(self, of_predicted: bool, of_true: bool) -> None:
        super().__init__(2)
        self._weights = of_predicted, of_true

    def update(self, right: Tensor, predicted: Tensor, true: Tensor) -> None:
        self.add(torch.stack([right * sum(self._weights), predicted * self._weights[0] + true * self._weights[1]]))

    def compute(self, statistics: Tensor) -> float:
        right, count = statistics.tolist()
        return right / count if count else 0.0


class Tagging(TaggingOptions, DocumentTask):
    """Cross-entropy at each word's first token. `classes` names the tags in order, as in O,B-PER,I-PER."""

    rows: RowFormat = RowFormat(
        name="tag",
        shapes={("words", "tags", "label"): _tagged_words},
        prediction_shapes={("words",): _words, ("text",): _text},
        rewrite=_find_tags,
        problem="tags",
    )
    metrics: dict[str, Any]

    def __post_init__(self) -> None:
        self.rows = replace(self.rows, classes=named_classes(self.classes))
        self._ids: dict[str, int] = {}

    def model_head(self, classes: Sequence[str]) -> Head:
        self._ids = ids_by_label(list(classes))
        return Head("tagger", tuple(classes or ("O", "B")), "tags")

    def start(self, engine: Engine, datasets: Sequence[Any]) -> None:
        self._classes = DatasetInfo.of(datasets[0]).label_names
        if len(self._classes) < 2:
            raise UserError(f"A tagger needs at least two tags, but there are only {self._classes}.")
        if engine.mesh.is_main and all(re.fullmatch(r"(LABEL_)?\d+", name) for name in self._classes):
            warnings.warn(
                "The tags are numbers, so `f1` cannot tell where an entity begins or which tag means none. Name them "
                "in order, as in: --task-options classes=O,B-PER,I-PER",
                stacklevel=1,
            )
        self._scheme = Scheme(self._classes, engine.mesh.device)
        self.metrics = {"f1": EntityScore(True, True), "precision": EntityScore(True, False)}
        self.metrics |= {"recall": EntityScore(False, True), "accuracy": Accuracy()}

    def prepare(self, batch: Batch) -> Batch:
        """Adds, for each word that has a token: that token's place in the flattened batch, and the word's tag."""
        batch = super().prepare(batch)
        places, tags, first_words = [], [], []
        for first, values in zip(batch["first"].tolist(), batch["values"], strict=True):
            kept = [word for word, place in enumerate(values["places"]) if place is not None]
            places += [first + values["places"][word] for word in kept]
            tags += [self._ids[values["tags"][word]] for word in kept if "tags" in values]
            first_words += [word == kept[0] for word in kept]
        return batch | {
            "word_places": torch.tensor(places, dtype=torch.int64),
            "tags": torch.tensor(tags, dtype=torch.int64),
            "first_words": torch.tensor(first_words, dtype=torch.bool),
        }

    def loss(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> Loss:
        scores = _at_words(outputs, batch).float()
        return Loss(total=F.cross_entropy(scores, batch["tags"], reduction="sum"), weight=len(scores))

    def measure(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> None:
        chosen = _at_words(outputs, batch).argmax(-1)
        self.metrics["accuracy"].update(chosen, batch["tags"])
        kinds, starts = self._scheme.entities(chosen, batch["first_words"])
        true_kinds, true_starts = self._scheme.entities(batch["tags"], batch["first_words"])
        right = (kinds >= 0) & (kinds == true_kinds) & (starts == true_starts)
        for name in ("f1", "precision", "recall"):
            self.metrics[name].update(right.sum(), (kinds >= 0).sum(), (true_kinds >= 0).sum())

    def predictions(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> list[dict[str, Any]]:
        chosen = _at_words(outputs, batch).argmax(-1)
        kinds, starts = self._scheme.entities(chosen, batch["first_words"])
        found = enumerate(zip(chosen.tolist(), kinds.tolist(), starts.tolist(), strict=True))
        results = []
        for row, values in zip(at_ends(batch["example"], batch).tolist(), batch["values"], strict=True):
            tags: list[str | None] = [None] * len(values["words"])
            word_at, entities = {}, []
            for word in (word for word, place in enumerate(values["places"]) if place is not None):
                at, (tag, kind, start) = next(found)
                tags[word], word_at[at] = self._classes[tag], word
                if kind >= 0:
                    entities.append({"type": self._scheme.kinds[kind], **_extent(values, word_at[start], word + 1)})
            results.append({"row": row, "words": values["words"], "tags": tags, "entities": entities})
        return results


def _at_words(outputs: Tensor, batch: Batch) -> Tensor:
    return outputs.flatten(0, 1).index_select(0, batch["word_places"])


def _extent(values: dict[str, Any], start: int, end: int) -> dict[str, Any]:
    """In characters for a row of text, and in words for a row of words."""
    if "text" not in values:
        return {"text": " ".join(values["words"][start:end]), "start": start, "end": end}
    start, end = values["spans"][start][0], values["spans"][end - 1][1]
    return {"text": values["text"][start:end], "start": start, "end": end}
