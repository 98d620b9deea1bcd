"""Which checkpoints a folder has, and their records. Nothing here imports torch."""

import json
import re
from pathlib import Path
from typing import Any

from lamella.errors import UserError
from lamella.paths import user_path
from lamella.state.files import MISSING, check_format, reading
from lamella.state.run_signs import RECORD

FORMAT = 1


def find_checkpoints(folder: Path | str, step: int | None) -> list[Path]:
    """That of `step`, or all, newest first. `folder` is a run's, a folder of checkpoints, or one checkpoint."""
    path = user_path(folder)
    with reading(path):
        if (path / "checkpoints").exists():
            path = path / "checkpoints"
        is_one = (path / RECORD).is_file()
    steps = {(read_record(path) or {}).get("step", step): path} if is_one else saved_steps(path)
    if not (found := [checkpoint for at, checkpoint in steps.items() if step in (None, at)]):
        saved = ", ".join(map(str, reversed(steps)))
        remedy = f"Choose one of the steps {saved}." if steps else "Give the --out of a run that has saved one."
        raise UserError(f"{folder} has no checkpoint{'' if step is None else f' of step {step}'}. {remedy}")
    return found


def saved_steps(folder: Path) -> dict[int, Path]:
    """Newest first. A folder that is out of reach is an error, or a run would start again from nothing."""
    with reading(folder):
        if folder.is_symlink() and not folder.exists():
            raise UserError(
                f"{folder} is a link to {folder.readlink()}, which does not exist. "
                "Bring that folder back, or remove the link to start again."
            )
        paths = list(folder.iterdir()) if folder.is_dir() else []
    found = {int(path.name[5:]): path for path in paths if re.fullmatch(r"step-[0-9]{8,}", path.name)}
    return dict(sorted(found.items(), reverse=True))


def read_record(folder: Path) -> dict[str, Any] | None:
    """A checkpoint's record, unchecked; None if it has none that can be parsed. A later format is refused."""
    try:
        with reading(folder):
            content = (folder / RECORD).read_bytes()
    except MISSING:
        return None
    try:
        record = json.loads(content)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict):
        return None
    check_format(folder, record.get("format"), FORMAT)
    return record
