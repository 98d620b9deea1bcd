"""One offline HTML page that compares runs. It needs no torch."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from lamella.errors import UserError
from lamella.monitoring import report_charts as charts
from lamella.monitoring.report_log import Log, read_log
from lamella.monitoring.summary import describe_upturn
from lamella.monitoring.tracker_services import flatten
from lamella.paths import user_path
from lamella.plain_yaml import load_yaml

_SAMPLE_STEPS = 6
_LARGEST_MATRIX = 20
# Title, key, divisor, and whether a wide range gets a logarithmic axis.
_CHARTS = [
    ("Loss", "loss", 1, True),
    ("Gradient norm", "grad_norm", 1, True),
    ("Learning rate", "lr", 1, False),
    ("Tokens per second", "tokens_per_s", 1, False),
    ("MFU, %", "mfu", 0.01, False),
    ("Peak memory, GiB", "peak_bytes", 2**30, False),
]


@dataclass
class _Run:
    name: str
    log: Log
    config: dict[str, str]


def write_report(run_dirs: str | Path | Sequence[str | Path], out: str | Path | None = None) -> Path:
    """Write a page about runs, finished or not, and return its path: `out`, or report.html in the first one's."""
    run_dirs = [run_dirs] if isinstance(run_dirs, str | Path) else run_dirs
    folders = list(dict.fromkeys(user_path(folder).resolve() for folder in run_dirs))
    if not folders:
        raise UserError("A report needs at least one run folder.")
    out = user_path(run_dirs[0]) / "report.html" if out is None else user_path(out)
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report is a web page, but {out} does not end in .html. Give a name such as report.html.")
    parent = os.path.commonpath([folder.parent for folder in folders])
    runs = [
        _Run(str(folder.relative_to(parent)), read_log(folder / "metrics.jsonl"), _read_config(folder))
        for folder in folders
    ]
    page = _render(runs)
    try:
        if not out.parent.exists():  # For a file in its place, mkdir's "File exists" would mislead.
            out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"Cannot write the report to {out}: {error.strerror}. Choose another path.") from error
    return out


def _read_config(folder: Path) -> dict[str, str]:
    path = folder / "config.yaml"
    try:
        settings = flatten(load_yaml(path.read_bytes(), "It") or {}, ".") if path.exists() else ()
    except (OSError, UserError) as error:
        raise UserError(f"Cannot read {path}; mend or delete it. {error}") from error
    return {key: x if isinstance(x, str) else json.dumps(x, ensure_ascii=False, default=str) for key, x in settings}


def _render(runs: list[_Run]) -> str:
    settings = {key: [run.config.get(key) for run in runs] for run in runs for key in run.config}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = charts.number
    ends = [int(run.log.numbers["step"].steps[end]) for run in runs for end in (0, -1)]
    steps = charts.step_axis(min(ends), max(ends))
    return environment.get_template("report.html").render(
        names=[run.name for run in runs],
        summaries=[_summary(run.log) for run in runs],
        notes=[(index, note) for index, run in enumerate(runs) for note in _notes(run.log)],
        charts=list(_line_charts(runs, steps)),
        heat=charts.heat_maps([_block_norms(run) for run in runs], steps),
        matrices=[list(_matrices(run)) for run in runs],
        different={key: values for key, values in settings.items() if len(set(values)) > 1},
        same={key: values[0] for key, values in settings.items() if len(set(values)) == 1},
        samples=_samples(runs),
        completions=list(_completions(runs)),
    )


def _summary(log: Log) -> dict[str, float | None]:
    def over(reduce: Callable[[np.ndarray], Any], key: str, divisor: float = 1) -> float | None:
        return float(reduce(values)) if len(values := log.series(key, divisor).values) else None

    median = partial(np.quantile, q=0.5, method="higher")
    return {
        "Steps": log.last("step"),
        "Last loss": log.last("loss"),
        "Best held-out loss": over(np.min, "eval_loss"),
        "Median tokens/s": over(median, "tokens_per_s"),
        "Median MFU, %": over(median, "mfu", 0.01),
        "Peak GiB": over(np.max, "peak_bytes", 2**30),
        "Skipped steps": len(log.bad_steps()),
    }


