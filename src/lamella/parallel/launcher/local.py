"""Starts the ranks of a job on this machine, where torchrun has not.

`torch.multiprocessing.spawn` and torch's elastic launcher are not used: they raise the error of whichever rank exits
first, which is usually a broken connection and not its cause, and as text, so a caller could not catch a UserError.
"""

import io
import math
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lamella.errors import UserError, plain_warning
from lamella.parallel.launcher.watchdog import ENDED_BY_WATCHDOG, RankFailure, is_consequence, name_ranks

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# How long the other ranks may go on after one has failed, and after one has ended because it was asked to.
_SECONDS_TO_FAIL, _SECONDS_TO_STOP = 5.0, 60.0
_UNGUARDED_SCRIPT = 86  # an exit code
# Each of these is imported once for all ranks, if this process uses the package at all.
_PRELOADED = (
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "transformers.modeling_utils",
    "transformers.models.auto.tokenization_auto",
)


@dataclass
class _Outcome:
    result: Any = None
    error: BaseException | None = None
    time: float = 0.0


@dataclass
class _Rank:
    index: int
    process: Any
    pipe: Connection
    outcome: _Outcome | None = None

    def poll(self) -> None:
        # The exit code is read first: by then a last report is in the pipe.
        code = self.process.exitcode
        with suppress(EOFError, OSError):
            if self.outcome is None and self.pipe.poll():
                self.outcome = _loads(self.pipe.recv_bytes())
        if self.outcome is None and code is not None:
            # A rank that dies unannounced is the first cause, but one that its watchdog ends knows the least.
            self.outcome = _Outcome(
                error=_error_from_exit_code(self.index, code), time=math.inf if code == ENDED_BY_WATCHDOG else 0
            )


def launch(function: Callable[..., T], world_size: int, *args: Any) -> T:
    """Call `function(*args)` in `world_size` new processes, and return what it returns on rank 0.

    Each has torchrun's environment, so `Mesh.start` joins them, and its own copy of the arguments. If one fails, all
    end and the first cause is raised here. Ctrl-C and SIGTERM are passed on, and a second Ctrl-C kills.
    """
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        os._exit(_UNGUARDED_SCRIPT)  # This is a new rank, which came here by importing the user's script.
    if type(world_size) is not int or world_size < 1:
        raise UserError(f"Cannot launch {world_size!r} ranks: give a whole number from 1.")
    call = _dumps((function, args), "the function and its arguments")
    context = _context()
    ranks: list[_Rank] = []
    # Standard output and error, in the form in which multiprocessing hands descriptors to a new process.
    streams = Connection(os.dup(1)), Connection(os.dup(2))
    with streams[0], streams[1], deferred_signals() as signals, _rendezvous(world_size) as environment:
        try:
            with _importable_main():
                for index in range(world_size):
                    ours, theirs = context.Pipe()
                    own = environment | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(index))
                    setting = theirs, own, streams, warnings.formatwarning is plain_warning
                    process = context.Process(target=_run_rank, args=setting, name=f"rank {index}")
                    process.start()
                    theirs.close()
                    ranks.append(_Rank(index, process, ours))
            for rank in ranks:
                with suppress(OSError):  # Its exit code will tell why it is gone.
                    rank.pipe.send_bytes(call)
            del call
            _supervise(ranks, signals)
        except (EOFError, OSError):
            if not signals:  # which also reach the server that forks the ranks
                raise
        finally:
            for rank in ranks:
                rank.process.kill()
                rank.process.join()
                rank.pipe.close()
    return _result_or_first_error(ranks, signals)


def _supervise(ranks: Sequence[_Rank], signals: Sequence[int]) -> None:
    """Return when all ranks have ended, or when those that remain should be killed."""
    forwarded, deadline = 0, math.inf
    while time.monotonic() < deadline and signals.count(signal.SIGINT) < 2:
        running = [rank for rank in ranks if rank.process.exitcode is None]
        for rank in ranks:
            rank.poll()
            if rank.outcome is not None and rank.outcome.error is not None:
                patience = _SECONDS_TO_FAIL if isinstance(rank.outcome.error, Exception) else _SECONDS_TO_STOP
                deadline = min(deadline, time.monotonic() + patience)
        if not running:
            return
        for number in signals[forwarded:]:
            forwarded += 1
            for rank in running:
                with suppress(ProcessLookupError):
                    os.kill(rank.process.pid, number)
        reports = [rank.pipe for rank in running if rank.outcome is None]
        wait([*reports, *(rank.process.sentinel for rank in running)], timeout=0.2)


def _result_or_first_error(ranks: Sequence[_Rank], signals: Sequence[int]) -> Any:
    """Rank 0's result, or else the error that the others followed from."""
    outcomes = [rank.outcome for rank in ranks if rank.outcome is not None]
    errors = [outcome.error for outcome in sorted(outcomes, key=lambda o: o.time) if outcome.error is not None]
    if not errors and len(outcomes) == len(ranks) > 0:
        return outcomes[0].result
    causes = [error for error in errors if not is_consequence(error)]
    if failures := [error for error in causes if isinstance(error, Exception)]:
        raise failures[0]
    if signals:
        raise _stop(signals[0])
    error = next(iter(causes + [error for error in errors if isinstance(error, RankFailure)] + errors))
    if not causes and (hung := [rank.index for rank in ranks if rank.outcome is None]):
        error.add_note(f"Still running, and so killed: {name_ranks(hung)}.")
    raise error


