"""What the user names as data: files, folders, globs, Hub ids and objects."""

import glob
import hashlib
import os
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lamella.data.read.decoding import File
from lamella.data.read.formats import FORMATS, named_format, read_rows
from lamella.data.read.rows import Row, without_nulls
from lamella.data.read.table_rows import IsHeader
from lamella.data.tokenize.cache import file_digest
from lamella.errors import UserError
from lamella.paths import user_path

# What lies beside the rows in a data set's folder. `Dataset.map` leaves a second copy of them in its cache files.
_NOT_ROWS = re.compile(
    r"(readme|license)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f]{16}\w*\.arrow", re.IGNORECASE
)
_HELD_OUT_SPLITS = {"test", "validation", "valid", "val", "dev", "eval"}
_HUB_ID = re.compile(r"(?P<path>\w[\w.-]*/[\w.-]+)(@(?P<name>[\w.-]+))?(:(?P<split>.+))?")
_MOST_SOURCES = 16  # more are the shards of one, from a glob that the shell expanded


@dataclass
class Files:
    """A file, a folder or a glob."""

    name: str
    paths: list[Path]
    warnings: list[str] = field(default_factory=list)
    latest: tuple[Path | None, int] = None, 0
    """The file of the row that was yielded last, and its number there."""
    _done: int = 0
    _file: File | None = None

    def __post_init__(self) -> None:
        self._size = sum(path.stat().st_size for path in self.paths)

    def identity(self) -> Any:
        return [(str(path), file_digest(path)) for path in self.paths], self.warnings

    def progress(self) -> float:
        return (self._done + (self._file.position if self._file else 0)) / max(self._size, 1)

    def rows(self, encoding: str | None, is_header: IsHeader) -> Iterator[Row]:
        for path in self.paths:
            self._file = File(path, encoding, self.warnings.append)
            for number, row in enumerate(read_rows(self._file, is_header)):
                self.latest = path, number
                yield row
            self._done += path.stat().st_size


@dataclass
class Records:
    """Rows in memory, or a `datasets.Dataset`."""

    name: str
    records: Any
    warnings: list[str] = field(default_factory=list)
    _done: int = 0

    @property
    def latest(self) -> tuple[None, int]:
        return None, self._done - 1

    def row(self, number: int) -> Any:
        if hasattr(self.records, "features"):
            return self._stored[number].to_pylist()[0]
        return self.records[number]

    @cached_property
    def _stored(self) -> Any:
        """`datasets` would decode each image as it reads a row, and fetch those that are URLs."""
        return self.records.with_format("arrow")

    def identity(self) -> Any:
        if fingerprint := getattr(self.records, "_fingerprint", None):
            return self.name, fingerprint
        digest = hashlib.sha256()
        for record in self.records:
            try:
                digest.update(pickle.dumps(record))
            except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
                raise UserError(f"{self.name} must hold plain values such as strings and lists: {error}") from None
        return self.name, digest.hexdigest()

    def progress(self) -> float:
        return self._done / max(len(self.records), 1)

    def rows(self, encoding: str | None, is_header: IsHeader) -> Iterator[Row]:
        records, self._done = self.records, 0
        if "Image(" in repr(getattr(records, "features", None)):
            records = (without_nulls(row) for rows in self._stored.iter(256) for row in rows.to_pylist())
        elif hasattr(records, "features"):
            records = map(without_nulls, records.with_format(None))
        for record in records:
            self._done += 1
            yield Row(f"{self.name}, row {self._done}", record)


Source = Files | Records


def listed(data: Any) -> Any:
    """Data that can be read twice. Paths are sorted, since the order of `Path.glob` is not to be relied on."""
    if isinstance(data, Iterator | set):
        data = list(data)
        if all(isinstance(item, str | os.PathLike) for item in data):
            data.sort(key=os.fspath)
    return data


def find_sources(data: Any, keep_apart: bool = False) -> list[Source]:
    """`data` is one source or a list of them. A source is a path, a glob, a Hub id, a data set or a list of rows."""
    data = listed(data)
    several = isinstance(data, list | tuple) and not any(_is_row(item) for item in data[:1])
    sources = [_source(item, f"data set {number}") for number, item in enumerate(data if several else [data], 1)]
    files = [source for source in sources if isinstance(source, Files)]
    if keep_apart or len(files) < len(sources) or len(files) <= _MOST_SOURCES:
        return sources
    paths = [path for source in files for path in source.paths]
    warnings = [warning for source in files for warning in source.warnings]
    return [Files(f"{files[0].name} and {len(files) - 1:,} more", paths, warnings)]


def require_source(name: str) -> None:
    """Refuse a path or glob that finds nothing. No folder is searched, and the Hub is not asked."""
    if not (os.path.exists(user_path(name)) or _as_hub_id(name)):  # noqa: PTH110 (Path.exists may raise)
        _source(name, name)


def files_of(sources: list[Source]) -> set[Path]:
    return {path.resolve() for source in sources if isinstance(source, Files) for path in source.paths}


def _is_row(item: Any) -> bool:
    return isinstance(item, Mapping) and not any(hasattr(value, "features") for value in item.values())


