"""The options of a job. Each is a keyword argument, a flag and a YAML key. Nothing here imports torch."""

import difflib
import glob
import os
import re
import reprlib
import warnings
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from lamella.data.options import DataOptions
from lamella.errors import UserError
from lamella.goal import Goal
from lamella.optim.groups import ParameterGroup
from lamella.optim.schedule import Phase, Schedule, preset
from lamella.parallel.layout import Layout
from lamella.paths import user_path
from lamella.plain_yaml import load_yaml
from lamella.ranges import (
    LARGEST_FLOAT,
    MAX_RANKS,
    Fraction,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveInt,
    Size,
    describe_range,
)

DpoLoss = Literal["sigmoid", "ipo", "orpo", "simpo"]
GroupSize = Annotated[int, Field(ge=2, le=2**16)]

_BYTES = {f"{prefix}b": 1000**power for power, prefix in enumerate(("", *"kmgt"))}
_BYTES |= {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}

_LISTS_OF_NAMES = (
    "add_tokens",
    "data",
    "eval_data",
    "lora_targets",
    "lora_full",
    "trackers",
    "task_options",
    "image_options",
    "reward",
)

# These options may be Python objects, of which the config keeps only a name.
SINGLE_OBJECTS = ("model", "task", "optimizer", "schedule", "rollout", "teacher")
LISTED_OBJECTS = ("trackers", "passes", "reward")
DATA_OBJECTS = ("data", "eval_data")

# Checked here, so that a slip is answered before torch loads.
CHOICES = {
    "optimizer": ("adamw", "adam", "sgd", "muon"),
    "schedule": ("constant", "linear", "cosine", "wsd"),
    "trackers": ("tensorboard", "wandb", "mlflow", "aim"),
    "pipeline_schedule": ("gpipe", "1f1b", "interleaved-1f1b", "looped-bfs", "zero-bubble", "zbv", "dualpipev"),
}
_PROBLEMS_SHOWN = 10
_LARGEST_FILE = 2**22
_QUOTE = reprlib.Repr()
_QUOTE.maxstring, _QUOTE.maxlevel = 200, 2

# The names that transformers and TRL give to our options. They are suggested, not accepted: the meanings differ.
KNOWN_ELSEWHERE_AS = {
    "learning_rate": "lr",
    "output_dir": "out",
    "model_name_or_path": "model",
    "dataset": "data",
    "dataset_name": "data",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "max_length": "seq_len",
    "max_seq_length": "seq_len",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "micro_batch_size",
    "gradient_checkpointing": "policy",
    "lr_scheduler_type": "schedule",
    "warmup_steps": "warmup",
    "max_grad_norm": "clip",
    "save_steps": "save_every",
    "report_to": "trackers",
    "metric_for_best_model": "keep_best",
    "load_best_model_at_end": "keep_best",
    "early_stopping_patience": "patience",
    "bf16": "dtype",
    "lora_r": "lora_rank",
    "use_dora": "dora",
    "load_in_4bit": "quantize",
    "reward_funcs": "reward",
    "num_generations": "group_size",
    "max_completion_length": "max_new_tokens",
}


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    @field_validator(*_LISTS_OF_NAMES, mode="before", check_fields=False)
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("*")
    @classmethod
    def _check_text(cls, value: Any, info: ValidationInfo) -> Any:
        choices = CHOICES.get(info.field_name or "", ())
        for item in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(item, str | Path):
                continue
            if "\0" in (text := str(item)):
                raise ValueError("It holds a NUL character.")
            text.encode(errors="surrogateescape")  # Its ValueError refuses half of a surrogate pair.
            is_object = ":" in text or text.startswith("<")  # file.py:name, or the description of a Python object
            if choices and text not in choices and not is_object:
                similar = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(text, choices, n=1))
                raise ValueError(f"Choose one of {', '.join(choices)}.{similar}")
        return value

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        """Validate options, turning what is wrong with them into one `UserError`."""
        if unused := [name for name in values if name in RunConfig.model_fields and name not in cls.model_fields]:
            more = f" and {len(unused) - 3} more" * (len(unused) > 3)
            raise UserError(f"Unlike training, this has no use for {', '.join(map(flag, unused[:3]))}{more}.")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError("\n".join(dict.fromkeys(map(cls._explain, error.errors()[:_PROBLEMS_SHOWN])))) from None

    def changed(self, names: Iterable[str]) -> list[str]:
        """Those of these options that do not have their default. A run's `config.yaml` names them all."""
        return [name for name in names if getattr(self, name) != type(self).model_fields[name].default]

    @classmethod
    def _explain(cls, problem: Any) -> str:
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return message
        name = str(problem["loc"][0])
        if problem["type"] == "missing" and len(problem["loc"]) == 1:
            return f"{flag(name)} is required."
        if name not in cls.model_fields:
            similar = difflib.get_close_matches(KNOWN_ELSEWHERE_AS.get(name, name), cls.model_fields, n=1)
            return f"There is no option {name!r}." + (f" Did you mean {similar[0]!r}?" if similar else "")
        place = "".join(f"[{part!r}]" for part in problem["loc"][1:])
        if problem["type"].startswith(("greater_than", "less_than")):
            message = f"its range is {describe_range(cls.model_fields[name])}."
        return f"{flag(name)}{place} cannot be {_QUOTE.repr(problem['input'])}: {message[0].lower()}{message[1:]}"


