"""Packed rows whose batches hold images."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lamella.data.batch.dataset import TokenRows
from lamella.models.vision.inputs import Images

# Each also runs PyTorch's own threads. More of them slow down the thread that feeds the GPU.
_THREADS = min(4, os.cpu_count() or 1)


@dataclass(repr=False, eq=False, kw_only=True)
class ImageRows(TokenRows):
    """Every batch has `images`, even one that has none."""

    largest_image: int
    """In tokens, the held-out data's included."""
    _token_id: int
    _ahead: dict[int, Future[Any]] = field(default_factory=dict)  # by digest

    def read_ahead(self, rows: Sequence[np.ndarray]) -> None:
        """Start to decode the images of the rows that will be collated next."""
        self._ahead = self._start(rows)

    def collate(self, rows: Sequence[np.ndarray]) -> dict[str, Any]:
        batch, loads = super().collate(rows), self._start(rows)
        ids, real = batch["input_ids"].flatten().numpy(), batch["example"].flatten().numpy() >= 0
        # The pieces follow each other in the flattened batch, with only padding between them.
        slots, features = np.flatnonzero(real), np.full(len(ids), -1)
        sizes: dict[int, int] = {}
        firsts: dict[int, int] = {}
        for at, _, entry in self._images_in(rows):
            if (key := int(entry["digest"])) not in sizes:  # The two sides of a pair share their images.
                firsts[key], sizes[key] = sum(sizes.values()), int(entry["tokens"])
            own = slots[at : at + entry["end"] - entry["first"]]
            features[own[ids[own] == self._token_id]] = firsts[key] + np.arange(sizes[key])
        places = torch.from_numpy(features).view_as(batch["input_ids"])
        return batch | {"images": Images([loads[key].result() for key in sizes], [*sizes.values()], [*sizes], places)}

    def _image_loader(self, document: Any, length: int) -> Callable[[], Images] | None:
        catalogue, start = self._catalogues[document["source"]], int(document["start"])
        if not catalogue or not len(entries := catalogue.within(start, length)):
            return None
        catalogue.processor.loaded  # noqa: B018 (once, not in each thread)

        def load() -> Images:
            is_image = self._read(document, 0, length)[0] == self._token_id
            places = torch.from_numpy(is_image.cumsum() * is_image - 1)[None]
            return Images(
                [*map(catalogue.load, entries)], entries["tokens"].tolist(), entries["digest"].tolist(), places
            )

        return load

    def _images_in(self, rows: Sequence[np.ndarray]) -> Iterator[tuple[int, Any, Any]]:
        """Each image's place among the rows' real tokens, its catalogue and its entry."""
        at = 0
        for index, _, offset, length in (piece for row in rows for piece in row.tolist()):
            source, start = self._documents[index][["source", "start"]].tolist()
            if catalogue := self._catalogues[source]:
                for entry in catalogue.within(start + offset, length):
                    yield at + int(entry["first"]) - start - offset, catalogue, entry
            at += length

    def _start(self, rows: Sequence[np.ndarray]) -> dict[int, Future[Any]]:
        """Threads serve, since decoding and resizing release the GIL. They end with their work, so forking is safe."""
        pool, loads = ThreadPoolExecutor(_THREADS), dict[int, Future[Any]]()
        for _, catalogue, entry in self._images_in(rows):
            catalogue.processor.loaded  # noqa: B018 (once, not in each thread)
            if (key := int(entry["digest"])) not in loads:
                loads[key] = self._ahead.get(key) or pool.submit(catalogue.load, entry)
        pool.shutdown(wait=False)
        return loads

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ahead": {}}


def with_images(datasets: Sequence[Any]) -> list[Any]:
    """One model runs the training rows and the held-out ones, so both become `ImageRows` if either has images."""
    catalogues = [each for rows in datasets if rows is not None for each in rows._catalogues if each]
    if not catalogues:
        return list(datasets)
    largest, token = max(int(each.entries["tokens"].max()) for each in catalogues), catalogues[0].processor.token_id
    return [rows and ImageRows(**vars(rows), largest_image=largest, _token_id=token) for rows in datasets]
