"""The training loop and the parts that plug into it."""

from typing import TYPE_CHECKING

from lamella.lazy import lazy_exports

if TYPE_CHECKING:
    from lamella.loop import events, metrics
    from lamella.loop.checking import check
    from lamella.loop.config import JobConfig, RunConfig
    from lamella.loop.evaluation import evaluate
    from lamella.loop.forecast import plan
    from lamella.loop.prediction import predict
    from lamella.loop.providers import ModelProvider
    from lamella.loop.task import Inputs, Loss, Task
    from lamella.loop.trackers import Tracker
    from lamella.loop.trainer import Trainer

__all__ = [
    "Inputs",
    "JobConfig",
    "Loss",
    "ModelProvider",
    "RunConfig",
    "Task",
    "Tracker",
    "Trainer",
    "check",
    "evaluate",
    "events",
    "metrics",
    "plan",
    "predict",
]

__getattr__ = lazy_exports(
    __name__,
    modules=("events", "metrics"),
    checking=("check",),
    config=("JobConfig", "RunConfig"),
    forecast=("plan",),
    evaluation=("evaluate",),
    prediction=("predict",),
    providers=("ModelProvider",),
    task=("Inputs", "Loss", "Task"),
    trackers=("Tracker",),
    trainer=("Trainer",),
)