class ModelOptions(Options):
    """Which model, and what it is asked to do."""

    model: str
    """A Hugging Face model id or folder, or your own model or provider as file.py:name."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub. A run records the commit, and resumes with it."""
    task: str | None = None
    """sft, dpo, kto, reward, grpo, distill, classify, tag, embed, or file.py:name. By default what the head is for."""
    task_options: tuple[str, ...] = ()
    """NAME=VALUE pairs for the task's options that have no flag, which are the arguments of its class."""
    dpo_beta: Positive = 0.1
    """How closely dpo and kto hold the model to the one that it began from."""
    dpo_loss: DpoLoss = "sigmoid"
    """The loss of dpo. sigmoid is DPO's own; orpo and simpo need no reference model."""
    temperature: Positive = 0.05
    """Divides the cosines in embed's loss, and the logits in grpo and distill, where it is 1 by default."""
    reward: list[str] = []
    """What scores completions: exact_match, final_number, a function as file.py:name, or a reward model."""
    reward_weights: tuple[Annotated[float, Field(ge=-LARGEST_FLOAT, le=LARGEST_FLOAT)], ...] = ()
    """A weight for each --reward. By default all are 1."""
    group_size: GroupSize = 8
    """The completions that grpo samples for each prompt, and compares."""
    max_new_tokens: Size = 256
    """The most tokens in a sampled completion."""
    kl_beta: NonNegative = 0.0
    """The weight of grpo's KL penalty to the model as the run began."""
    rollout: str | None = None
    """Your own function that samples the completions, as file.py:name, for tools or another engine."""
    teacher: str | None = None
    """The id or folder of the model that distill learns from."""
    balancing_loss: NonNegative | None = None
    """The weight of the loss that evens the experts' load. By default the config's, if it sets output_router_logits."""
    balancing_bias: NonNegative | None = None
    """Even the experts' load by a bias on their choice that moves so far a step. transformers ignores the bias."""
    train_vision: Literal["projector", "all"] | None = None
    """With images: also train the projector, or it and the vision tower. By default both are frozen."""
    image_options: tuple[str, ...] = ()
    """NAME=VALUE pairs for the model's image processor, such as size.longest_edge=1024. The export keeps them."""
    from_scratch: bool = False
    """Initialise the model from its config, without reading weights."""
    add_tokens: list[str] = []
    """New tokens for the tokenizer and the embedding. Each starts as the mean of the tokens that spelt it."""
    allow_pickle: bool = False
    """Accept weights that exist only as PyTorch .bin files."""

    @field_validator("task_options", "image_options", mode="before")
    @classmethod
    def _as_pairs(cls, value: Any) -> Any:
        return [f"{name}={item}" for name, item in value.items()] if isinstance(value, dict) else value


