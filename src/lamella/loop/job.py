"""What the user asked for, turned into objects: options, model provider, task and data sets."""

import gc
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any, Generic, TypeVar, cast

import torch
import torch.distributed as dist
from rich.console import Console
from torch import nn

from lamella.built_in import NOTHING_TO_SCORE
from lamella.data import TokenRows
from lamella.data.display import describe as describe_data
from lamella.errors import UserError
from lamella.loop.borrowing import borrowed_generators, borrowed_model
from lamella.loop.datasets import are_paths, find_data, load_datasets, open_stream, stream_datasets
from lamella.loop.engine import Engine, build_model
from lamella.loop.generation.answers import Answers
from lamella.loop.streams import Stream, is_stream
from lamella.optim import Schedule
from lamella.options import (
    DATA_OBJECTS,
    LISTED_OBJECTS,
    SINGLE_OBJECTS,
    ComputeOptions,
    JobConfig,
    LoraOptions,
    ModelConfig,
    RunConfig,
    flag,
)
from lamella.parallel import Mesh, Plan, launch
from lamella.parallel.launcher.slurm import adopt_slurm_task
from lamella.parallel.mesh import without_timeout
from lamella.pretrained.providers import ModelProvider, ModuleProvider
from lamella.references import describe, resolve
from lamella.tasks.base import Task
from lamella.tasks.registry import TASKS, make_task

T = TypeVar("T")
Config = TypeVar("Config", bound=ModelConfig, covariant=True)

_MOST_LOCAL_RANKS = 128


