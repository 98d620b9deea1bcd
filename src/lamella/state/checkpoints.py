"""A run's checkpoints: saved in the background, pruned, and resumed on any layout."""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lamella.errors import UserError
from lamella.host import available_host_memory
from lamella.paths import user_path
from lamella.state.files import discard, draft_of, writing
from lamella.state.mappers import LazyTensors, listed
from lamella.state.optimizer_state import NumericSettings, describe_optimizer, numeric_settings, restore_optimizer
from lamella.state.pieces import Piece, assign_writers, piece_of
from lamella.state.rank_group import RankGroup
from lamella.state.records import find_checkpoints, read_record, saved_steps
from lamella.state.storage import CheckpointPruned, StoredCheckpoint, find_damage, write_checkpoint
from lamella.state.trees import flatten, unflatten

T = TypeVar("T")

_MODEL = "model/"
_HOST_SHARE = 0.8  # of the free host memory, for the copy that is written in the background
_ATTEMPTS = 20


class Checkpoints:
    """The newest `keep` checkpoints in a folder. All ranks of the gloo `group` make the same calls.

    `identity` is JSON that says what is being trained; a checkpoint with another one is refused.
    """

    def __init__(
        self,
        folder: Path | str,
        *,
        keep: int = 2,
        identity: Mapping[str, Any] | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if keep < 1:
            raise UserError(f"keep is {keep}, but a run needs at least 1 checkpoint to resume from.")
        self._folder = user_path(folder)
        self._keep = keep
        self._identity = json.loads(json.dumps(identity or {}))
        self._ranks = RankGroup(group)
        _refuse_disagreement(self._ranks.gather(lambda: self._identity))
        # The writing thread has a group of its own, since its collectives interleave with the training's.
        backend = None if group and dist.get_backend(group) == "fake" else "gloo"
        writers: Any = group and dist.new_group(dist.get_process_group_ranks(group), backend=backend)
        self._writers = RankGroup(writers)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._saved_step: int | None = None
        self._protected: int | None = None
        self._initial_settings: list[NumericSettings] | None = None

    def latest(self) -> int | None:
        """The step that `restore` would resume from."""
        self.wait()
        return None if self._newest is None else self._newest.record["step"]

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, newest first."""
        self.wait()
        return self._ranks.on_rank_zero(lambda: list(saved_steps(self._folder)))

    def restore(
        self, state: Mapping[str, Tensor], optimizer: Optimizer | None = None, *, step: int | None = None
    ) -> tuple[int, dict[str, Any]]:
        """Fill `state` and a fresh optimizer in place; return the step and `extra`, or `(0, {})` at a run's start.

        `step` asks for an earlier checkpoint than the newest.
        """
        self.wait()
        if optimizer and self._initial_settings is None:
            self._initial_settings = numeric_settings(optimizer)
        stored = self._newest if step is None else _newest_intact([self._folder / f"step-{step:08}"], self._ranks)[0]
        if stored is None:
            return 0, {}
        held = self._ranks.merge({name: _dtype_and_shape(t.dtype, t.shape) for name, t in state.items()})
        saved = {
            name: _dtype_and_shape(meta.properties.dtype, meta.size) for name, meta in _model_tensors(stored).items()
        }
        _refuse_differences(stored.folder, saved | _widened(saved, held), held)

        def load() -> None:
            for name, tensor in state.items():
                stored.fill(_MODEL + name, piece_of(tensor))
            if optimizer:
                restore_optimizer(optimizer, state, stored)

        self._ranks.gather(load)
        if step is None:
            self._saved_step = step = stored.record["step"]
        return step, {key: unflatten(node, stored.read) for key, node in stored.record["extra"].items()}

    def save(
        self,
        step: int,
        state: Mapping[str, Tensor],
        optimizer: Optimizer | None = None,
        extra: Mapping[str, Any] | None = None,
        *,
        background: bool = True,
        protect: int | None = None,
    ) -> None:
        """Copy everything to the host and return; a thread writes it. Its error is raised by the next call.

        Without `background`, or if the host has no room for the copy, it writes a tensor at a time and returns once all
        is written.

        The keys of `extra` are merged over the ranks, the lowest rank first, and every rank gets all of them back.
        Pruning spares the checkpoint of the step `protect`.
        """
        self.wait()
        if step == self._saved_step:
            return
        tensors = {_MODEL + name: tensor for name, tensor in state.items()}
        pieces: dict[str, Piece] = {}

        def describe() -> dict[str, dict[str, Any]]:
            if self._ranks.rank == 0:
                self._check_next(step)
            parts: dict[str, dict[str, Any]] = {"optimizer": {}}
            parts["extra"] = {key: flatten(value, f"extra/{key}", tensors) for key, value in (extra or {}).items()}
            pieces.update({name: piece_of(tensor) for name, tensor in tensors.items()})
            if optimizer:
                parts["optimizer"], optimizer_pieces = describe_optimizer(optimizer, state, self._initial_settings)
                pieces.update(optimizer_pieces)
            return parts

        record: dict[str, Any] = {"step": step, "identity": self._identity, "optimizer": {}, "extra": {}}
        for parts in reversed(self._ranks.gather(describe)):
            for key, part in parts.items():
                record[key] |= part
        owners = assign_writers(pieces, self._ranks)
        own = {name: piece for name, piece in pieces.items() if self._ranks.rank in owners[name]}
        room = _HOST_SHARE * available_host_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if background := background and sum(piece.data.nbytes for piece in own.values()) <= room:
            own = {
                name: Piece(data.to("cpu", copy=True, memory_format=torch.contiguous_format), box)
                for name, (data, box) in own.items()
            }
        self.__dict__.pop("_newest", None)
        self._protected = protect
        self._pending = self._thread.submit(self._write, step, own, record)
        if not background:
            self.wait()

    def wait(self) -> None:
        """Wait for the save in flight, and raise its error."""
        if self._pending:
            pending, self._pending = self._pending, None
            pending.result()

    def close(self) -> None:
        """Wait for the save in flight, and end the writing thread. Leaving a `with` block does this."""
        try:
            self.wait()
        finally:
            self._thread.shutdown()
            if self._writers.group is not None and dist.is_initialized():
                dist.destroy_process_group(self._writers.group)
            self._writers = RankGroup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _check_next(self, step: int) -> None:
        """Pruning follows a save, so the checkpoints that are there must be earlier ones of this run."""
        with writing(self._folder):
            steps = saved_steps(self._folder)
            if steps and self._saved_step is None and (record := read_record(steps[max(steps)])):
                _refuse_differences(steps[max(steps)], record.get("identity", {}), self._identity)
        if max(steps, default=-1) >= step:
            raise UserError(f"{self._folder} has already reached step {step}. Restore it first, or use a new folder.")

    def _write(self, step: int, pieces: dict[str, Piece], record: dict[str, Any]) -> None:
        write_checkpoint(self._folder / f"step-{step:08}", pieces, record, self._writers)
        self._saved_step = step
        self._writers.on_rank_zero(self._prune)

    def _prune(self) -> None:
        """Runs only after a new checkpoint is on the disk. Renaming comes first, so that no half of one is left."""
        with writing(self._folder):
            for step, path in list(saved_steps(self._folder).items())[self._keep :]:
                if step != self._protected and os.access(path, os.W_OK):  # A read-only one is meant to stay.
                    discard(path.rename(draft_of(path)))

    @cached_property
    def _newest(self) -> StoredCheckpoint | None:
        stored, damaged = _newest_intact(
            self._ranks.on_rank_zero(lambda: list(saved_steps(self._folder).values())), self._ranks
        )
        if stored is not None:
            _refuse_differences(stored.folder, stored.record["identity"], self._identity)

        def set_aside() -> None:
            # Out of the way of the run that passes these steps again, and of the count that pruning keeps.
            for path in damaged:
                with writing(path):
                    discard(path.with_suffix(".damaged"))
                    path.rename(path.with_suffix(".damaged"))

        self._ranks.on_rank_zero(set_aside)
        return stored


class CheckpointWeights(LazyTensors):
    """A checkpoint's parameters and buffers by name: whole, on the CPU, and read when they are looked up."""

    def __init__(self, stored: StoredCheckpoint) -> None:
        super().__init__(list(_model_tensors(stored)), lambda name: stored.read(_MODEL + name))
        self.step: int = stored.record["step"]
        self.identity: dict[str, Any] = stored.record["identity"]
        self.held_open = stored.held_open
        self._stored = stored

    def extra(self, key: str) -> Any:
        """What was saved under this key of `extra`, or None."""
        return unflatten(self._stored.record["extra"].get(key), self._stored.read)


def read_checkpoint(folder: Path | str, *, step: int | None = None) -> CheckpointWeights:
    """The weights at `step`, or in the newest whole checkpoint, with its `step` and `identity`. Nothing is written.

    `folder` is a run's folder, a folder of checkpoints, or one checkpoint.
    """
    return retry_if_pruned(lambda: _read_checkpoint(folder, step))


def retry_if_pruned(read: Callable[[], T]) -> T:
    """A run that is still training may replace a checkpoint while `read` reads it. Then it starts again."""
    for _ in range(_ATTEMPTS):
        with suppress(CheckpointPruned):
            return read()
    return read()


def _read_checkpoint(folder: Path | str, step: int | None) -> CheckpointWeights:
    stored, _ = _newest_intact(find_checkpoints(folder, step), RankGroup())
    assert stored is not None
    return CheckpointWeights(stored)


def _newest_intact(paths: list[Path], ranks: RankGroup) -> tuple[StoredCheckpoint | None, dict[Path, str]]:
    """The first of `paths` that is whole, and those before it with their damage."""
    damaged: dict[Path, str] = {}
    whole = None
    for path in paths:
        if (damage := find_damage(path, ranks)) is None:
            whole = path
            break
        if ranks.group is None and not path.exists():
            raise CheckpointPruned(f"{path} is gone: its run has pruned it. Try again, or give that run more --keep.")
        damaged[path] = damage
    report = " ".join(f"The checkpoint {path} is damaged ({damage})." for path, damage in damaged.items())
    if damaged and whole is None:
        raise UserError(f"{report} No whole one is left: restore a copy, or remove the damaged ones to start again.")
    if whole and damaged and ranks.rank == 0:
        warnings.warn(f"{report} Using {whole.name} instead.", stacklevel=2)
    return (StoredCheckpoint(whole) if whole else None), damaged


def _model_tensors(stored: StoredCheckpoint) -> dict[str, Any]:
    return {name.removeprefix(_MODEL): meta for name, meta in stored.tensors.items() if name.startswith(_MODEL)}


def _dtype_and_shape(dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{dtype} {list(shape)}"


def _widened(saved: Mapping[str, str], held: Mapping[str, str]) -> dict[str, str]:
    """The tensors that a bfloat16 run now keeps in float32. The first release rounded a router's bias too."""
    if not any(kind.startswith("torch.bfloat16") for kind in held.values()):
        return {}
    return {name: held[name] for name, kind in saved.items() if held.get(name) == kind.replace("bfloat16", "float32")}


def _refuse_disagreement(identities: list[dict[str, Any]]) -> None:
    for rank, identity in enumerate(identities):
        if differences := list(_differences(identities[0], identity)):
            raise UserError(
                f"The ranks do not train the same run. From rank 0 to rank {rank}, {listed(differences)}. "
                "Give every node the same files and options."
            )


def _refuse_differences(folder: Path, saved: dict[str, Any], now: dict[str, Any]) -> None:
    if differences := list(_differences(saved, now)):
        raise UserError(
            f"{folder} belongs to another run: {listed(differences)}. "
            "Go back to those settings to resume it, or choose another --out."
        )


def _differences(saved: dict[str, Any], now: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """An absent key equals None, so a later release can add options that are off by default."""
    for key in saved | now:
        before, after = saved.get(key), now.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _differences(before, after, f"{prefix}{key}.")
        elif before != after:
            before, after = ("absent" if value is None else f"{value!r:.200}" for value in (before, after))
            yield f"{prefix}{key} was {before} and is now {after}"
