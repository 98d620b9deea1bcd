"""Traces of chosen steps, and garbage collection at chosen steps."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch


@contextmanager
def scheduled_profiler(folder: Path, rank: int, steps: Sequence[int]) -> Iterator[Callable[[int], None]]:
    """Write a trace of each of `steps` to `folder/profiles`. Call the result with its number before every step."""
    chosen = frozenset(steps)
    with ExitStack() as tracing:

        def before_step(step: int) -> None:
            tracing.close()
            if step in chosen:
                tracing.enter_context(_trace(Path(folder, "profiles", f"step-{step}.rank-{rank}.json.gz")))
                tracing.enter_context(torch.profiler.record_function(f"step {step}"))

        yield before_step


def _trace(path: Path) -> torch.profiler.profile:
    path.parent.mkdir(parents=True, exist_ok=True)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # The host runs ahead: keep the previous step's kernels out of this trace.
    return torch.profiler.profile(record_shapes=True, on_trace_ready=lambda trace: trace.export_chrome_trace(str(path)))


@contextmanager
def controlled_gc(every: int) -> Iterator[Callable[[int], None]]:
    """Collect garbage only every `every` steps (0: leave it to Python). Call the result before every step.

    Left alone, each rank pauses at a step of its own, and all the others wait for it each time.
    """
    if not every:
        yield lambda step: None
        return
    steps_done, frozen = 0, False

    def before_step(step: int) -> None:
        nonlocal steps_done, frozen
        if step % every == 0:
            gc.collect()
            if steps_done and not frozen:
                gc.freeze()  # What lives now (modules, compiled code) lives on, so later passes need not walk it.
                frozen = True
        elif steps_done == 1:
            gc.collect(0)  # Compilation in the first step leaves cycles that hold tensors.
        steps_done += 1

    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield before_step
    finally:
        if frozen:
            gc.unfreeze()
        if was_enabled:
            gc.enable()