class LoraOptions(Options):
    """Low-rank adaptation."""

    lora_rank: Annotated[int, Field(ge=1, le=2**16)] | None = None
    """Freeze the model, and train low-rank adapters of this rank on its linear layers."""
    lora_alpha: Positive | None = None
    """An adapter's output is scaled by alpha / rank. By default twice the rank."""
    lora_dropout: Fraction | None = None
    """Dropout on an adapter's input. By default none."""
    lora_targets: list[str] = []
    """The layers to adapt, named as in PEFT, such as q_proj v_proj. By default all linear layers but the head."""
    lora_full: list[str] = []
    """Modules to train in full beside the adapters, such as embed_tokens lm_head."""
    dora: bool = False
    """Make the adapters DoRA's, which also learn the length of each row of a weight."""
    quantize: Literal["nf4", "fp8"] | None = None
    """Store the frozen weights in 4 bits, as QLoRA does, or in 8. Training with it needs --lora-rank."""
    adapter: str | None = None
    """A PEFT adapter's folder or id, to run or to go on training. It brings its own rank, alpha and targets."""

    @field_validator("lora_targets")
    @classmethod
    def _all_by_default(cls, names: list[str]) -> list[str]:
        return [] if names == ["all-linear"] else names  # PEFT's name for it

    @property
    def uses_lora(self) -> bool:
        return self.lora_rank is not None or self.adapter is not None

    @model_validator(mode="after")
    def _one_adapter(self) -> Self:
        settings = ("lora_rank", "lora_alpha", "lora_targets", "lora_full", "dora", "lora_dropout")
        given = [flag(name) for name in self.changed(settings)]
        if given and not self.uses_lora:
            raise ValueError(f"{given[0]} needs --lora-rank.")
        if self.adapter is not None and given[:1] not in ([], ["--lora-dropout"]):
            raise ValueError(f"An --adapter brings its own settings. Leave out {given[0]}.")
        return self


class ComputeOptions(Options):
    """Where and in what portions the model is computed."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Of parameters and activations. auto: float32 on a CPU, bfloat16 on a GPU, float16 on one without it."""
    fp8: bool = False
    """Run the blocks' linear layers and experts as scaled fp8 matmuls, forward and backward."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto: a GPU if there is one."""
    seed: Annotated[int, Field(ge=-(2**63), le=2**64 - 1)] = 0
    """Decides the data order, initialisation, dropout and rounding noise."""
    batch_size: Size = 8
    """Packed rows per optimizer step, over all ranks. For a task that samples, prompts."""
    micro_batch_size: PositiveInt | None = None
    """Rows per forward pass on a rank. By default chosen to fit."""
    memory: str | None = None
    """The memory to fit in on each device, such as 40GiB. By default what the device has free."""
    host_memory: str | None = None
    """The host memory to fit in, such as 120GiB. By default what the job may use."""
    parallel: str = Field(default="", validate_default=True)
    """The layout, such as fsdp=2,tp=2. The axes are dp, fsdp, tp, cp, pp and ep."""
    pipeline_schedule: str = "1f1b"
    """gpipe, 1f1b, interleaved-1f1b, looped-bfs, zero-bubble, zbv or dualpipev."""
    timeout: Annotated[float, Field(gt=0, le=1e9)] = 600
    """Seconds after which a rank that does not answer ends the job."""

    @field_validator("parallel")
    @classmethod
    def _normal_layout(cls, text: str) -> str:
        layout = Layout.parse(text)
        if max(layout.world_size, layout.ep) > MAX_RANKS:
            raise ValueError(f"A layout has at most {MAX_RANKS:,} ranks.")
        return str(layout)

    @field_validator("memory", "host_memory")
    @classmethod
    def _readable_size(cls, text: str | None) -> str | None:
        if text is not None:
            parse_bytes(text)
        return text

    @property
    def layout(self) -> Layout:
        return Layout.parse(self.parallel)


class ModelConfig(ComputeOptions, LoraOptions, ModelOptions):
    """A model, laid out and ready to compute."""

    @model_validator(mode="after")
    def _quantized_weights_are_frozen(self) -> Self:
        if self.quantize and isinstance(self, UpdateConfig) and not self.uses_lora:
            raise ValueError("--quantize is for frozen weights, so training with it needs --lora-rank.")
        if self.quantize and self.fp8:
            raise ValueError("--fp8 speeds up the matmuls of 16-bit weights, and --quantize shrinks them. Choose one.")
        return self


class JobConfig(DataOptions, ModelConfig):
    """A model and the data to run it on."""

    data: list[str]
    """Files, folders or globs, or your own data set as file.py:name."""
    workers: Annotated[int, Field(ge=0, le=256)] = 0
    """Processes that read batches ahead, for a data set whose rows are slow to make."""
    quiet: bool = False
    """Show no progress."""


