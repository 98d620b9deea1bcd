"""Stopping a run at a step's end when asked to."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def deferred_signals(impatient: bool) -> Iterator[Callable[[], list[bool]]]:
    """Note Ctrl-C and SIGTERM instead of dying of them. Yields a function that says which of the two have come.

    If `impatient`, a second Ctrl-C interrupts at once. A rank should not be: its launcher repeats the first.
    """
    received: set[int] = set()

    def note(number: int, frame: FrameType | None) -> None:
        if impatient and number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.add(number)

    # Only the main thread may set handlers; elsewhere the signals keep their effect.
    handled = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in handled}
    try:
        yield lambda: [number in received for number in STOP_SIGNALS]
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
