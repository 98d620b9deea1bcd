"""What a model is asked to do with a batch."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lamella.backward.blocks import map_tensors
from lamella.data.row_formats import LANGUAGE, row_format
from lamella.data.tokenize.shapes import RowFormat
from lamella.errors import UserError
from lamella.models.inputs import Inputs
from lamella.models.parts.head import Head
from lamella.options import JobConfig, ModelConfig
from lamella.parallel import Layout, Mesh, ParallelModel
from lamella.parallel.layout import axes_beyond
from lamella.pretrained.providers import ModelProvider
from lamella.tasks.arguments import match_arguments
from lamella.tasks.metrics import Metric


@dataclass(frozen=True)
class Loss:
    """A loss as a sum and what it was summed over, so that it adds up exactly over microbatches and ranks.

    The loss of a step is the sum of its totals over the sum of its weights.
    """

    total: Tensor
    weight: Tensor | float


def checked_loss(loss: Any) -> Loss:
    if not isinstance(loss, Loss) or not isinstance(loss.total, Tensor) or loss.total.numel() != 1:
        raise UserError("A task's loss must be lamella.Loss(total=a summed scalar tensor, weight=its count).")
    last_operation = loss.total.grad_fn
    # torch's loss functions record their reduction, as 1 for the default "mean".
    if type(last_operation).__name__ == "MeanBackward0" or getattr(last_operation, "_saved_reduction", None) == 1:
        warnings.warn(
            "The total of the task's Loss is a mean, so the result depends on the size of the microbatches. "
            'Give a sum, as with reduction="sum", and its count as the weight.',
            stacklevel=1,
        )
    return loss


# Enough to fill a GPU. A larger microbatch would only add blank rows, or to a second model's memory.
_MICROBATCH_TOKENS = 16384
DEFAULT_SEQ_LEN = 2048


@dataclass(frozen=True)
class Demands:
    """For the memory plan of a task that makes its own rows, or holds more than the model."""

    rows: int
    """In a step, over all ranks."""
    length: int
    reserved: Mapping[str, int] = field(default_factory=dict)
    """The bytes that it holds on each device, by what they are for."""
    copies_weights: bool = False
    """Whether it keeps a copy of the weights that train."""

    @classmethod
    def of_rows(cls, config: ModelConfig, provider: ModelProvider, datasets: Sequence[Any]) -> "Demands":
        """For the data's own rows."""
        length = getattr(datasets[0] if datasets else config, "seq_len", None)
        rows = min([config.batch_size, *map(len, datasets[:1])])
        return cls(rows, length or min(DEFAULT_SEQ_LEN, provider.max_length or DEFAULT_SEQ_LEN))

    @property
    def largest_microbatch(self) -> int:
        return max(_MICROBATCH_TOKENS // self.length, 1)


class Rollout(NamedTuple):
    """What a step runs, as `Task.roll_out` gives it."""

    microbatches: Sequence[Any]
    record: dict[str, Any]
    """For the step's line of `metrics.jsonl`."""


class RolloutError(UserError):
    """Raised by all ranks together, before the step has changed anything, so that the run can still be saved."""


class RunState(NamedTuple):
    """How far a run has come, under the names that TRL's reward functions know."""

    global_step: int = 0
    max_steps: int = 0


class Engine(Protocol):
    """What a task may use of `lamella.loop.Engine`."""

    config: JobConfig
    model: ParallelModel
    mesh: Mesh
    provider: ModelProvider
    dtype: torch.dtype
    memory: Any
    run_state: RunState

    def microbatches(self, batches: Iterable[Any], seed: int) -> list[Any]: ...

    def epoch(self, dataset: Any) -> Iterator[Sequence[Any]]: ...

    def run(self, shares: Sequence[Any], finish: Callable[..., Tensor], train: bool) -> None: ...

    def evaluating(self) -> AbstractContextManager[None]: ...


class Task:
    """Turns a batch into the model's inputs, and its outputs into a loss. Only `loss` has to be written.

    `state` is a fresh dict for each microbatch, to carry anything from `inputs` to the later methods: under
    pipelining, several microbatches are under way at once.
    """

    rows: str | RowFormat = "sft"
    """How data files are read for this task: sft, dpo, classify, embed, or a `RowFormat` of its own."""

    flags: tuple[str, ...] = ()
    """The job's options that the constructor takes, by their names. Its other arguments come from --task-options."""

    defaults: Mapping[str, Any] = {}
    """For those of its `flags` whose usual default is meant for another task."""

    learning_rate_divisor: float = 1
    """A Hugging Face model's default learning rate is divided by this."""

    fused_loss: bool = False
    """Whether `inputs` gives the language head its targets, so that a plan needs no room for whole logits."""

    axes: tuple[str, ...] | None = None
    """The axes that a layout may have, if not all."""

    samples_replies: bool = False
    """Whether its rows are prompts, which `roll_out` completes. The plan then has room for a KV cache."""

    steps_per_batch: int = 1
    """How many steps in a row get the same batch of the data."""

    _reads_all_rows_first = False  # in `start`, which a stream does not allow

    metrics: Mapping[str, Metric] = {}
    """Summed over all ranks and reported with each step and each evaluation."""

    @property
    def weighs_examples(self) -> bool:
        """Whether the loss's weight counts examples, not targets. The experts' balancing loss is weighted alike."""
        return row_format(self.rows) is not LANGUAGE

    def refused_axes(self, layout: Layout) -> list[str]:
        """Those of the layout's axes that are not among `axes`."""
        return axes_beyond(layout, self.axes)

    def model_head(self, classes: Sequence[str]) -> Head:
        """The head that a Hugging Face model gets. `classes` are the data's; a run that is only planned has none."""
        rows = row_format(self.rows)
        if rows.has_targets or self.samples_replies:
            return Head("language")
        return Head("classifier", tuple(classes or ("0", "1"))) if rows.has_labels else Head("none")

    def demands(
        self, config: ModelConfig, provider: ModelProvider, model: nn.Module, datasets: Sequence[Any]
    ) -> Demands | None:
        """Called before the plan is made, when `model` has no weights. A run that is only planned has no `datasets`."""
        return None

    def start(self, engine: Engine, datasets: Sequence[Any]) -> None:
        """Called once the model has its initial weights, before a checkpoint replaces them."""

    def roll_out(self, engine: Engine, dataset: Any, shares: Sequence[Any], train: bool) -> Rollout:
        """The microbatches to run in place of the data's `shares`. All ranks call it, and must give as many."""
        return Rollout(shares, {})

    def prepare(self, batch: Any) -> Any:
        """Called while the batch is still on the host, where reading its values does not stall the GPU."""
        return batch

    def inputs(self, model: nn.Module, batch: Any, state: dict[str, Any]) -> Inputs:
        """By default: the whole batch if `forward` names `batch`, or else the entries that it names.

        If these leave its first argument open, that gets the batch's first entry. A tuple fills the arguments that
        have no default. Floats take the model's dtype.
        """
        dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
        dtype = min(dtypes, key=lambda each: each.itemsize, default=torch.float32)
        return Inputs(*match_arguments(model, _cast_floats(batch, dtype)))

    def loss(self, outputs: Any, batch: Any, state: dict[str, Any]) -> Loss:
        raise NotImplementedError(f"{type(self).__name__} must define loss(outputs, batch, state).")

    def measure(self, outputs: Any, batch: Any, state: dict[str, Any]) -> None:
        """Update `metrics`. Called after `loss`, without gradients."""

    def prepare_evaluation(self, config: JobConfig) -> str | None:
        """Called first by `evaluate`, with its options. It may name a reference model, for an earlier `start`."""
        return None

    def evaluation_results(self, results: dict[str, Any]) -> dict[str, Any]:
        """What `evaluate` reports, from the loss, its weight and the metrics."""
        return results

    def predictions(self, outputs: Any, batch: Any, state: dict[str, Any]) -> list[dict[str, Any]]:
        """For `predict`: JSON values for each of the batch's rows, or for the input rows that their `row` names."""
        if not isinstance(outputs, Tensor):
            raise UserError(f"The model's outputs are no tensor, so {type(self).__name__} must define `predictions`.")
        return [{"output": row} for row in outputs.tolist()]

    def join(self, pieces: list[dict[str, Any]]) -> dict[str, Any]:
        """An input row's result from its predictions. There are several if a long text was split."""
        return pieces[0]

    def sample(self, engine: Engine, dataset: Any, count: int) -> list[dict[str, str]]:
        """For `--samples`: a `prompt` and the model's `reply` for some rows of the held-out data."""
        raise UserError("This task generates no samples. Leave --samples out.")

    def state_dict(self) -> dict[str, Any]:
        """Tensors and JSON values to keep in each checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""

    def finalize(self) -> None:
        """Called when the job ends, for any reason."""

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """Sent to the trackers."""
        return {}


class FunctionTask(Task):
    """A task given as a plain `loss(outputs, batch)`. It gets the outputs in float32, whatever the model's dtype."""

    def __init__(self, function: Callable[[Any, Any], Loss]) -> None:
        self.function = function

    def loss(self, outputs: Any, batch: Any, state: dict[str, Any]) -> Loss:
        return self.function(_cast_floats(outputs, torch.float32), batch)


def _cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree)
