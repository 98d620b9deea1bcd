"""From the command line to one of the commands, and from its mistakes to an exit code."""

import atexit
import errno
import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from lamella.errors import UserError, plain_warning, shorten
from lamella.references import any_resolved

USER_ERROR, INTERRUPTED, BROKEN_PIPE = 2, 130, 141

_REMEDIES: dict[int | None, str] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some space, or write to another disk."),
    **dict.fromkeys((errno.ENAMETOOLONG, errno.ELOOP), "Give another path."),
}

COMMANDS = {
    "train": "Train or fine-tune a model. The same command again resumes.",
    "eval": "Measure a model's loss on data.",
    "predict": "Write log-probabilities, classes or embeddings, a JSON line for each input row.",
    "generate": "Complete prompts, a JSON line for each input row.",
    "chat": "Talk to a model, or to a run's.",
    "data": "Show what is learned from data, and count the rows kept and dropped.",
    "plan": "Show how a run would fit in memory, and rank layouts, without a GPU.",
    "check": "Check that a layout gives the types and the gradients of one process.",
    "export": "Write a Hugging Face folder from a run's checkpoint.",
    "report": "Compare runs on one self-contained HTML page.",
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `lamella` with these arguments, by default the process's own. A failure raises `SystemExit`."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if arguments is None:
        # While torch and transformers are imported, full collections find nothing and take a tenth of the time.
        gc.set_threshold(*gc.get_threshold()[:2], 200)
        atexit.register(_skip_last_collections)
    _print_any_text()
    logging.basicConfig(format="%(message)s")
    warnings.formatwarning = plain_warning
    try:
        _run(name, rest)
        sys.stdout.flush()
    except UserError as error:
        print(f"lamella: {error}", file=sys.stderr)
        raise SystemExit(USER_ERROR) from None
    except ChildProcessError as error:  # Another rank was killed, failed or hangs.
        raise SystemExit(f"lamella: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
    except BrokenPipeError:
        _drop_output()  # The reader has what it wanted, as after `| head`.
        raise SystemExit(BROKEN_PIPE) from None
    except OSError as error:
        if error.errno not in _REMEDIES:
            raise
        place = error.filename or "the output"
        print(shorten(f"lamella: Cannot use {place}: {error.strerror}. {_REMEDIES[error.errno]}"), file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:
            _drop_output()
        raise SystemExit(USER_ERROR) from None


def _skip_last_collections() -> None:
    """Python takes over a second to collect torch's objects as it exits. A user's may still have a file to flush."""
    is_ours = Path(sys.argv[0]).name == "lamella" or getattr(sys.modules["__main__"], "__package__", "") == "lamella"
    # Extensions made with nanobind, such as Triton from 3.9 on, would list what was not collected as leaks.
    reports_leaks = any(metaclass.__module__ == "nanobind" for metaclass in type.__subclasses__(type))
    if is_ours and not any_resolved() and not reports_leaks:
        gc.freeze()


def _print_any_text() -> None:
    """A file or a pipe gets UTF-8 whatever the locale is. A terminal gets escapes for what it cannot show."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.encoding.lower().startswith("utf"):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")


def _drop_output() -> None:
    """Python would fail again when it flushes stdout at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(name: str, arguments: Sequence[str]) -> None:
    """Each branch imports what it needs, so that the help comes at once."""
    if name in ("-h", "--help"):
        commands = "\n".join(f"  {command:<10}{summary}" for command, summary in COMMANDS.items())
        print(f"usage: lamella COMMAND [OPTIONS.yaml] [--flag VALUE ...]\n\n{commands}\n")
        print("`lamella COMMAND --help` lists a command's flags.")
    elif name == "--version":
        from importlib.metadata import version

        print(version("lamella"))
    elif name in COMMANDS:
        from lamella.cli import commands as functions
        from lamella.cli.parsing import Invocation

        getattr(functions, f"run_{name}")(Invocation(name, COMMANDS[name], arguments))
    else:
        similar = get_close_matches(name, COMMANDS, n=1) or COMMANDS
        raise UserError(f"There is no command {name!r}. Try {', '.join(similar)}.")
