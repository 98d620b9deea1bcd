"""The training loop. `lamella` exports what starts a job; here are the parts that plug into one."""

from typing import TYPE_CHECKING

from lamella.lazy import lazy_exports

if TYPE_CHECKING:
    from lamella.loop import events, metrics
    from lamella.loop.checking import CheckReport
    from lamella.loop.engine import Engine
    from lamella.loop.monitoring.trackers import Tracker

__all__ = ["CheckReport", "Engine", "Tracker", "events", "metrics"]

__getattr__, __dir__ = lazy_exports(
    __name__,
    modules=("events", "metrics"),
    checking=("CheckReport",),
    engine=("Engine",),
    **{"monitoring.trackers": ("Tracker",)},
)
