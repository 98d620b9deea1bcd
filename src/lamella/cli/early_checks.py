"""Misspelt names and paths, refused before the seconds that importing torch takes.

The library makes each of these checks again when it gets there, with the same function or message.
"""

import sys
from collections.abc import Mapping
from typing import Any

from lamella.built_in import PASS_CLASSES, TASK_CLASSES, unknown_pass, unknown_task
from lamella.data.options import require_options_fit_sources
from lamella.generate.options import SamplingConfig
from lamella.options import DATA_OBJECTS, LISTED_OBJECTS, SINGLE_OBJECTS, JobConfig, ModelConfig
from lamella.paths import user_path
from lamella.references import is_reference, require_file
from lamella.state.hub import is_cached, resolve_model
from lamella.state.run_signs import is_run


def check_early(options: ModelConfig) -> None:
    if "torch" in sys.modules:  # There is no wait to spare, and the program may have added tasks.
        return
    names = [name for option in (*SINGLE_OBJECTS, *LISTED_OBJECTS, *DATA_OBJECTS) for name in _names(options, option)]
    if references := [name for name in names if is_reference(name)]:
        for reference in references:
            require_file(reference)
        return  # A user's code may add tasks and make files as it is imported.

    if options.task and options.task not in TASK_CLASSES:
        raise unknown_task(options.task)
    for name in _names(options, "passes"):
        if str(name) not in PASS_CLASSES:
            raise unknown_pass(name)
    if isinstance(options, JobConfig):
        _check_data(options)
    is_a_run = isinstance(options, SamplingConfig) and is_run(user_path(options.model))
    if not (is_a_run or is_cached(options.model)):  # A cached one is no slip, and asking the Hub twice takes time.
        resolve_model(options.model, weights=False, revision=options.revision)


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
