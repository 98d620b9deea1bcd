"""From a data set to this rank's microbatches, step by step."""

import math
import os
import random
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lamella.backward.blocks import map_tensors
from lamella.data import Order, TokenRows
from lamella.data.batch.interface import DatasetInfo
from lamella.residency import send
from lamella.seeds import derive_seed


@dataclass
class MicrobatchData:
    """The data of one microbatch."""

    batch: Any
    rows: list[int]
    """Which rows of the data set it holds. With none it is a filler, run only to keep the ranks in step."""
    tokens: int
    seed: int
    """For the step's random numbers on this replica."""

    def to(self, device: torch.device) -> "MicrobatchData":
        return replace(self, batch=map_tensors(partial(send, device=device), self.batch))


@dataclass
class MicrobatchLoader(Dataset[list[MicrobatchData]]):
    """`loader[step]` is this rank's microbatches for a step: a function of the seed and the step alone."""

    dataset: Any
    order: Order
    micro_batch_size: int
    prepare: Callable[[Any], Any]
    data_rank: int
    data_size: int
    seed: int

    def __getitem__(self, step: int) -> list[MicrobatchData]:
        rows = [int(row) for row in self.order.rows(step)]
        count = math.ceil(len(rows) / (self.data_size * self.micro_batch_size))
        mine = rows[self.data_rank :: self.data_size]
        size = max(1, math.ceil(len(mine) / count))
        return [self._microbatch(step, mine[index * size : (index + 1) * size]) for index in range(count)]

    def steps(self, steps: Sequence[int], device: torch.device, workers: int = 0) -> Iterator[list[MicrobatchData]]:
        """The steps' microbatches on the device. Each is read while the device is still busy with the one before."""
        start = partial(_outlive_stop_signals, os.getpid())
        loader = DataLoader(self, None, sampler=steps, num_workers=workers, collate_fn=list, worker_init_fn=start)
        read_ahead = None if workers else DatasetInfo.of(self.dataset).read_ahead
        for following, microbatches in enumerate(loader, 1):
            if read_ahead and following < len(steps):
                rows = self.order.rows(steps[following])[self.data_rank :: self.data_size]
                read_ahead([self.dataset[int(row)] for row in rows])
            yield [microbatch.to(device) for microbatch in microbatches]

    def _microbatch(self, step: int, rows: list[int]) -> MicrobatchData:
        items = [self._seeded_item(step, row) for row in rows]
        if blank := DatasetInfo.of(self.dataset).blank:
            # Blank rows keep every microbatch at one shape, so nothing is compiled twice.
            items += [blank()] * (min(self.micro_batch_size, len(self.dataset)) - len(rows))
        batch = _collate(self.dataset, items or [self._seeded_item(step, 0)])
        tokens = _count_tokens(batch, len(rows)) if rows else 0
        return MicrobatchData(self.prepare(batch), rows, tokens, derive_seed(self.seed, "step", step, self.data_rank))

    def _seeded_item(self, step: int, row: int) -> Any:
        """Seeds random augmentation, so that it is the same after a restart and on whichever rank reads the row."""
        seed_generators(derive_seed(self.seed, "row", step, row))
        return self.dataset[row]


def seed_generators(seed: int) -> None:
    """Seed the global generators that a data set may draw from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def _outlive_stop_signals(parent: int, worker: int) -> None:
    """torchrun and Slurm signal every process of a job, and a dead worker would end the step before it is saved.

    The worker still obeys the SIGTERM of its parent, which is how PyTorch and Python clear workers away.
    """

    def wait_for_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):  # macOS lacks it
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=wait_for_parent, daemon=True).start()


def longest_row(dataset: Any) -> Any:
    """A batch of one row, the longest as far as the data set can tell."""
    lengths = DatasetInfo.of(dataset).lengths
    return _collate(dataset, [dataset[0 if lengths is None else int(np.argmax(lengths))]])


def _collate(dataset: Any, items: list[Any]) -> Any:
    batch = DatasetInfo.of(dataset).collate(items)
    # transformers' collators give a mapping that pytrees do not look into.
    return dict(batch) if isinstance(batch, Mapping) else batch


def mean_context(dataset: Any) -> float:
    """How many tokens one attends to, on average over a few rows; 0 if the data is not text."""
    if not isinstance(dataset, TokenRows):
        return 0.0
    rows = [dataset[row] for row in range(0, len(dataset), math.ceil(len(dataset) / 32))]
    batch = TokenRows.collate(dataset, rows)  # without their images
    return batch["positions"][batch["example"] >= 0].double().mean().item() + 1


def _count_tokens(batch: Any, rows: int) -> int:
    """Tokens without padding; for data that is not text, rows."""
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        return rows
    if "example" in batch:
        inputs = batch.get("model_inputs", {})
        return int((batch["example"] >= 0).sum() + (inputs["mask"].sum() if "source" in inputs else 0))
    return int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()