class UpdateConfig(Options):
    """How gradients are made and applied."""

    optimizer: str = "adamw"
    """adamw, adam, sgd, muon, or your own provider as file.py:name."""
    lr: NonNegative | None = None
    """The peak learning rate. By default derived from the model's width, and higher for LoRA and from scratch."""
    weight_decay: NonNegative = 0.0
    """Not applied to norms and biases."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """The decay rates of Adam's moments."""
    eps: NonNegative = 1e-8
    """Added to the denominator of Adam's update."""
    momentum: Fraction | None = None
    """For sgd (by default 0.9) and muon (0.95)."""
    groups: list[ParameterGroup] = []
    """Parameters with a rate or decay of their own, such as [{pattern: 'embed.*', lr: 1e-5}]."""
    clip: NonNegative = 1.0
    """The largest global gradient norm. 0: off."""
    state_dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    """Of the optimizer's moments. auto: the parameters' dtype, or float32 with master weights."""
    rounding: Literal["stochastic", "nearest"] = "stochastic"
    """How updates are rounded to bfloat16. With nearest, small ones vanish."""
    master_weights: bool = False
    """Keep a float32 copy of bfloat16 parameters in the optimizer. float16 ones always have it."""
    policy: Literal["auto", "keep", "selective", "recompute", "recompute+offload"] = "auto"
    """What each block keeps for the backward pass. auto: as much as fits."""
    passes: list[str | dict[str, Any]] = []
    """Passes over the gradient between blocks, such as [{name: clip, max_norm: 1}]."""
    compile: bool | None = None
    """Compile the blocks. By default on a GPU only."""
    cuda_graphs: bool = True
    """Replay quick blocks as CUDA graphs where that is possible, so that the GPU does not wait for the host."""

    def moment_dtype(self, parameters: str) -> str:
        if self.state_dtype != "auto":
            return self.state_dtype
        return "float32" if self.keeps_master(parameters) else parameters

    def keeps_master(self, parameters: str) -> bool:
        return self.master_weights or parameters == "float16"


class ScheduleOptions(Options):
    """How the learning rate changes over a run."""

    schedule: str | list[Phase] = "cosine"
    """constant, linear, cosine, wsd, a list of phases, or your own provider as file.py:name."""
    warmup: NonNegativeInt | None = None
    """Steps of linear warm-up before a named schedule. By default 3% of the run."""

    def build_schedule(self, total_steps: int) -> Schedule:
        """The schedule that is named or listed. Warns if the run is too short for it."""
        if isinstance(self.schedule, str):
            warmup = int(0.03 * total_steps) if self.warmup is None else self.warmup
            if warmup > total_steps:
                warnings.warn(
                    f"--warmup {warmup} is longer than the run's {total_steps} step(s), so the learning rate reaches "
                    f"only {total_steps / warmup:.0%} of --lr. Shorten the warm-up.",
                    stacklevel=1,
                )
            return preset(self.schedule, warmup)  # type: ignore[arg-type]  # It refuses other names.
        if (
            needed := sum(each.steps or int((each.fraction or 0) * total_steps) for each in self.schedule)
        ) > total_steps:
            warnings.warn(
                f"The phases of --schedule take {needed} steps, and the run ends after {total_steps}. Shorten them.",
                stacklevel=1,
            )
        return Schedule(self.schedule)


class PlanConfig(UpdateConfig, ModelConfig):
    """A training run without its data, for `plan`."""

    seq_len: Size | None = None
    """Tokens in a row. By default 2048, or the model's positions if they are fewer."""
    devices: Annotated[int, Field(ge=1, le=MAX_RANKS)] | None = None
    """Rank the layouts over so many devices."""
    image_tokens: Size | None = None
    """Plan for rows with images, of which the largest has so many tokens."""


class CheckConfig(UpdateConfig, JobConfig):
    """A training step, for `check`."""

    data: list[str] = Field(default=[])
    """Files, or your own data set as file.py:name. A language model can do without, and gets random tokens."""