def _stop(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def _error_from_exit_code(rank: int, code: int) -> BaseException:
    """Why a rank ended without a report."""
    if code == _UNGUARDED_SCRIPT:
        return UserError(
            f"Each new rank imports {sys.argv[0]}, which would start the job again. Put the code that starts it under "
            '`if __name__ == "__main__":`, or run the script with torchrun.'
        )
    if code == ENDED_BY_WATCHDOG:
        return RankFailure(f"Rank {rank} was ended because the job had failed. It has printed the cause.")
    if -code in STOP_SIGNALS:
        return _stop(-code)
    if code >= 0:
        return ChildProcessError(f"Rank {rank} exited with code {code} before its work was done.")
    hint = " The system does that when it runs out of memory." if -code == signal.SIGKILL else ""
    return ChildProcessError(f"Rank {rank} was killed by signal {-code} ({signal.strsignal(-code)}).{hint}")


def _run_rank(
    pipe: Connection, environment: dict[str, str], streams: Sequence[Connection], plain_warnings: bool
) -> None:
    # A forked rank has the environment and the streams of the server, which may have started long ago.
    os.environ.clear()
    os.environ.update(environment)
    for number, stream in enumerate(streams, 1):
        os.dup2(stream.fileno(), number)
        stream.close()
    if plain_warnings:
        warnings.formatwarning = plain_warning
    threading.Thread(target=_end_with_parent, daemon=True).start()
    rank = int(environment["RANK"])
    try:
        try:
            signal.signal(signal.SIGINT, _interrupt_once)
            torch.set_num_threads(int(environment["OMP_NUM_THREADS"].partition(",")[0]))
            function, args = _load_call(pipe.recv_bytes())
            result = function(*args)
        finally:
            for stop in STOP_SIGNALS:
                signal.signal(stop, signal.SIG_IGN)
        pipe.send_bytes(_dumps(_Outcome(result if rank == 0 else None), "the result"))
    except BaseException as error:
        pipe.send_bytes(_dumps(_Outcome(None, _portable(error, rank), time.time()), "the error"))
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # An orderly exit could wait forever for a collective.


def _interrupt_once(number: int, frame: Any) -> None:
    """A terminal's Ctrl-C arrives twice, directly and from the launcher. The second must not cut the cleanup short."""
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _load_call(data: bytes) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    try:
        return _loads(data)
    except (AttributeError, ImportError) as error:
        raise UserError(
            f"The new ranks cannot import something that they were given: {error}. Define it at the top level of a "
            "file, and not in a notebook or under the script's __main__ guard."
        ) from None


def _portable(error: BaseException, rank: int) -> BaseException:
    """A copy of the error that can be pickled. A traceback cannot, so it goes along as text."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if isinstance(error, Exception) and not isinstance(error, UserError | RankFailure):
        copy.add_note(f"On rank {rank}:\n{''.join(traceback.format_exception(error)).rstrip()}")
    return copy


def _dumps(value: Any, what: str) -> bytes:
    """Unlike multiprocessing's own pickling, this copies tensors and does not move them to shared memory."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"Ranks are separate processes, so {what} must be picklable: {error}. Use functions and classes from the "
            "top level of a file in place of lambdas and local ones, or run the script with torchrun."
        ) from None
    return buffer.getvalue()


def _loads(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=False)


def _context() -> Any:
    if torch.cuda.is_available():
        # Importing a library may initialise CUDA, after which no fork can use it.
        return multiprocessing.get_context("spawn")
    wanted = [name for name in _PRELOADED if name.partition(".")[0] in sys.modules]
    listed = forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
    multiprocessing.set_forkserver_preload([name for name in dict.fromkeys(listed + wanted) if name != "__main__"])
    return multiprocessing.get_context("forkserver")


@contextmanager
def _rendezvous(world_size: int) -> Iterator[dict[str, str]]:
    """Serve the ranks' store on loopback, as torchrun's agent does, and yield the environment that they share."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    yield {
        **os.environ,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // world_size)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MASTER_ADDR": host,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GROUP_RANK": "0",
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
    }


@contextmanager
def _importable_main() -> Iterator[None]:
    """A script from standard input claims to be the file `<stdin>`, which new processes would try to import."""
    names = vars(sys.modules["__main__"])
    hidden = {"__file__": names.pop("__file__")} if names.get("__file__") == "<stdin>" else {}
    try:
        yield
    finally:
        names.update(hidden)


@contextmanager
def deferred_signals(impatient: bool = False) -> Iterator[list[int]]:
    """Record Ctrl-C and SIGTERM instead of exiting. Yields the list of those that have come.

    If `impatient`, a second Ctrl-C interrupts at once. That does not suit a rank, whose launcher repeats the first.
    """
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if impatient and number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as stack:
        # Only the main thread may set handlers; elsewhere the signals keep their effect.
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, note))
        yield received
