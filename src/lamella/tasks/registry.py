"""The built-in tasks by name, and how a task gets its options."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import Any

from lamella.built_in import TASK_CLASSES, unknown_task
from lamella.errors import UserError
from lamella.options import ModelOptions
from lamella.task_options import read_task_options
from lamella.tasks.base import FunctionTask, Task

TASKS: dict[str, type[Task]] = {name: resolve_name(place) for name, place in TASK_CLASSES.items()}


def make_task(given: Any, config: ModelOptions, objects: Mapping[str, Any] = {}) -> Task:
    """`given` is a task's name, its class, the task itself, or a loss function. `objects` stand for options' names."""
    kind: Any = TASKS.get(given) if isinstance(given, str) else given
    if isinstance(kind, type) and issubclass(kind, Task):
        flagged = {name: objects.get(name, getattr(config, name)) for name in kind.flags} | own_defaults(kind, config)
        return kind(**flagged | read_task_options(kind, config.task_options))
    if not (isinstance(kind, Task) or callable(kind)):
        raise unknown_task(given, TASKS)
    if config.task_options:
        raise UserError(f"--task-options go to a task's constructor, and {config.task} is no class. Leave them out.")
    return kind if isinstance(kind, Task) else FunctionTask(kind)


def own_defaults(kind: type[Task], config: ModelOptions) -> dict[str, Any]:
    """The task's own defaults, for those of its flags that were not given."""
    return {name: value for name, value in kind.defaults.items() if name not in config.model_fields_set}


def idle_flags(task: Task) -> Iterator[tuple[str, str]]:
    """Each option that only other tasks read, with the names of those."""
    for option in sorted({each for kind in TASKS.values() for each in kind.flags} - set(task.flags)):
        yield option, " or ".join(name for name, kind in TASKS.items() if option in kind.flags)