class Job(Generic[Config]):
    """Nothing is loaded until it is needed, and a job is pickled as its options, so it can travel to new ranks."""

    def __init__(self, kind: type[Config], options: Mapping[str, Any], *, predicts: bool = False) -> None:
        self._given = {name: value for name, value in options.items() if value is not None}
        if options.get("clip", 0) is None:  # Elsewhere None asks for the default, but here it can only mean off.
            self._given["clip"] = 0
        if isinstance(schedule := options.get("schedule"), Schedule):
            self._given["schedule"] = list(schedule.phases)
        self.config = kind.read(
            {name: _plain(name, value) for name, value in self._given.items() if name != "tokenizer"}
        )
        self._predicts = predicts

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_given", "config", "_predicts")}

    def object(self, name: str) -> Any:
        """An option's value as it was given or, for a reference, the object that it names."""
        value = self._given.get(name, getattr(self.config, name, None))
        if name not in LISTED_OBJECTS:
            return resolve(value)
        return [resolve(item) for item in (_listed(value))]

    @cached_property
    def provider(self) -> ModelProvider:
        if inspect.isclass(model := self.object("model")) and issubclass(model, ModelProvider):
            model = model()
        tokenizer, task = self._given.get("tokenizer"), self._named_task
        is_loaded = _is_hugging_face(model)
        has_own_task = task is not None and not isinstance(task, tuple(TASKS.values()))
        if isinstance(model, str | os.PathLike) or (is_loaded and not has_own_task):
            # Only a Hugging Face model pays for importing transformers.
            from lamella.pretrained.exportable import Exportable
            from lamella.pretrained.source import Source

            if is_loaded:
                from lamella.pretrained.loaded import LoadedModel

            source = LoadedModel(model, self.config, tokenizer) if is_loaded else Source(self.config, tokenizer)
            return Exportable(self.config, (task or Task).learning_rate_divisor, source)
        if not (isinstance(model, ModelProvider) or callable(model)):
            raise UserError(f"The model {self.config.model} is no id, folder, nn.Module, factory or ModelProvider.")
        if named := self.config.changed(
            [*LoraOptions.model_fields, "balancing_loss", "balancing_bias", "revision", "add_tokens"]
        ):
            raise UserError(
                f"{flag(named[0])} works on a Hugging Face model given by its id or folder, and {self.config.model} "
                f"{'runs as it is under a task' if is_loaded else 'is a model'} of your own. Give the id or folder, "
                "or leave the option out."
            )
        if is_loaded:
            from lamella.pretrained.loaded import TransformersModule

            return TransformersModule(model, tokenizer)
        provider = model if isinstance(model, ModelProvider) else ModuleProvider(model)
        if tokenizer is not None:
            from lamella.pretrained.source import as_tokenizer

            provider.tokenizer = as_tokenizer(tokenizer)
        return provider

    @cached_property
    def task(self) -> Task:
        return self._named_task or make_task(self.provider.default_task, self.config)

    @cached_property
    def _named_task(self) -> Task | None:
        objects = {name: self.object(name) for name in ("reward", "rollout")}
        return make_task(self.object("task"), self.config, objects) if self.config.task else None

    @cached_property
    def datasets(self: "Job[JobConfig]") -> list[Any]:
        """The data set, followed by the held-out one if there is one."""
        held_out = find_data(self.object("eval_data"))
        if self.stream and isinstance(self.config, RunConfig):
            return stream_datasets(self.stream, held_out, self.config, self.provider, self.task.rows)
        return load_datasets(self._data, held_out, self.config, self.provider, self.task.rows, self._predicts)

    @cached_property
    def stream(self) -> Stream | None:
        """The training data, if it is a stream. Its first window then stands for it in `datasets`."""
        if not (isinstance(self.config, RunConfig) and is_stream(self._data)):
            return None
        if self.task._reads_all_rows_first:
            raise UserError(f"The task {self.config.task} reads all rows before it trains. Give files, not a stream.")
        return open_stream(self._data, self.config, self.provider, self.task.rows)

    @cached_property
    def answers(self: "Job[JobConfig]") -> Answers | None:
        """What scores generated answers at each evaluation, if there is a `reward` that the task does not read."""
        config = self.config
        if not config.reward or "reward" in self.task.flags:
            return None
        if self.task.model_head(()).kind != "language":
            raise UserError("--reward scores generated text, and this task's model writes none. Leave it out.")
        held_out = find_data(self.object("eval_data"))
        if isinstance(config, RunConfig) and held_out is None and not config.eval_fraction:
            raise UserError(NOTHING_TO_SCORE)
        return Answers(self._data if held_out is None else held_out, config, self.provider, self.object("reward"))

    def evaluate(self: "Job[JobConfig]", engine: Engine) -> dict[str, Any]:
        """The results on the last data set."""
        dataset = self.datasets[-1]
        return engine.evaluate(dataset) | (self.answers.score(engine, dataset) if self.answers else {})

    @cached_property
    def _data(self) -> Any:
        return find_data(self.object("data"))

    def show_data(self: "Job[JobConfig]", samples: int = 1, stderr: bool = True) -> None:
        console = Console(stderr=stderr, soft_wrap=True)
        titles = "The start of the stream" if self.stream else "Data", "Held-out data"
        for dataset, title, count in zip(self.datasets, titles, (samples, 0), strict=False):
            if isinstance(dataset, TokenRows):
                console.print(describe_data(dataset, self.provider.tokenizer, title, count))

    @property
    def hyperparameters(self: "Job[JobConfig]") -> dict[str, Any]:
        """Those of the providers, the task and the data set, by owner."""
        owners = {"model": self.provider, "task": self.task, "data": self.datasets[0]}
        owners |= {name: self.object(name) for name in ("optimizer", "schedule")}
        found = {name: getattr(owner, "hyperparameters", {}) for name, owner in owners.items()}
        return {f"{name}_settings": dict(settings) for name, settings in found.items() if settings}

    def build_model(self, on_gpu: bool = False) -> tuple[nn.Module, Plan]:
        dataset = cast("Job[JobConfig]", self).datasets[0] if isinstance(self.config, JobConfig) else None
        return build_model(self.config, self.provider, self.task, dataset, on_gpu)

    @contextmanager
    def engine(self: "Job[JobConfig]", mesh: Mesh) -> Iterator[Engine]:
        with ExitStack() as stack:
            yield Engine(self.config, self.provider, self.task, self.datasets, self.object("passes"), mesh, stack)

    def start_task_on(self: "Job[JobConfig]", model: str, mesh: Mesh) -> None:
        """Give the task's `start` another model with this job's data, and free that model again."""
        kept = {name: value for name, value in self._given.items() if name in ComputeOptions.model_fields}
        other = Job(
            JobConfig, kept | {"model": model, "data": self.config.data, "allow_pickle": self.config.allow_pickle}
        )
        ours, theirs = (each.tokenizer and each.tokenizer.get_vocab() for each in (self.provider, other.provider))
        if ours and theirs and ours != theirs:
            raise UserError(f"{model} has another vocabulary than {self.config.model}, so it cannot be the reference.")
        with ExitStack() as stack:
            Engine(other.config, other.provider, self.task, self.datasets, (), mesh, stack)
        gc.collect()

    @property
    def module(self) -> nn.Module | None:
        """The model, if it was given as an `nn.Module`."""
        source = self.provider.source if isinstance(self.provider, ModuleProvider) else None
        return source if isinstance(source, nn.Module) else None

    @contextmanager
    def preserving_module(self) -> Iterator[None]:
        """For a job that does not train: restore a model that was given as a module afterwards."""
        is_spread = self.config.layout.world_size > 1 and not self.starts_ranks  # which cannot be undone
        with nullcontext() if self.module is None or is_spread else borrowed_model(self.module):
            yield

    @property
    def starts_ranks(self) -> bool:
        ranks = self.config.layout.world_size
        return ranks > 1 and not (dist.is_initialized() or "RANK" in os.environ or adopt_slurm_task(ranks))

    def on_every_rank(self: "Job[JobConfig]", function: Callable[[], T]) -> T:
        """Call `function` here if this process is a rank, or the only one. Otherwise start the ranks to call it."""
        if not self.starts_ranks:
            return function()
        if self.config.layout.world_size > _MOST_LOCAL_RANKS:
            raise UserError(
                f"--parallel {self.config.parallel} needs {self.config.layout.world_size:,} ranks, and Lamella starts "
                f"at most {_MOST_LOCAL_RANKS} on one machine. Start them with torchrun, or give a smaller layout."
            )
        # Building here first reports mistakes before any rank starts, and fills the token cache for the ranks.
        with borrowed_generators():
            self.build_model()
        return launch(function, self.config.layout.world_size)

    @contextmanager
    def running(self: "Job[JobConfig]") -> Iterator[Mesh]:
        """Join the other ranks for the length of the job."""
        with borrowed_generators(), Mesh.start(self.config.layout, self.config.device, self.config.timeout) as mesh:
            # Each node may have caches of its own, so one may tokenize or download long after the others are done.
            with without_timeout(mesh):
                self.datasets, self.answers  # noqa: B018
                if mesh.layout.world_size > 1:
                    self.provider.identity  # noqa: B018 (it reads the weights)
            if mesh.is_main and not self.config.quiet:
                self.show_data()
            try:
                yield mesh
            except torch.OutOfMemoryError as error:
                raise UserError(
                    f"The device ran out of memory ({str(error).partition('. ')[0]}). Checkpoints are intact. Give a "
                    "--memory below what it has, for a plan with more room to spare, or a smaller --micro-batch-size."
                ) from error
            except ValueError as error:
                if not str(error).startswith("Expected more than 1 value per channel"):
                    raise
                raise UserError(
                    "BatchNorm cannot train on a microbatch of one row. Give --drop-last, and a --batch-size and "
                    "--micro-batch-size that leave each rank at least two rows at a time."
                ) from error
            finally:
                self.task.finalize()


