"""The commands: `run_train` is `lamella train`. `lamella` loads torch only once their options have been accepted."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

import lamella
from lamella.cli.display import show_plan, show_results
from lamella.cli.early_checks import check_export
from lamella.cli.parsing import Invocation
from lamella.data.options import DataOptions
from lamella.errors import UserError
from lamella.generate.options import ChatConfig, GenerateConfig
from lamella.monitoring.summary import list_outputs
from lamella.options import CheckConfig, JobConfig, LoraOptions, Options, PlanConfig, RunConfig, ScheduleOptions
from lamella.paths import user_path
from lamella.ranges import PositiveInt


class EvalOptions(JobConfig):
    as_json: bool = False
    """Print the results as JSON."""


class PredictOptions(JobConfig):
    out: Path
    """The file to write."""


class GenerateOptions(GenerateConfig):
    out: Path
    """The file to write."""


class DataCommandOptions(JobConfig):
    eval_data: list[str] = []  # noqa: RUF012 (pydantic copies it)
    """Held-out files."""
    as_json: bool = False
    """Print a line of input_ids and labels for each row that is kept."""


class PlanOptions(ScheduleOptions, PlanConfig):
    steps: PositiveInt | None = None
    """Optimizer steps in all. With this, the learning-rate schedule is drawn."""
    as_json: bool = False
    """Print the plan as JSON."""


@dataclass
class ExportFlags:
    run: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="RUN_DIR")]
    """The --out of the run, or one of its checkpoints."""
    out: Path
    """The folder to write."""
    step: Annotated[int | None, tyro.conf.arg(metavar="N", help_behavior_hint="")] = None
    """Which checkpoint. By default the last whole one."""
    model: Annotated[str | None, tyro.conf.arg(metavar="MODEL", help_behavior_hint="")] = None
    """Where the model that the run began from is now, if it has moved."""


@dataclass
class ReportFlags:
    runs: Annotated[list[Path], tyro.conf.Positional, tyro.conf.arg(metavar="RUN_DIR...")]
    """The --out of each run."""
    out: Annotated[Path | None, tyro.conf.arg(metavar="PATH", help_behavior_hint="")] = None
    """The page to write. By default report.html in the first run's folder."""


_OF_DATA = {"model", "task", "task_options", "data", *DataOptions.model_fields} - {"eval_fraction"}
_OF_A_STEP = {
    *("model", "task", "task_options", "balancing_loss", "balancing_bias", *LoraOptions.model_fields),
    *("fp8", "seq_len", "micro_batch_size", "parallel", "pipeline_schedule", "policy"),
    *("reward", "group_size", "max_new_tokens", "kl_beta", "rollout", "teacher"),
}
_OF_MEMORY = {"dtype", "device", "batch_size", "memory", "optimizer", "state_dtype", "master_weights", "devices"}
_OF_THE_SCHEDULE = {"steps", *ScheduleOptions.model_fields}
_OF_THE_SOURCE = {"revision", "add_tokens", "from_scratch", "allow_pickle"}
ABOUT_TRAINING = {
    "data": _OF_THE_SOURCE | _OF_DATA | {"adapter", "image_options", "eval_data", "eval_fraction", "as_json"},
    "plan": _OF_THE_SOURCE | _OF_A_STEP | _OF_MEMORY | _OF_THE_SCHEDULE | {"host_memory", "image_tokens", "as_json"},
    "check": _OF_THE_SOURCE
    | _OF_A_STEP
    | _OF_DATA
    | {"dpo_beta", "dpo_loss", "temperature", "seed", "compile", "timeout"},
}


def run_train(invocation: Invocation) -> None:
    options = invocation.options(RunConfig)
    record = lamella.Trainer(**_given(options)).fit()
    results = {name: record.get(name) for name in ("step", "loss", "eval_loss")}
    best = {name: value for name, value in record.items() if name.startswith("best_") and record.get("best_step")}
    show_results(results | best | list_outputs(user_path(options.out)))


def run_eval(invocation: Invocation) -> None:
    options = invocation.options(EvalOptions)
    show_results(lamella.evaluate(**_given(options)), options.as_json)


def run_predict(invocation: Invocation) -> None:
    options = invocation.options(PredictOptions)
    lamella.predict(**_given(options))
    show_results({"predictions": str(options.out)})


def run_generate(invocation: Invocation) -> None:
    options = invocation.options(GenerateOptions)
    from lamella.loop.generation.files import generate

    generate(**_given(options))
    show_results({"completions": str(options.out)})


def run_chat(invocation: Invocation) -> None:
    options = invocation.options(ChatConfig)
    from lamella.cli.chat import converse
    from lamella.loop.generation.chat import open_chat

    with open_chat(_given(options)) as conversation:
        converse(conversation)


def run_data(invocation: Invocation) -> None:
    options = invocation.options(DataCommandOptions, ABOUT_TRAINING["data"])
    from lamella.loop.job import Job

    job = Job(DataCommandOptions, _given(options))
    if not isinstance(data := job.datasets[0], lamella.data.TokenRows):
        raise UserError("This shows how files become tokens, and a data set of your own is used as it is. Give files.")
    # With --json, stdout gets a line for each row trained on, and the report moves to stderr.
    job.show_data(samples=0 if options.as_json else 2, stderr=options.as_json)
    for example in data.examples() if options.as_json else ():
        print(json.dumps(example))


def run_plan(invocation: Invocation) -> None:
    options = invocation.options(PlanOptions, ABOUT_TRAINING["plan"])
    result = lamella.plan(**_given(options, but=_OF_THE_SCHEDULE))
    if options.as_json:
        show_results(result, as_json=True)
    else:
        show_plan(result)
        if options.steps and ":" not in options.schedule:  # A provider's schedule needs the optimizer.
            print(f"Learning rate, steps 1 to {options.steps:,}:")
            print(options.build_schedule(options.steps).chart(options.steps))


def run_check(invocation: Invocation) -> None:
    options = invocation.options(CheckConfig, ABOUT_TRAINING["check"])
    report = lamella.check(**_given(options))
    print(report)
    if not report.ok:
        raise SystemExit(1)


def run_export(invocation: Invocation) -> None:
    flags = invocation.flags(ExportFlags)
    check_export(flags.run, flags.out, flags.step, flags.model)
    lamella.export_run(flags.run, flags.out, step=flags.step, model=flags.model)
    print(flags.out)


def run_report(invocation: Invocation) -> None:
    flags = invocation.flags(ReportFlags)
    print(lamella.write_report(flags.runs, flags.out))


def _given(options: Options, but: Collection[str] = ()) -> dict[str, Any]:
    return {name: getattr(options, name) for name in options.model_fields_set - {"as_json", *but}}
