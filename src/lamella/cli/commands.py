"""The commands. Each imports what it needs only once its options have been accepted."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro

from lamella.cli.parsing import parse
from lamella.loop.check_options import CheckConfig
from lamella.loop.config import JobConfig, Options, PlanConfig, RunConfig


class EvalOptions(JobConfig):
    """Measure a model's loss on data."""

    as_json: bool = False
    """Print the results as JSON."""


class PredictOptions(JobConfig):
    """Write a model's log-probabilities, classes or embeddings, a JSON line for each input row."""

    out: Path
    """The file to write."""


class DataCommandOptions(JobConfig):
    """Show what a model would learn from data."""

    as_json: bool = False
    """Print a line of input_ids and labels for each row that is kept."""


class PlanOptions(PlanConfig):
    """Show how a training run would fit, without loading weights or data."""

    as_json: bool = False
    """Print the plan as JSON."""


def train(arguments: Sequence[str]) -> None:
    """Train or fine-tune a model. The same command again resumes."""
    options = parse(RunConfig, "train", arguments)
    from lamella.loop import Trainer

    record = Trainer(**_given(options)).fit()
    _show({name: record.get(name) for name in ("step", "loss", "eval_loss")} | {"model": str(options.out / "model")})


def evaluate(arguments: Sequence[str]) -> None:
    """Measure a model's loss on data."""
    options = parse(EvalOptions, "eval", arguments)
    from lamella.loop import evaluate

    _show(evaluate(**_given(options)), options.as_json)


def predict(arguments: Sequence[str]) -> None:
    """Write log-probabilities, classes or embeddings, a JSON line for each input row."""
    options = parse(PredictOptions, "predict", arguments)
    from lamella.loop import predict

    predict(**_given(options))
    _show({"predictions": str(options.out)})


def data(arguments: Sequence[str]) -> None:
    """Show what is learned from data, and count the rows kept and dropped."""
    options = parse(DataCommandOptions, "data", arguments)
    from lamella.cli.data import show_data
    from lamella.data.preparation import Prepared
    from lamella.loop.job import Job

    job = Job(JobConfig, _given(options))
    train, held_out, *_ = *job.datasets, None
    show_data(Prepared(train, held_out), job.provider.tokenizer, options.as_json)


def plan(arguments: Sequence[str]) -> None:
    """Show how a run would fit in memory, and rank layouts, without a GPU."""
    options = parse(PlanOptions, "plan", arguments)
    from lamella.cli.plan import show_plan
    from lamella.loop import plan

    result = plan(**_given(options))
    if options.as_json:
        _show(result, as_json=True)
    else:
        show_plan(result)


def check(arguments: Sequence[str]) -> None:
    """Check that a layout gives the types and the gradients of one process."""
    options = parse(CheckConfig, "check", arguments)
    from lamella.loop import check

    report = check(**_given(options))
    print(report)
    if not report.ok:
        raise SystemExit(1)


def export(arguments: Sequence[str]) -> None:
    """Write a Hugging Face folder from a run's checkpoint."""

    def flags(run_dir: Path, /, out: Path, step: int | None = None) -> None:
        """Write a Hugging Face folder from a run's checkpoint.

        Args:
            run_dir: The --out of the run.
            out: The folder to write.
            step: Which checkpoint. By default the last whole one.
        """
        from lamella.loop.exporting import export_run

        export_run(run_dir, out, step)
        print(out)

    tyro.cli(flags, args=arguments, prog="lamella export")


def report(arguments: Sequence[str]) -> None:
    """Compare runs on one self-contained HTML page."""

    def flags(run_dirs: Annotated[list[Path], tyro.conf.arg(metavar="RUN_DIR...")], /, out: Path | None = None) -> None:
        """Compare runs on one self-contained HTML page.

        Args:
            run_dirs: The --out of each run.
            out: The page to write. By default report.html in the first run's folder.
        """
        from lamella.loop.report import write_report

        print(write_report(run_dirs, out or (run_dirs[0] if run_dirs else Path()) / "report.html"))

    tyro.cli(flags, args=arguments, prog="lamella report")


COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "data": data,
    "plan": plan,
    "check": check,
    "export": export,
    "report": report,
}


def _given(options: Options) -> dict[str, Any]:
    return {name: getattr(options, name) for name in options.model_fields_set - {"as_json"}}


def _show(results: Mapping[str, Any], as_json: bool = False) -> None:
    if int(os.environ.get("RANK", 0)):
        return
    if as_json:
        finite = {
            name: None if value in (math.inf, -math.inf) or value != value else value for name, value in results.items()
        }
        print(json.dumps(finite))
        return
    for name, value in results.items():
        if value is not None:
            print(f"{name}: {value:.4f}" if isinstance(value, float) else f"{name}: {value}")
