"""Running a model without training it: its loss on data, or a result for each input row, in order, from any layout."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from lamella.data import TokenRows
from lamella.errors import UserError
from lamella.host import supports_locks
from lamella.loop.batches import MicrobatchData
from lamella.loop.datasets import identify_data
from lamella.loop.engine import Engine
from lamella.loop.job import Job
from lamella.loop.spool import Result, Spool
from lamella.monitoring.progress import Progress
from lamella.options import JobConfig
from lamella.paths import user_path
from lamella.state.destinations import require_place_for_results
from lamella.state.files import draft_of, publish, writing
from lamella.tasks.base import Task
from lamella.tasks.completing import Completing

Fill = Callable[[Spool, Engine, Any, bool], None]

# Options that change no result.
_INCIDENTAL = {"quiet", "workers", "timeout", "memory", "host_memory", "micro_batch_size", "parallel"}


def evaluate(model: Any, data: Any, task: Any = None, **options: Any) -> dict[str, Any]:
    """The task's loss and metrics over the data. The arguments are the `Trainer`'s, with `lamella eval`'s options."""
    job = Job(JobConfig, {"model": model, "data": data, "task": task, **options})
    job.task.prepare_evaluation(job.config)  # A mistake is reported before any rank starts.
    job.answers  # noqa: B018
    with job.preserving_module():
        return job.on_every_rank(partial(_evaluate_on_this_rank, job))


def _evaluate_on_this_rank(job: Job[JobConfig]) -> dict[str, Any]:
    reference, dataset = job.task.prepare_evaluation(job.config), job.datasets[-1]
    with job.running() as mesh:
        if reference:
            job.start_task_on(reference, mesh)
        with job.engine(mesh) as engine:
            results = job.evaluate(engine)
    rows = dataset.report.kept if isinstance(dataset, TokenRows) else len(dataset)
    return job.task.evaluation_results(results) | {"rows": rows}


def predict(
    model: Any,
    data: Any,
    task: Any = None,
    *,
    out: Path | str | None = None,
    hook: Callable[[Result], object] | None = None,
    **options: Any,
) -> list[Result]:
    """Run the model over the data. The arguments are the `Trainer`'s, with `lamella predict`'s options.

    The results go, in input order and on the main rank, to the JSONL file `out` and to `hook`. With neither, they
    are returned. With `out`, the same call goes on from where a job that was stopped or killed has come to.
    """
    job = Job(JobConfig, {"model": model, "data": data, "task": task, **options}, predicts=True)
    if job.task.samples_replies:
        raise UserError("This task's rows are prompts, so there is nothing to predict. Use lamella generate.")
    return write_results(job, _fill, out, hook, blank={})


def write_results(
    job: Job[Any], fill: Fill, out: Path | str | None, hook: Callable[[Result], object] | None, blank: Result
) -> list[Result]:
    """Start the job's ranks, let them `fill` a spool, and deliver its results. A skipped row's are `blank`."""
    if out is not None:
        require_place_for_results(out := user_path(out), job.config.data)
    with job.preserving_module():
        return job.on_every_rank(partial(_write_on_this_rank, job, fill, out, hook, blank))


def _write_on_this_rank(
    job: Job[JobConfig], fill: Fill, out: Path | None, hook: Callable[[Result], object] | None, blank: Result
) -> list[Result]:
    kept: list[Result] = []
    with job.running() as mesh, ExitStack() as stack:
        writes = out if mesh.is_main else None
        # Opened first, so that a path that cannot be written is refused before the work.
        file = stack.enter_context(_spool_file(writes)) if writes else stack.enter_context(tempfile.TemporaryFile())
        engine, dataset = stack.enter_context(job.engine(mesh)), job.datasets[0]
        options = job.config.model_dump(exclude=_INCIDENTAL)
        spool = Spool(file, [options, str(engine.dtype), job.provider.identity, identify_data(dataset)])
        # The identity cannot tell whether the user's own model, task or data set has changed.
        is_ours = isinstance(job.object("task"), str | Completing | None)
        is_identified = is_ours and isinstance(job.object("model"), str | os.PathLike)
        fill(spool, engine, dataset, not (is_identified and isinstance(dataset, TokenRows)))

        sinks = [hook] if hook else []
        if writes:
            stack.callback(draft_of(writes).unlink, missing_ok=True)
            draft = stack.enter_context(draft_of(writes).open("w", encoding="utf-8"))
            sinks.append(lambda result: print(json.dumps(result, ensure_ascii=False), file=draft))
        for result in _in_order(job.task, dataset, spool, blank) if mesh.is_main else ():
            for sink in sinks or [kept.append]:
                sink(result)
        if writes:
            draft.close()
            publish(draft_of(writes), writes)
    return kept


