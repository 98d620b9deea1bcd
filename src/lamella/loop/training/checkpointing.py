"""When a run is saved, what is saved, and what a run must share with a checkpoint to resume from it."""

import os
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lamella.data import TokenRows
from lamella.data.batch.interface import DatasetInfo
from lamella.data.preparation import uncorrected
from lamella.host import is_first_rank
from lamella.kernels.optim.loss_scale import LossScale
from lamella.loop.adjoints import BlockRuntime
from lamella.loop.datasets import identify_data
from lamella.loop.streams import Stream
from lamella.loop.training.history import History
from lamella.options import RunConfig, flag, parse_bytes, read_yaml
from lamella.parallel import ParallelModel
from lamella.planner.planning import MemoryPlan
from lamella.pretrained.providers import ModelProvider
from lamella.state import Checkpoints, model_state
from lamella.state.run_folder import RunFolder
from lamella.state.run_signs import is_run
from lamella.state.storage import first_identity
from lamella.state.trees import flatten
from lamella.tasks.base import Task

_READING = 2  # The version of the rules by which files become tokens. Release 0.1 recorded none.
_SECONDS_BETWEEN_SAVES = 30 * 60
# With another value of one of these, the steps already taken would belong to a different run.
_FIXED_OPTIONS = ("seed", "batch_size", "from_scratch", "optimizer", "master_weights")


def run_identity(config: RunConfig, provider: ModelProvider, dataset: Any, streamed: bool) -> dict[str, Any]:
    """What a run must share with a checkpoint to resume from it."""
    options = {name: getattr(config, name) for name in _FIXED_OPTIONS} | {"task": config.task or provider.default_task}
    return {
        "model": provider.identity,
        "data": identify_data(dataset),
        **({"streamed": True} if streamed else {}),
        "options": options | ({"drop_last": True} if config.drop_last else {}),
        "classes": DatasetInfo.of(dataset).label_names or None,
        "reading": _READING if isinstance(dataset, TokenRows) else None,
    }


def as_begun(identity: dict[str, Any], dataset: Any, checkpoints: Path) -> tuple[dict[str, Any], Any]:
    """The run's identity, and the data set whose length sets its steps.

    A run that release 0.1 began keeps both as that release read its files, and trains on today's reading of them.
    """
    saved = first_identity(checkpoints)
    if not saved or saved.get("reading") or not identity["reading"]:
        return identity, dataset
    identity = identity | {"reading": None}
    if saved.get("data") == identity["data"] or (earlier := uncorrected(dataset)) is None:
        return identity, dataset
    if saved.get("data") == earlier.fingerprint and is_first_rank():
        warnings.warn(
            "The data files are unchanged, but their reading was corrected since this run began. It goes on from its "
            "step with the corrected rows, in another order. `lamella data` shows what is learned now.",
            stacklevel=1,
        )
    return identity | {"data": earlier.fingerprint}, earlier


def recorded_options(out: Path) -> dict[str, Any]:
    """The options with which the run in `out` was last started; none if there is no such run."""
    config = RunFolder(out).config
    return read_yaml(config) if is_run(config.parent) and config.exists() else {}


def describe_resume(
    step: int, total_steps: int, has_ended: bool, recorded: Mapping[str, Any], options: Mapping[str, Any]
) -> str:
    """The message for a resume at `step`, with each of `options` that differs from the `recorded` one."""
    changes = [
        f"{flag(name)} {recorded[name]} -> {value}"
        for name, value in options.items()
        if recorded.get(name, value) != value
    ]
    changed = f" Changed: {', '.join(changes)}." if changes else ""
    if not has_ended:
        return f"Resuming after step {step}.{changed}"
    if step < total_steps:
        return f"The run was out of patience at step {step}, so nothing is trained.{changed} Give more --patience."
    return (
        f"The run has finished its {step} steps, so nothing is trained.{changed} Give more --steps, or another --out."
    )