def _listed(value: Any) -> Sequence[Any]:
    return [value] if isinstance(value, str | os.PathLike) or callable(value) else value or ()


def _plain(name: str, value: Any) -> Any:
    """An option's value as the config keeps it."""
    kind = value if inspect.isclass(value) else type(value)
    if issubclass(kind, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        raise UserError(
            f"Give {name} as a function, not as {'the class' if kind is value else 'a built'} {kind.__name__}: the "
            "parameters exist only once the model is laid out. An optimizer's takes (model, total_steps), and a "
            "schedule's (optimizer, total_steps)."
        )
    if name in DATA_OBJECTS:
        return [describe(item) for item in (value if are_paths(value) else [value])]
    if name in LISTED_OBJECTS and (isinstance(value, list | tuple | os.PathLike) or callable(value)):
        return [item if isinstance(item, Mapping) else describe(item) for item in _listed(value)]
    is_object = callable(value) or isinstance(value, os.PathLike | Task | ModelProvider)
    return describe(value) if name in SINGLE_OBJECTS and is_object else value


def _is_hugging_face(model: Any) -> bool:
    """Whether its class is one of transformers', perhaps inside PEFT's. A subclass is a model of the user's own."""
    if type(model).__module__.startswith("peft.") and hasattr(model, "get_base_model"):
        model = model.get_base_model()
    return (
        isinstance(model, nn.Module)
        and type(model).__module__.startswith("transformers.models.")
        and hasattr(model, "save_pretrained")
    )