@contextmanager
def _spool_file(out: Path) -> Iterator[IO[bytes]]:
    """A hidden file beside `out`. It outlasts a job that fails, if it holds any results."""
    path = out.with_name(f".{out.name}.spool")
    with writing(out), ExitStack() as stack:
        out.parent.mkdir(parents=True, exist_ok=True)
        if supports_locks(out.parent):
            try:
                stack.enter_context(FileLock(lock := path.with_suffix(".lock"), timeout=2))
            except Timeout:
                raise UserError(f"Another job is writing {out}. Stop it, or choose another --out.") from None
            stack.callback(lock.unlink, missing_ok=True)
        path.touch()
        file = stack.enter_context(path.open("r+b"))
        try:
            yield file
        except BaseException:
            file.seek(0)
            if not (file.readline() and file.readline()):
                path.unlink()
            raise
        path.unlink()


def _fill(spool: Spool, engine: Engine, dataset: Any, verify: bool) -> None:
    """Run the steps that the main rank's spool lacks. With `verify`, its first and last steps must repeat exactly."""
    mesh, loader = engine.mesh, engine.feed(dataset, shuffle=False)

    def run(steps: Sequence[int]) -> Iterator[list[Result]]:
        for microbatches in loader.steps(steps, mesh.device, engine.config.workers if steps else 0):
            yield _predict_step(engine, microbatches)

    with engine.evaluating():
        done = mesh.gather(spool.steps)[0]
        samples = sorted({0, done - 1}) if done and verify else []
        for step, results in zip(samples, run(samples), strict=True):
            if mesh.is_main and spool.steps and not spool.holds(step, results):
                spool.clear()
        done, total = mesh.gather(spool.steps)[0], loader.order.steps_per_epoch
        with Progress(total, done + 1, enabled=mesh.is_main and not engine.config.quiet) as progress:
            if done:
                progress.say(f"Resuming after step {done}.")
            for step, results in enumerate(run(range(done, total)), done + 1):
                if mesh.is_main:
                    spool.add(results)
                progress.update({"step": step})


def _predict_step(engine: Engine, microbatches: list[MicrobatchData]) -> list[Result]:
    """The results of all ranks."""
    mine: list[Result] = []

    def finish(outputs: Any, share: MicrobatchData, state: dict[str, Any]) -> Tensor:
        results = engine.task.predictions(outputs, share.batch, state) if share.rows and engine.model.reports else []
        mine.extend(
            result if "row" in result else {"row": share.rows[at], **result} for at, result in enumerate(results)
        )
        return torch.zeros((), device=engine.mesh.device)

    engine.run(microbatches, finish, train=False)
    return [result for theirs in engine.mesh.gather(mine) for result in theirs]


def _in_order(task: Task, dataset: Any, spool: Spool, blank: Result) -> Iterator[Result]:
    rows = sum(source.rows for source in dataset.report.sources) if isinstance(dataset, TokenRows) else len(dataset)
    truncated = set(dataset.truncated.tolist()) if isinstance(dataset, TokenRows) else set()
    for row in range(rows):
        result = task.join(pieces) if (pieces := spool.of_row(row)) else {"row": row, **blank, "skipped": True}
        yield result | {"truncated": True} if row in truncated else result
