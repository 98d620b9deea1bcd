"""Train and fine-tune PyTorch models on a laptop, one GPU or a cluster."""

from typing import TYPE_CHECKING

from lamella.errors import UserError
from lamella.lazy import lazy_exports

if TYPE_CHECKING:
    from lamella import backward, data, kernels, loop, models, optim, parallel, spmd, state
    from lamella.loop import Inputs, Loss, ModelProvider, Task, Trainer, check, evaluate, predict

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
    "kernels",
    "loop",
    "models",
    "optim",
    "parallel",
    "predict",
    "spmd",
    "state",
]

__getattr__ = lazy_exports(
    __name__,
    modules=("backward", "data", "kernels", "loop", "models", "optim", "parallel", "spmd", "state"),
    loop=("Inputs", "Loss", "ModelProvider", "Task", "Trainer", "check", "evaluate", "predict"),
)
