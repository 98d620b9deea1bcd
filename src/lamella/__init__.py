"""Train and fine-tune PyTorch models on a laptop, one GPU or a cluster."""

from typing import TYPE_CHECKING

from lamella.errors import UserError
from lamella.lazy import lazy_exports

if TYPE_CHECKING:
    from lamella import backward, data, kernels, loop, models, optim, parallel, spmd, state
    from lamella.loop.checking import check
    from lamella.loop.evaluation import evaluate
    from lamella.loop.hugging_face.exporting import export_run
    from lamella.loop.memory.forecast import plan
    from lamella.loop.monitoring.report import write_report
    from lamella.loop.prediction import predict
    from lamella.loop.providers import ModelProvider
    from lamella.loop.tasks.base import Inputs, Loss, Task
    from lamella.loop.trainer import Trainer

__all__ = [
    "Inputs",
    "Loss",
    "ModelProvider",
    "Task",
    "Trainer",
    "UserError",
    "backward",
    "check",
    "data",
    "evaluate",
    "export_run",
    "kernels",
    "loop",
    "models",
    "optim",
    "parallel",
    "plan",
    "predict",
    "spmd",
    "state",
    "write_report",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    modules=("backward", "data", "kernels", "loop", "models", "optim", "parallel", "spmd", "state"),
    **{
        "loop.checking": ("check",),
        "loop.evaluation": ("evaluate",),
        "loop.hugging_face.exporting": ("export_run",),
        "loop.memory.forecast": ("plan",),
        "loop.monitoring.report": ("write_report",),
        "loop.prediction": ("predict",),
        "loop.providers": ("ModelProvider",),
        "loop.tasks.base": ("Inputs", "Loss", "Task"),
        "loop.trainer": ("Trainer",),
    },
)
