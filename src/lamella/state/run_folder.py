"""The folder of one run: its lock, its configuration and its metrics."""

import json
import math
import os
import warnings
from collections.abc import Mapping
from io import FileIO
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
import yaml
from filelock import FileLock, Timeout

from lamella.errors import UserError
from lamella.host import supports_locks
from lamella.paths import user_path
from lamella.state.destinations import require_place_for_run
from lamella.state.files import check_format, draft_of, publish, writing
from lamella.state.rank_group import RankGroup
from lamella.state.run_signs import CONFIG_HEADER, FORMAT, stated_format

# A job that was just killed holds the lock until the system has cleared it away.
_LOCK_PATIENCE_S = 2.0


class RunFolder:
    """Held by one job at a time, as a context manager. All ranks of the gloo `group` enter it; rank 0 writes."""

    def __init__(self, path: Path | str, *, group: dist.ProcessGroup | None = None) -> None:
        self.path = user_path(path)
        self.model = self.path / "model"
        self.adapter = self.path / "adapter"
        self.checkpoints = self.path / "checkpoints"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        check_format(self.path, stated_format(self.path), FORMAT)
        self._ranks = RankGroup(group)
        self._lock = FileLock(self.path / ".lock", thread_local=False)
        self._file: FileIO | None = None
        self._line: dict[str, Any] = {}
        self._line_start = self._end = 0

    def __enter__(self) -> Self:
        self._ranks.on_rank_zero(self._claim)
        return self

    def __exit__(self, *error: object) -> None:
        if self._file:
            self._file.close()
            self._file = None
        self._lock.release()

    def begin(self, step: int, config: Mapping[str, Any]) -> None:
        """Record the configuration, and forget the metrics of steps after `step`, which will be run again."""
        self._ranks.on_rank_zero(lambda: self._begin(step, config))

    def log(self, values: Mapping[str, Any]) -> None:
        """Write the line of `values["step"]`. Logging the latest step again adds to its line."""
        if self._ranks.rank != 0:
            return
        if self._file is None:
            raise RuntimeError("Call begin before log.")
        latest = self._line.get("step", -1)
        if values["step"] < latest:
            raise ValueError(f"Step {values['step']} is logged after step {latest}.")
        if values["step"] > latest:
            self._line, self._line_start = {}, self._end
        self._line |= finite_json(values)
        line = rest = json.dumps(self._line).encode() + b"\n"
        with writing(self.metrics):
            self._file.seek(self._line_start)
            while rest:
                rest = rest[self._file.write(rest) :]
            if self._line_start + len(line) < self._end:
                self._file.truncate()
        self._end = self._line_start + len(line)

    def sync(self) -> None:
        """Force the metrics to the disk. Call it before a checkpoint, so that no step before that one is missing."""
        if self._file:
            with writing(self.metrics):
                os.fsync(self._file.fileno())

    def _claim(self) -> None:
        require_place_for_run(self.path)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            if not supports_locks(self.path):
                warnings.warn(
                    f"The file system of {self.path} has no file locks (flock), so nothing keeps a second job out of "
                    "this run. Start only one.",
                    stacklevel=1,
                )
                return
            try:
                self._lock.acquire(timeout=_LOCK_PATIENCE_S)
            except Timeout:
                raise UserError(f"Another job is running in {self.path}. Stop it, or choose another --out.") from None

    def _begin(self, step: int, config: Mapping[str, Any]) -> None:
        if step == 0 and (trained := [str(path) for path in (self.model, self.adapter) if path.exists()]):
            raise UserError(
                f"{self.path} holds a trained model but no checkpoint to resume from. "
                f"Choose another --out, or remove {' and '.join(trained)} to train it again."
            )
        with writing(self.path):
            draft = draft_of(self.config)
            text = yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)
            draft.write_text(CONFIG_HEADER + text, encoding="utf-8")
            publish(draft, self.config)

            self._line, self._line_start, self._end = {}, 0, 0
            kept = []
            for line in self.metrics.read_bytes().splitlines(keepends=True) if step and self.metrics.exists() else []:
                values = _parse(line)
                if values and self._line.get("step", -1) < values["step"] <= step:
                    kept.append(line)
                    self._line, self._line_start, self._end = values, self._end, self._end + len(line)
            draft = draft_of(self.metrics)
            draft.write_bytes(b"".join(kept))
            publish(draft, self.metrics)
            self._file = FileIO(self.metrics, "r+")


def _parse(line: bytes) -> dict[str, Any] | None:
    """None for a line that a kill has torn."""
    try:
        values = json.loads(line)
    except ValueError:
        return None
    return values if line.endswith(b"\n") and isinstance(values, dict) and isinstance(values.get("step"), int) else None


def finite_json(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, Mapping):
        return {key: finite_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
