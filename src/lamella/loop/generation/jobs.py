"""What `generate` and `chat` share: the model that is meant, its job and its sampler."""

import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from lamella.errors import UserError
from lamella.generate.options import SamplingConfig
from lamella.generate.prompts import stop_tokens
from lamella.generate.requests import Sampling
from lamella.generate.sampler import Sampler
from lamella.loop.engine import Engine
from lamella.loop.generation.prompts import load_prompts
from lamella.loop.job import Job
from lamella.options import read_yaml
from lamella.paths import user_path
from lamella.state.run_folder import RunFolder
from lamella.state.run_signs import is_run
from lamella.tasks.completing import Completing


class SamplingJob(Job[Any]):
    """A job whose data are prompts."""

    def __init__(self, kind: type[SamplingConfig], options: Mapping[str, Any], task: Completing) -> None:
        if options.get("task") is not None:
            raise UserError("Generation has no use for --task.")
        super().__init__(kind, {**options, "task": task})
        if self.provider.default_task != "sft":
            raise UserError(
                f"{self.config.model} is a model for the task {self.provider.default_task}, and has no head that "
                "writes text. Use lamella predict."
            )

    @cached_property
    def datasets(self) -> list[Any]:
        return [load_prompts(self._data, self.config, self.provider, Completing.rows, predict=True)]


def start_sampling(engine: Engine) -> tuple[Sampler, Sampling]:
    config: Any = engine.config
    sampler = Sampler(
        engine.model, engine.provider.tokenizer, slots=engine.memory.slots, cuda_graphs=config.cuda_graphs
    )
    choice = {name: getattr(config, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p", "seed")}
    return sampler, Sampling(**choice, stop_tokens=stop_tokens(engine.provider), stop_strings=config.stop)


@contextmanager
def model_of_run(options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The options with a run's folder replaced by its model, which gets the system prompt that it was trained with.

    A run that has not ended is exported from its last checkpoint, for the time being.
    """
    given = {name: value for name, value in options.items() if value is not None}
    if not isinstance(name := given.get("model"), str | PathLike) or not is_run(user_path(name)):
        yield given
        return
    run = RunFolder(user_path(name))
    with ExitStack() as stack:
        if not (model := run.model).is_dir():
            from lamella.pretrained.exporting import export_run  # It imports transformers.

            print(f"{name} has not ended, so this is the model of its last checkpoint.", file=sys.stderr)
            export_run(run.path, model := Path(stack.enter_context(tempfile.TemporaryDirectory()), "model"))
        trained = read_yaml(run.config) if run.config.is_file() else {}
        yield {"system_prompt": trained.get("system_prompt")} | given | {"model": str(model)}
