"""Whether `--out` can take a run or a file of results. Nothing here writes, or imports torch."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from lamella.errors import UserError
from lamella.paths import user_path
from lamella.state.files import writing
from lamella.state.run_signs import is_run

_ENTRIES_OF_A_RUN = ("model", "adapter", "checkpoints", "config.yaml", "metrics.jsonl")


def require_place_for_run(out: Path) -> None:
    with writing(out):
        _require_folder(out, out)
        if (present := [name for name in _ENTRIES_OF_A_RUN if (out / name).exists()]) and not is_run(out):
            raise UserError(
                f"{out} is not a Lamella run, and its {', '.join(present)} would be overwritten. Choose another --out."
            )
        for folder in (out, out / "checkpoints"):
            if folder.exists() and not os.access(folder, os.W_OK):
                raise UserError(f"{folder} is read-only. Make it writable, or copy the run and use that as --out.")


def require_place_for_results(out: Path, data: Iterable[str]) -> None:
    with writing(out):
        if out.is_dir() or any(_is_part_of(out, name) for name in data):
            raise UserError(f"--out {out} is a folder or the data itself. Name a new file for the results.")
        _require_folder(out.parent, out)


def _require_folder(folder: Path, out: Path) -> None:
    """It is a folder, or can be made one."""
    nearest = next((each for each in (folder, *folder.parents) if each.exists()), folder)
    if not nearest.is_dir():
        raise UserError(f"Cannot write {out}: {nearest} is not a folder. Choose another --out.")
    if nearest != out and not os.access(nearest, os.W_OK):
        raise UserError(f"Cannot write {out}: {nearest} is read-only. Choose another --out.")


def _is_part_of(file: Path, source: str) -> bool:
    """Whether the file, folder or glob `source` takes in `file`."""
    path = user_path(source)
    matches = [path, *filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True)))]  # noqa: PTH207
    return file.exists() and any(file.resolve().is_relative_to(match.resolve()) for match in matches)
