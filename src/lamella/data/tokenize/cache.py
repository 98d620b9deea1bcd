"""Folders of arrays that are built once, and shared by ranks and jobs."""

import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
from filelock import FileLock, Timeout

from lamella.errors import UserError
from lamella.host import is_first_rank, supports_locks
from lamella.paths import user_path

_temporary: ContextVar[Path | None] = ContextVar("temporary cache", default=None)


@contextmanager
def temporary_cache() -> Iterator[None]:
    """What is tokenized meanwhile leaves nothing on the disk. Its mapped files last as long as they are in use."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        token = _temporary.set(Path(folder))
        try:
            yield
        finally:
            _temporary.reset(token)


def cache_folder() -> Path:
    if temporary := _temporary.get():
        return temporary
    if chosen := os.environ.get("LAMELLA_CACHE"):
        return user_path(chosen) / "data"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lamella" / "data"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    """A hash of the file's bytes. That of a large file is remembered until the file system says it changed."""
    status = path.stat()
    version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    note = cache_folder() / "digests" / digest([str(path.resolve()), *version])
    with suppress(OSError):
        if len(known := note.read_text()) == 64:
            return known
    try:
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    # Timestamps are coarse, so a file written a moment ago could change again and keep them.
    if status.st_size > 2**24 and time.time() - status.st_ctime > 2:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(found)
    return found


@cache
def _code_digest() -> str:
    """Part of every key, so that no release reads what another's rules produced."""
    return digest([path.read_text("utf-8") for path in sorted(Path(__file__).parents[1].rglob("*.py"))])


def peek(key: Any) -> tuple[Path, Any]:
    """The folder for `key` and its JSON value, which is None if it has not been built."""
    folder = cache_folder() / digest([_code_digest(), key])
    return folder, _read(folder)


def cached(key: Any, build: Callable[[Path], Any]) -> tuple[Path, Any]:
    """The folder for `key`, and the JSON value that `build` returned when it filled that folder.

    One process builds while the others wait on a file lock, which has no time limit and dies with its holder.
    """
    folder, summary = peek(key)
    if summary is not None:
        return folder, summary
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        if not supports_locks(folder.parent):  # Then each process builds, and the first to finish wins.
            _build(folder, build, folder.with_suffix(f".{uuid4().hex}.partial"))
            return folder, _read(folder)
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            held = lock.acquire(timeout=5)
        except Timeout:
            if is_first_rank():
                print("Waiting for another process that is preparing the same data.", file=sys.stderr)
            held = lock.acquire()
        with held:
            if _read(folder) is None:
                _build(folder, build, folder.with_suffix(".partial"))
            return folder, _read(folder)
    except OSError as error:
        raise UserError(
            f"The token cache in {folder.parent} cannot be written: {error.strerror or error}. "
            "Free some space, or set LAMELLA_CACHE to another folder."
        ) from None


def _read(folder: Path) -> Any:
    """The summary, if the folder is whole."""
    with suppress(OSError, ValueError, KeyError):
        entry = json.loads((folder / "entry.json").read_bytes())
        if all((folder / name).stat().st_size == size for name, size in entry["sizes"].items()):
            return entry["summary"]
    return None


def _build(folder: Path, build: Callable[[Path], Any], draft: Path) -> None:
    for stale in (folder, draft) if folder.exists() and _read(folder) is None else (draft,):
        shutil.rmtree(stale, ignore_errors=True)
    draft.mkdir()
    try:
        summary = build(draft)
        for path in draft.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
        (draft / "entry.json").write_text(json.dumps({"sizes": sizes, "summary": summary}))
        try:
            draft.rename(folder)
        except OSError:
            if _read(folder) is None:
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def mapped(path: Path, dtype: Any) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
