"""Mistakes in names, values and paths, refused before the seconds that importing torch takes.

The library makes each of these checks again when it gets there, with the same function or message.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lamella import built_in
from lamella.data.options import require_options_fit_sources
from lamella.errors import UserError
from lamella.generate.options import SamplingConfig
from lamella.options import DATA_OBJECTS, LISTED_OBJECTS, SINGLE_OBJECTS, JobConfig, ModelConfig, RunConfig
from lamella.parallel.layout import axes_beyond
from lamella.paths import user_path
from lamella.references import is_reference, require_file, resolve
from lamella.state.destinations import require_place_for_export, require_place_for_results, require_place_for_run
from lamella.state.hub import is_cached, is_local, resolve_adapter, resolve_model
from lamella.state.records import find_checkpoints
from lamella.state.run_signs import is_run
from lamella.task_options import TASK_OPTIONS, read_task_options

# What these name is called before the files are read, and may make them. Such code also tends to import torch.
_CALLED_FIRST = {"model", "task", "teacher", *DATA_OBJECTS}


def check_early(options: ModelConfig, command: str) -> None:
    if _is_late():
        return
    if options.layout.world_size == 1:  # Of several ranks only the first writes, perhaps on another node.
        _check_out(options)
    objects = (*SINGLE_OBJECTS, *LISTED_OBJECTS, *DATA_OBJECTS)
    references = [(option, name) for option in objects for name in _names(options, option) if is_reference(name)]
    for _, name in references:
        require_file(name)
    if not references:
        _check_job(options, command, _check_model)
    elif not any(option in _CALLED_FIRST for option, _ in references):
        # A user's code may set up the Hub's client as it is imported, so the client is left alone.
        with suppress(UserError):
            return _check_job(options, command, _check_local_model)
        # It may also add tasks and make files, so a mistake counts only if it is still there afterwards.
        for _, name in references:
            resolve(name)
        if not _is_late():
            _check_job(options, command, _check_local_model)


def check_export(run: Path, out: Path, step: int | None, model: str | None) -> None:
    if _is_late():
        return
    find_checkpoints(user_path(run), step)
    require_place_for_export(user_path(out))
    if model:
        _check_local_model(model)


def _is_late() -> bool:
    """With torch loaded there is no wait to spare, and the program may have added tasks."""
    return "torch" in sys.modules


def _check_job(options: ModelConfig, command: str, check_model: Callable[..., None]) -> None:
    runs = command in ("train", "eval")
    if options.task:
        _check_task(options, options.task, runs, check_model)
    for name in options.reward:
        if not is_reference(name) and not built_in.find_reward(name) and runs:
            _check_local_model(name)
    if options.reward and runs:
        built_in.require_weight_for_each(options.reward, options.reward_weights)
        lacks_held_out = isinstance(options, RunConfig) and not (options.eval_data or options.eval_fraction)
        if lacks_held_out and options.task != "grpo":
            raise UserError(built_in.NOTHING_TO_SCORE)
    for name in _names(options, "passes"):
        if not is_reference(name) and str(name) not in built_in.PASS_CLASSES:
            raise built_in.unknown_pass(name)
    if isinstance(options, JobConfig):
        _check_data(options)
    if not (isinstance(options, SamplingConfig) and is_run(user_path(options.model))):
        check_model(options.model, options.revision)
    if options.adapter and is_local(options.adapter):
        resolve_adapter(options.adapter)


def _check_task(options: ModelConfig, task: str, runs: bool, check_model: Callable[..., None]) -> None:
    if (kind := TASK_OPTIONS.get(task)) is None:
        raise built_in.unknown_task(task)
    given = read_task_options(kind, options.task_options)
    if not runs:
        return
    if refused := axes_beyond(options.layout, kind.axes):
        raise built_in.unsupported_axis(task, refused[0], kind.axes)
    for name, message in built_in.REQUIRED_OPTIONS.get(task, {}).items():
        if not (value := given.get(name, getattr(options, name))):
            raise UserError(message)
        if name == "teacher":
            check_model(value)


def _check_model(name: str, revision: str | None = None) -> None:
    if is_local(name) or not is_cached(name):  # A cached one is no slip, and asking the Hub twice takes time.
        resolve_model(name, weights=False, revision=revision)


def _check_local_model(name: str, revision: str | None = None) -> None:
    if is_local(name):
        _check_model(name, revision)


def _check_out(options: ModelConfig) -> None:
    if isinstance(options, RunConfig):
        require_place_for_run(user_path(options.out))
    elif out := getattr(options, "out", None):
        require_place_for_results(user_path(out), _names(options, "data"))


def _check_data(options: JobConfig) -> None:
    from lamella.data.read.sources import require_source
    from lamella.data.tokenize.chat import load_template

    held_out = _names(options, "eval_data")
    for name in [*options.data, *held_out]:
        require_source(name)
    if options.data:
        require_options_fit_sources(options, len(options.data), bool(held_out))
    if options.chat_template:
        load_template(options.chat_template)


def _names(options: ModelConfig, option: str) -> list[Any]:
    value = getattr(options, option, None) or []
    items = value if isinstance(value, list) else [value]
    return [item.get("name") if isinstance(item, Mapping) else item for item in items]
