"""From the command line to one of the commands, and from its mistakes to an exit code."""

import inspect
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from difflib import get_close_matches
from importlib.metadata import version

from lamella.cli.commands import COMMANDS
from lamella.errors import UserError

USER_ERROR, INTERRUPTED, BROKEN_PIPE = 2, 130, 141


def main(arguments: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    logging.basicConfig(format="%(message)s")
    warnings.formatwarning = lambda message, *origin, **more: f"Warning: {message}\n"
    try:
        if name in ("-h", "--help"):
            print(_usage())
        elif name == "--version":
            print(version("lamella"))
        elif name in COMMANDS:
            COMMANDS[name](rest)
        else:
            similar = get_close_matches(name, COMMANDS, n=1) or COMMANDS
            raise UserError(f"There is no command {name!r}. Try {', '.join(similar)}.")
        sys.stdout.flush()
    except UserError as error:
        print(f"lamella: {error}", file=sys.stderr)
        raise SystemExit(USER_ERROR) from None
    except ChildProcessError as error:  # Another rank was killed, failed or hangs.
        raise SystemExit(f"lamella: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
    except BrokenPipeError:
        # The reader has what it wanted, as after `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(BROKEN_PIPE) from None


def _usage() -> str:
    commands = "\n".join(f"  {name:<9}{inspect.getdoc(command)}" for name, command in COMMANDS.items())
    return (
        f"usage: lamella COMMAND [OPTIONS.yaml] [--flag VALUE ...]\n\n{commands}\n\n"
        "`lamella COMMAND --help` lists a command's flags."
    )
