"""The arguments of the built-in tasks. Nothing here imports torch, so `--task-options` are checked at once.

A task inherits its constructor from its class here, and sets itself up in `__post_init__`.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from lamella.errors import UserError
from lamella.options import DpoLoss, GroupSize
from lamella.ranges import Fraction, NonNegative, Positive, PositiveInt, Share, Size


class TaskOptions:
    axes: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        """A dataclass's constructor calls this only if it was there when the dataclass was made."""


@dataclass(eq=False)
class PreferenceOptions(TaskOptions):
    dpo_beta: Positive = 0.1
    dpo_loss: DpoLoss = "sigmoid"
    gamma: FiniteFloat = 0.5
    reference: str | None = None


@dataclass(eq=False)
class UnpairedOptions(TaskOptions):
    dpo_beta: Positive = 0.1
    desirable_weight: Annotated[FiniteFloat, Field(gt=0)] = 1.0
    undesirable_weight: Annotated[FiniteFloat, Field(gt=0)] = 1.0
    reference: str | None = None


@dataclass(eq=False)
class RewardOptions(TaskOptions):
    centering: Annotated[FiniteFloat, Field(ge=0)] = 0.0


@dataclass(eq=False)
class GrpoOptions(TaskOptions):
    axes = ("dp", "fsdp", "tp", "ep")

    reward: Sequence[Any] = ()
    reward_weights: Sequence[float] = ()
    group_size: GroupSize = 8
    max_new_tokens: Size = 256
    temperature: Positive = 1.0
    kl_beta: NonNegative = 0.0
    rollout: Any = None
    updates: Size = 1
    epsilon: Fraction = 0.2
    epsilon_high: NonNegative | None = None
    ratio: Literal["token", "sequence"] = "token"
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    scale_rewards: Literal["group", "batch", "none"] = "group"
    mask_cut_off: bool = False
    importance_cap: NonNegative = 2.0
    top_k: PositiveInt | None = None
    top_p: Share = 1.0
    eval_group_size: Size = 1
    greedy: bool = False


@dataclass(eq=False)
class DistillationOptions(TaskOptions):
    axes = ("dp", "fsdp")

    teacher: str | None = None
    temperature: Positive = 1.0
    max_new_tokens: Size = 256
    rollout: Any = None
    reverse: bool = False
    on_policy: bool = False
    teacher_quantize: Literal["nf4", "fp8"] | None = None
    pack: bool = True


@dataclass(eq=False)
class ClassificationOptions(TaskOptions):
    problem: Literal["single", "multi", "score"] | None = None
    classes: str = ""


@dataclass(eq=False)
class TaggingOptions(TaskOptions):
    classes: str = ""


@dataclass(eq=False)
class EmbeddingOptions(TaskOptions):
    temperature: Positive = 0.05


TASK_OPTIONS: dict[str, type[TaskOptions]] = {
    "sft": TaskOptions,
    "dpo": PreferenceOptions,
    "kto": UnpairedOptions,
    "reward": RewardOptions,
    "grpo": GrpoOptions,
    "distill": DistillationOptions,
    "classify": ClassificationOptions,
    "tag": TaggingOptions,
    "embed": EmbeddingOptions,
}


def read_task_options(kind: type, pairs: Sequence[str]) -> dict[str, Any]:
    """NAME=VALUE pairs as arguments of `kind`, each in the type of its annotation, or else of its default."""
    return dict(_argument(kind, pair) for pair in pairs)


def _argument(kind: type, pair: str) -> tuple[str, Any]:
    name, _, text = pair.partition("=")
    parameters = inspect.signature(kind, eval_str=True).parameters
    if (parameter := parameters.get(name.replace("-", "_"))) is None:
        raise UserError(f"The task has no option {name!r}. It has {', '.join(parameters) or 'none'}.")
    hints = parameter.annotation, type(parameter.default), str
    hint = next(each for each in hints if each not in (parameter.empty, type, type(None)))
    try:
        return parameter.name, TypeAdapter(hint).validate_python(text)
    except ValidationError as error:
        raise UserError(f"The task's option {name} cannot be {text!r}: {error.errors()[0]['msg']}.") from None