def _best(log: Log) -> tuple[int, str] | None:
    """The step that `--keep-best` chose, and the key of its metric."""
    keys = [key for key in log.numbers if key.startswith("best_eval_")]
    if not keys or not _is_number(step := log.last("best_step")):
        return None
    return int(step or 0), max(keys, key=lambda key: log.numbers[key].steps[-1]).removeprefix("best_")


def _notes(log: Log) -> Iterator[str]:
    if best := _best(log):
        step, key = best
        yield f"Step {step:,} is the best, with {key} {charts.number(log.last(f'best_{key}'))}. A halo marks it."
    steps, losses = log.series("eval_loss")
    if upturn := describe_upturn(list(zip(steps.tolist(), losses.tolist(), strict=True))):
        yield upturn


def _line_charts(runs: list[_Run], steps: charts.Axis) -> Iterator[charts.Chart]:
    """A chart for each number that some run logged; `eval_x` shares the chart of `x`."""
    logged = {key for run in runs for key in run.log.numbers if not key.startswith(("best_step", "best_eval_"))}
    others = {key.removeprefix("eval_") for key in logged} - {"step", "skipped", *(key for _, key, _, _ in _CHARTS)}
    best = {index: found[0] for index, run in enumerate(runs) if (found := _best(run.log))}
    for title, key, divisor, may_be_log in [*_CHARTS, *((key, key, 1, False) for key in sorted(others))]:
        series = {
            (index, held_out): points
            for held_out in (False, True)
            for index, run in enumerate(runs)
            if len((points := run.log.series(f"eval_{key}" if held_out else key, divisor)).steps)
        }
        if series:
            marks = [run.log.bad_steps() for run in runs] if key in ("loss", "grad_norm") else []
            yield charts.line_chart(title, series, marks, best, steps, may_be_log)


def _block_norms(run: _Run) -> dict[str, charts.Points]:
    blocks: dict[str, charts.Points] = {}
    for step, norms in run.log.values("block_grad_norms"):
        for block, norm in norms.items() if isinstance(norms, dict) else ():
            blocks.setdefault(block, []).append((step, norm if _is_number(norm) else math.inf))
    return blocks


def _matrices(run: _Run) -> Iterator[tuple[str, list[list[float]]]]:
    """The latest of each small table of numbers, such as a confusion matrix."""
    for key in sorted(run.log.objects):
        rows = run.log.values(key)[-1][1]
        if (
            isinstance(rows, list)
            and 0 < len(rows) <= _LARGEST_MATRIX
            and all(isinstance(row, list) and all(map(_is_number, row)) for row in rows)
        ):
            yield key, rows


def _samples(runs: list[_Run]) -> dict[str, list[tuple[int, int, str]]]:
    """For each prompt, (run, step, reply) at a few evenly spaced steps, the first and the last among them."""
    replies: dict[str, list[tuple[int, int, str]]] = {}
    for index, run in enumerate(runs):
        for step, samples in _rounds(run.log, "samples", "prompt", "reply"):
            for sample in samples:
                replies.setdefault(str(sample["prompt"]), []).append((index, step, sample["reply"]))
    return replies


def _completions(runs: list[_Run]) -> Iterator[tuple[int, int, list[dict[str, Any]]]]:
    """The run, the step, and completions of one prompt that it trained on, at a few evenly spaced steps."""
    for index, run in enumerate(runs):
        yield from ((index, *each) for each in _rounds(run.log, "completions", "prompt", "reply", "reward"))


def _rounds(log: Log, key: str, *fields: str) -> list[tuple[int, list[dict[str, Any]]]]:
    """A few evenly spaced lists of entries with these `fields`. A user's task may log other things under the key."""

    def has_fields(entry: Any) -> bool:
        return isinstance(entry, dict) and entry.keys() >= {*fields}

    lists = [(step, found) for step, found in log.values(key) if found and isinstance(found, list)]
    return charts.spread([(step, found) for step, found in lists if all(map(has_fields, found))], _SAMPLE_STEPS)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
