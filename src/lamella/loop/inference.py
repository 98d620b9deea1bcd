"""Running a model without training it."""

import math
from functools import partial
from typing import Any

from lamella.data import TokenRows
from lamella.loop.config import JobConfig
from lamella.loop.engine import Engine
from lamella.loop.job import Job


def evaluate(model: Any, data: Any, task: Any = "sft", **options: Any) -> dict[str, Any]:
    """The task's loss and metrics over the data. The arguments are the `Trainer`'s, with the options of `JobConfig`."""
    job = Job(JobConfig, {"model": model, "data": data, "task": task, **options})
    return job.on_every_rank(partial(_evaluate_on_this_rank, job))


def _evaluate_on_this_rank(job: Job[JobConfig]) -> dict[str, Any]:
    with job.running() as mesh:
        dataset = job.datasets[-1]
        results = Engine(job, mesh).evaluate(dataset)
    rows = sum(source.kept for source in dataset.report.sources) if isinstance(dataset, TokenRows) else len(dataset)
    if job.config.task == "sft":
        perplexity = math.inf if results["loss"] > 700 else math.exp(results["loss"])
        results |= {"perplexity": perplexity, "targets": int(results.pop("weight"))}
    return results | {"rows": rows}