def _source(item: Any, name: str) -> Source:
    if isinstance(item, str | os.PathLike):
        try:
            return _named(os.fspath(item))
        except OSError as error:
            raise UserError(f"{error.filename or item} cannot be read: {error.strerror}.") from None
    if isinstance(item, Mapping):
        raise UserError(f"The data is a mapping of {', '.join(map(str, item))}. Give one split, or a list of rows.")
    if hasattr(item, "features"):
        # What a transform or a stream yields is not stored, so the data set's fingerprint cannot stand for it.
        is_stored = hasattr(item, "_fingerprint") and item.format["type"] != "custom"
        return Records(name, item if is_stored else [without_nulls(_without_arrays(record)) for record in item])
    if hasattr(item, "columns"):
        return Records(name, [without_nulls(record) for record in _table_rows(item, name)])
    if not isinstance(item, Iterable):
        raise UserError(f"A {type(item).__name__} is not data. Give a path, a data set or a list of rows.")
    try:
        return Records(name, [_without_arrays(record) for record in item])
    except RecursionError:
        raise UserError(f"{name} has a row that holds itself, or is nested too deeply. Flatten it.") from None


def _table_rows(table: Any, name: str) -> list[Any]:
    """The rows of a data frame or an Arrow table. Iterating over one would give its columns."""
    import pyarrow as pa

    try:
        return pa.table(table).to_pylist()
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise UserError(f"{name} cannot be read as a table ({error}). Give its rows as a list of dicts.") from None


def _without_arrays(value: Any) -> Any:
    """Arrays and NumPy's scalars as lists and plain numbers, as pandas and `datasets` put them into rows."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _without_arrays(item) for key, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_without_arrays(item) for item in value]
    return value


def _named(name: str) -> Source:
    path = user_path(name)
    if name and path.is_dir():
        return _folder(name, path)
    if path.is_file():
        return Files(name, [path])
    if name and path.exists():
        raise UserError(f"{name} is a pipe or a device, and data is read more than once. Save it to a file.")
    matches = sorted(map(Path, glob.glob(str(path), recursive=True))) if name else []  # noqa: PTH207
    if files := [match for match in matches if _is_file(match)]:
        return Files(name, files)
    if hub := _as_hub_id(name):
        return Records(name, _load_from_hub(name, hub["path"], hub["name"], hub["split"] or "train"))
    raise UserError(f"There is no data file or folder {name!r}. Check the path (the current folder is {Path.cwd()}).")


def _as_hub_id(name: str) -> re.Match[str] | None:
    hub, path = _HUB_ID.fullmatch(name), user_path(name)
    return hub if hub and not named_format(path) and not Path(path.parts[0]).exists() else None


def _is_file(path: Path) -> bool:
    if path.is_symlink() and not path.exists():
        raise UserError(f"{path} is a link to {path.readlink()}, which does not exist. Fetch it, or remove the link.")
    return path.is_file()


def _visible_files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Unlike `rglob`, this follows links and does not pass over a folder that cannot be read."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__MACOSX")):
            continue
        if _is_file(path):
            yield path
        elif path.is_dir() and path.resolve() not in seen and not _is_result(path):
            yield from _visible_files(path, seen)


def _is_result(folder: Path) -> bool:
    """A run, a model or an adapter that was written among the data."""
    signs = ("config.yaml", "metrics.jsonl"), ("*config.json", "*.safetensors")
    return any(all(any(folder.glob(name)) for name in names) for names in signs)


def _is_image(path: Path) -> bool:
    """Rows may name it, so it is no file that was overlooked."""
    return path.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".ppm")


def _folder(name: str, folder: Path) -> Files:
    visible = list(_visible_files(folder, set()))
    paths = [path for path in visible if named_format(path)]
    if any(named_format(path) != "text" for path in paths):
        paths = [path for path in paths if not _NOT_ROWS.fullmatch(path.name)]
    if not paths:
        raise UserError(f"{name} holds no data file ({' '.join(FORMATS)}). Name other files with a quoted glob.")
    _refuse_several_splits(name, [path.relative_to(folder) for path in paths if named_format(path) != "text"])
    others = sorted(str(path.relative_to(folder)) for path in set(visible) - set(paths) if not _is_image(path))
    warnings = [f"{name}: {len(others)} other file(s) were not read: {', '.join(others[:5])}."] if others else []
    return Files(name, paths, warnings)


def _refuse_several_splits(name: str, paths: list[Path]) -> None:
    """A downloaded data set has its test rows beside its training rows, and they must not be learned unnoticed."""
    words = {path: set(re.findall("[a-z]+", str(path).lower())) for path in paths}
    training = [path for path in paths if "train" in words[path] and not words[path] & _HELD_OUT_SPLITS]
    held_out = [path for path in paths if "train" not in words[path] and words[path] & _HELD_OUT_SPLITS]
    if training and held_out:
        raise UserError(
            f"{name} holds several splits, such as {training[0]} and {held_out[0]}. Name the files or the folder of "
            "one for --data, and of the other for --eval-data. To read them all, use a quoted glob."
        )


def _load_from_hub(name: str, path: str, config: str | None, split: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"There is no file {name!r}. If it is a data set on the Hub, run: pip install 'lamella[datasets]'"
        ) from None
    try:
        return datasets.load_dataset(path, config, split=split)
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(
            f"There is no file {name!r}, and it does not load as OWNER/NAME@CONFIG:SPLIT: {error}"
        ) from None
