"""Whether `--out` can take a run, an export or a file of results. Nothing here writes, or imports torch."""

import glob
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from lamella.errors import UserError
from lamella.paths import user_path
from lamella.state.files import writing
from lamella.state.run_signs import is_run

WRITER = "lamella"  # in the metadata of the weights that it exports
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


def require_place_for_export(out: Path) -> None:
    out = out.resolve()
    with writing(out):
        if out.exists():
            require_replaceable(out, "model")
        _require_folder(out.parent, out)


def require_replaceable(out: Path, stem: str) -> None:
    if not (out.is_dir() and _is_earlier_export(out, stem)):
        raise UserError(f"{out} already holds files that are not an earlier export. Choose another folder, or move it.")
    if not os.access(out, os.W_OK):
        raise UserError(f"{out} is read-only. Make it writable, or move it, then run the same command again.")
    if out.is_mount() or out.samefile("."):
        raise UserError(
            f"{out} is {'a mount point' if out.is_mount() else 'the current folder'}, and an export takes the place "
            f"of its folder. Choose one inside it, such as {out / 'model'}."
        )


def _is_earlier_export(folder: Path, stem: str) -> bool:
    """An empty folder counts. So does a run's own result whose weights were since deleted or cut short."""
    shards = list(folder.glob("[!.]*.safetensors"))  # macOS adds a hidden twin of each file on some disks.
    if not all(path.name.startswith(stem) for path in shards):
        return False
    writers = set(map(_writer_of, shards))
    if folder.name in ("model", "adapter") and is_run(folder.parent):
        return writers <= {WRITER, None}
    return writers == {WRITER} or not any(folder.iterdir())


def _writer_of(path: Path) -> str | None:
    """None for a file that cannot be read."""
    with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get("writer", "")
    return None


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
