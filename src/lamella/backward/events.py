"""What the runtime is doing, for whoever listens."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from lamella.errors import UserError

SPANS = ("step", "forward", "rebuild", "backward", "pass")
_KINDS = (*(f"{span}_{edge}" for span in SPANS for edge in ("start", "end")), "store", "fetch")


@dataclass(frozen=True)
class Event:
    """Something that happened in `block`, or in a whole step if that is None.

    `time` is the host's clock: on a GPU the work has been queued by then, not done.
    """

    kind: str
    block: str | None
    time: float
    data: dict[str, Any]


Listener = Callable[[Event], object]


class Events:
    """Calls listeners in the thread that does the work. It is false while there are none."""

    def __init__(self) -> None:
        self._listeners: dict[object, tuple[Listener, tuple[str, ...]]] = {}

    def __bool__(self) -> bool:
        return bool(self._listeners)

    def subscribe(self, listener: Listener, *kinds: str) -> Callable[[], object]:
        """Call `listener` on events of these kinds (by default all). Returns the function that unsubscribes it."""
        for kind in kinds:
            if kind not in _KINDS:
                raise UserError(f"Unknown event {kind!r}; choose from {', '.join(_KINDS)}.")
        key = object()
        self._listeners[key] = (listener, kinds or _KINDS)
        return lambda: self._listeners.pop(key, None)

    def emit(self, kind: str, block: str | None = None, **data: Any) -> None:
        if self._listeners:
            event = Event(kind, block, time.time(), data)
            for listener, kinds in list(self._listeners.values()):
                if kind in kinds:
                    listener(event)

    @contextmanager
    def span(self, name: str, block: str | None = None, /, **data: Any) -> Iterator[None]:
        self.emit(f"{name}_start", block, **data)
        try:
            yield
        finally:
            self.emit(f"{name}_end", block, **data)

    @contextmanager
    def record(self, *kinds: str) -> Iterator[list[Event]]:
        """Collect events in a list, which keeps their tensors alive."""
        events: list[Event] = []
        unsubscribe = self.subscribe(events.append, *kinds)
        try:
            yield events
        finally:
            unsubscribe()

    @contextmanager
    def log(self, path: str | Path, *kinds: str) -> Iterator[None]:
        """Append a JSON line per event to `path`. Tensors are described, not read, so nothing waits for the device."""
        with Path(path).open("a", encoding="utf-8") as file:
            unsubscribe = self.subscribe(lambda event: print(_as_json(event), file=file), *kinds)
            try:
                yield
            finally:
                unsubscribe()


def _as_json(event: Event) -> str:
    def describe(value: object) -> object:
        return {"shape": list(value.shape), "dtype": str(value.dtype)} if isinstance(value, Tensor) else str(value)

    return json.dumps({"kind": event.kind, "block": event.block, "time": event.time, **event.data}, default=describe)
