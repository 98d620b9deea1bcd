"""Misspelt names and paths, refused before the seconds that importing torch takes.

The library makes each of these checks again when it gets there, with the same function or message.
"""

import ast
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lamella import built_in
from lamella.data.options import require_options_fit_sources
from lamella.errors import UserError
from lamella.generate.options import SamplingConfig
from lamella.options import DATA_OBJECTS, LISTED_OBJECTS, SINGLE_OBJECTS, JobConfig, ModelConfig, RunConfig
from lamella.paths import user_path
from lamella.references import is_reference, require_file
from lamella.state.destinations import require_place_for_results, require_place_for_run
from lamella.state.hub import is_cached, resolve_model
from lamella.state.run_signs import is_run


def check_early(options: ModelConfig, command: str) -> None:
    if "torch" in sys.modules:  # There is no wait to spare, and the program may have added tasks.
        return
    if options.layout.world_size == 1:  # Of several ranks only the first writes, perhaps on another node.
        _check_out(options)
    names = [name for option in (*SINGLE_OBJECTS, *LISTED_OBJECTS, *DATA_OBJECTS) for name in _names(options, option)]
    if references := [name for name in names if is_reference(name)]:
        for reference in references:
            require_file(reference)
        return  # A user's code may add tasks and make files as it is imported.

    if options.task:
        _check_task(options, options.task, runs=command in ("train", "eval"))
    for name in options.reward:
        built_in.find_reward(name)
    for name in _names(options, "passes"):
        if str(name) not in built_in.PASS_CLASSES:
            raise built_in.unknown_pass(name)
    if isinstance(options, JobConfig):
        _check_data(options)
    if not (isinstance(options, SamplingConfig) and is_run(user_path(options.model))):
        _check_model(options.model, options.revision)


def task_arguments(task: str) -> list[str]:
    """The arguments of a built-in task's class, read from its source, since importing it would load torch."""
    module, _, name = built_in.TASK_CLASSES[task].partition(":")
    source = Path(__file__).parents[2].joinpath(*module.split(".")).with_suffix(".py").read_bytes()
    (kind,) = (each for each in ast.parse(source).body if isinstance(each, ast.ClassDef) and each.name == name)
    constructors = [each for each in kind.body if isinstance(each, ast.FunctionDef) and each.name == "__init__"]
    return [argument.arg for each in constructors for argument in each.args.args[1:]]


def _check_task(options: ModelConfig, task: str, runs: bool) -> None:
    if task not in built_in.TASK_CLASSES:
        raise built_in.unknown_task(task)
    given = [pair.partition("=")[0] for pair in options.task_options]
    for name in given:
        if name.replace("-", "_") not in (known := task_arguments(task)):
            raise built_in.unknown_task_option(name, known)
    required = built_in.REQUIRED_OPTIONS.get(task, {}) if runs else {}
    for name, message in required.items():
        if not getattr(options, name) and name not in given:
            raise UserError(message)
    if "teacher" in required and "teacher" not in given and options.teacher:
        _check_model(options.teacher)


def _check_model(name: str, revision: str | None = None) -> None:
    if not is_cached(name):  # A cached one is no slip, and asking the Hub twice takes time.
        resolve_model(name, weights=False, revision=revision)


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