class RunConfig(ScheduleOptions, UpdateConfig, JobConfig):
    """A training run."""

    out: Path
    """The run's folder. If it holds a checkpoint, the run resumes."""
    steps: PositiveInt | None = None
    """Optimizer steps in all."""
    epochs: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """Passes over the data, instead of steps. By default 1."""
    drop_last: bool = False
    """Leave out each epoch's short last batch, as BatchNorm may need."""
    eval_data: list[str] = []
    """Held-out files, evaluated before and after training."""
    eval_every: NonNegativeInt = 0
    """Also evaluate every so many steps."""
    samples: NonNegativeInt = 0
    """Replies to generate for held-out prompts at each evaluation."""
    save_every: NonNegativeInt | None = None
    """Steps between checkpoints. By default every half hour; 0: only at the end."""
    keep: PositiveInt = 2
    """Checkpoints to keep. A resume keeps as many as before."""
    keep_best: str | None = None
    """Export the step that is best by this held-out metric, such as eval_loss, max:eval_NAME or min:eval_NAME."""
    patience: PositiveInt | None = None
    """Stop after so many evaluations without a new best. The metric is eval_loss unless --keep-best names one."""
    max_skipped_steps: PositiveInt = 10
    """Stop after so many steps in a row with a gradient that is not finite."""
    trackers: list[str] = []
    """tensorboard, wandb, mlflow, aim, or your own as file.py:name."""
    profile_steps: list[PositiveInt] = []
    """Steps to trace with the PyTorch profiler."""
    gc_every: NonNegativeInt = 100
    """Steps between garbage collections. 0: whenever Python likes."""

    @property
    def goal(self) -> Goal | None:
        """What makes a step the best, if the run looks for one."""
        if self.keep_best == "none" or not (self.keep_best or self.patience):
            return None
        return Goal.parse(self.keep_best or "eval_loss")

    def portable(self) -> dict[str, Any]:
        """As plain values with absolute paths, which mean the same from any working directory."""

        def absolute(name: str) -> str:
            path = os.path.expanduser(name)  # noqa: PTH111 (not always a path)
            if os.path.exists(path):  # noqa: PTH110
                return os.path.abspath(path)  # noqa: PTH100
            is_glob = any(glob.iglob(path, recursive=True))  # noqa: PTH207
            return str(Path(glob.escape(str(Path.cwd())), path)) if is_glob else name

        values = self.model_dump(mode="json") | {"out": str(user_path(self.out).absolute())}
        for name in ("model", "adapter", "teacher", "reward", "chat_template", "data", "eval_data"):
            value = values[name]
            values[name] = [absolute(item) for item in value] if isinstance(value, list) else value and absolute(value)
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("Give --steps or --epochs, not both.")
        if self.warmup and not isinstance(self.schedule, str):
            raise ValueError("--warmup goes with a named schedule. Begin your list of phases with a warm-up instead.")
        if (self.eval_every or self.samples) and not (self.eval_data or self.eval_fraction):
            raise ValueError("--eval-every and --samples need held-out data: give --eval-data or --eval-fraction.")
        if self.patience and not self.goal:
            raise ValueError("--patience needs a metric to watch, and --keep-best is none. Name one.")
        if self.goal and not (self.eval_data or self.eval_fraction):
            raise ValueError(
                "--keep-best and --patience need held-out data: give --eval-data or --eval-fraction. "
                "To resume without them, give --keep-best none."
            )
        return self


_SECTIONS: dict[str, type[BaseModel]] = {
    "model": ModelOptions,
    "data": DataOptions,
    "compute": ComputeOptions,
    "update": UpdateConfig,
    "schedule": ScheduleOptions,
    "LoRA": LoraOptions,
}
_FIRST = ("model", "data", "out")
_OF_SAMPLING = ("max_new_tokens", "temperature", "top_k", "top_p", "stop", "seed", "log_probs", "cuda_graphs")


def sections(names: Collection[str]) -> dict[str, list[str]]:
    """Options by topic, as the help and the manual list them."""
    found: dict[str, list[str]] = {title: [] for title in ("main", "generation", "run", *_SECTIONS)}
    fixed = dict.fromkeys(_OF_SAMPLING if "top_k" in names else (), "generation") | dict.fromkeys(_FIRST, "main")
    for name in sorted(names, key=lambda name: _FIRST.index(name) if name in _FIRST else len(_FIRST)):
        homes = (title for title, kind in _SECTIONS.items() if name in kind.model_fields)
        found[fixed.get(name) or next(homes, "run")].append(name)
    return {title: members for title, members in found.items() if members}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]+)", text.strip().lower())
    if match is None or match[2] not in _BYTES or not 1 <= float(match[1]) * _BYTES[match[2]] <= 2**60:
        raise UserError("Write a size from 1B to 1048576TiB with its unit, such as 40GiB or 500MB.")
    return int(float(match[1]) * _BYTES[match[2]])


def read_yaml(path: Path) -> dict[str, Any]:
    """Options from a file. Keys may be spelt with dashes, as flags are."""
    try:
        with path.open("rb") as file:
            text = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UserError(f"Cannot read the options file {path}: {error.strerror}.") from None
    if len(text) > _LARGEST_FILE:
        raise UserError(f"{path} is too large to be a file of options. If it is data, give it as --data {path}.")
    values = load_yaml(text, path)
    if not isinstance(values, dict | None):
        raise UserError(f"{path} must hold options as `name: value` lines.")
    return {str(name).replace("-", "_"): value for name, value in (values or {}).items()}
