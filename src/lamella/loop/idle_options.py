"""Options that were given, but that the rest of the job leaves without an effect."""

import warnings
from collections.abc import Iterable

from lamella.data import TokenRows
from lamella.loop.config import RunConfig, flag
from lamella.loop.job import Job

_OF_OUR_OPTIMIZERS = ("lr", "weight_decay", "groups", "state_dtype", "rounding", "master_weights")
_OF_FILES = ("seq_len", "columns", "skip_bad_rows", "encoding", "mix")


def warn_of_idle_options(job: Job[RunConfig]) -> None:
    config, optimizer, rows = job.config, job.config.optimizer, job.task.rows
    cases: list[tuple[bool, Iterable[str], str]] = [
        (callable(job.object("optimizer")), _OF_OUR_OPTIMIZERS, "with an optimizer of your own"),
        (optimizer not in ("adamw", "adam", "muon"), ("betas", "eps"), f"with the optimizer {optimizer}"),
        (optimizer not in ("sgd", "muon"), ("momentum",), f"with the optimizer {optimizer}"),
        (callable(job.object("schedule")), ("warmup",), "with a schedule of your own"),
        (not isinstance(job.datasets[0], TokenRows), _OF_FILES, "on a data set of your own"),
        (rows != "dpo", ("dpo_beta",), "without --task dpo"),
        (rows != "embed", ("temperature",), "without --task embed"),
        (config.layout.pp == 1, ("pipeline_schedule",), "without pp in --parallel"),
    ]
    for idle, names, when in cases:
        for name in config.changed(names) if idle else ():
            warnings.warn(f"{flag(name)} has no effect {when}.", stacklevel=1)