def stateful_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that define `set_extra_state`, by their key in a checkpoint."""
    modules = {f"modules/{name}": module for name, module in model.named_modules()}
    return {key: each for key, each in modules.items() if type(each).set_extra_state is not nn.Module.set_extra_state}


@dataclass
class Checkpointer:
    """All randomness, and the order of any data but a stream, follow from the seed and the step, and need no saving."""

    store: Checkpoints
    model: ParallelModel
    optimizer: torch.optim.Optimizer
    task: Task
    blocks: BlockRuntime
    provider: ModelProvider
    memory: MemoryPlan
    options: Mapping[str, Any]
    history: History
    stream: Stream | None
    loss_scale: LossScale | None = None

    def __post_init__(self) -> None:
        self._saved_at = time.monotonic()
        self._task_key = f"task/{self.model.mesh.data_rank}"
        self._stateful = {key: module for stage in self.model.stages for key, module in stateful_modules(stage).items()}
        # What cannot be saved is refused now, not when the work is done.
        for module in self._stateful.values():
            flatten(module.get_extra_state(), f"{type(module).__name__}.get_extra_state()", {})

    def restore(self) -> int:
        """Load the last whole checkpoint and return its step, or 0 if there is none."""
        step, extra = self.store.restore(self._weights(), self.optimizer)
        if step:
            # On a layout with more data ranks, a new rank starts from the first one's task state.
            self.task.load_state_dict(extra.get(self._task_key, extra["task/0"]))
            self.blocks.load_state_dict(extra)
            self._load_extra_states(extra)
            if self.stream:
                self.stream.load_state_dict(extra["stream"])
            self.history.has_learned = True  # The first release saved no history.
            if "history" in extra:
                self.history.load_state_dict(extra["history"])
            self.history.resume(step, self.store.steps())
            if self.loss_scale is not None and "loss_scale" in extra:
                self.loss_scale.load_state_dict(extra["loss_scale"])
        return step

    def load_model(self, step: int) -> None:
        """Take the model, and nothing else, back to an earlier checkpoint."""
        self._load_extra_states(self.store.restore(self._weights(), step=step)[1])

    def _load_extra_states(self, extra: Mapping[str, Any]) -> None:
        for key in self._stateful.keys() & extra.keys():
            self._stateful[key].set_extra_state(extra[key])

    def is_due(self, step: int) -> bool:
        if (every := self.options["save_every"]) is None:
            return time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        return every > 0 and step % every == 0

    def save(self, step: int) -> None:
        # Writing in the background takes a second copy of what is on the host already, for which there may be no room.
        plan, on_cpu = self.memory, self.model.mesh.device.type == "cpu"
        crowded = plan.offload_optimizer or (on_cpu and 2 * plan.peak_bytes > plan.budget_bytes)
        if limit := self.options.get("host_memory"):  # The store knows only what the system allows.
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            crowded |= plan.host_bytes + plan.peak_bytes > parse_bytes(limit) / ranks
        best = self.history.best_step
        self.store.save(step, self._weights(), self.optimizer, self._extra(), background=not crowded, protect=best)
        self._saved_at = time.monotonic()

    def _extra(self) -> dict[str, Any]:
        extra = {self._task_key: self.task.state_dict()} if self.model.reports else {}
        if self.model.mesh.data_rank == 0:
            extra |= {key: module.get_extra_state() for key, module in self._stateful.items()}
        if self.loss_scale is not None:
            extra["loss_scale"] = self.loss_scale.state_dict()
        # With this a checkpoint can be exported on its own, whatever becomes of the files that the options name.
        run = {"options": self.options, **getattr(self.provider, "export_record", {})}
        if self.stream:
            extra["stream"] = self.stream.state_dict()
        return extra | {"run": run, "history": self.history.state_dict()} | self.blocks.state_dict()

    def _weights(self) -> dict[str, torch.Tensor]:
        return model_state(self.model, trainable_only=self.provider.reloads_frozen)
