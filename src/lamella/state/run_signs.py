"""What marks a folder as a run. Nothing here imports torch."""

import re
from pathlib import Path

from lamella.state.files import reading

RECORD = "state.json"  # in each checkpoint
# The version of the folder's layout. It stands in a comment, so that config.yaml remains a file of options.
FORMAT = 1
CONFIG_HEADER = f"# The resolved settings of a Lamella run, format {FORMAT}.\n"
_STATED_FORMAT = re.compile(rb"# The resolved settings of a Lamella run, format ([0-9]{1,9})\.")


def is_run(folder: Path) -> bool:
    """Either sign will do, since people delete parts of a run."""
    return stated_format(folder) is not None or any(folder.glob(f"checkpoints/step-*/{RECORD}"))


def stated_format(folder: Path) -> int | None:
    config = folder / "config.yaml"
    try:
        with reading(config):
            stated = _STATED_FORMAT.match(config.read_bytes())
    except OSError:
        return None
    return int(stated[1]) if stated else None
