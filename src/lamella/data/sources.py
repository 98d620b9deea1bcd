"""What the user names as data, as a stream of rows."""

import glob
import hashlib
import io
import lzma
import os
import pickle
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lamella.data.cache import file_digest
from lamella.data.decoding import File
from lamella.data.json_rows import read_json
from lamella.data.rows import BadRow, Row, without_nulls
from lamella.data.table_rows import read_table
from lamella.errors import UserError

_FORMATS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), "text"),
}
_COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or plain text",
    b"%PDF-": "a PDF. Extract its text first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_DATA_SET_PAPERS = re.compile(r"(readme|license)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)
_HUB_ID = re.compile(r"(?P<path>\w[\w.-]*/[\w.-]+)(@(?P<name>[\w.-]+))?(:(?P<split>.+))?")
_MOST_SOURCES = 16  # more are the shards of one, from a glob that the shell expanded
_TEXT_BLOCK = 2**20  # characters; a tokenizer needs some 100 bytes for each, and one core for a document


@dataclass
class Files:
    """A file, a folder or a glob."""

    name: str
    paths: list[Path]
    warnings: list[str] = field(default_factory=list)
    _done: int = 0
    _file: File | None = None

    def __post_init__(self) -> None:
        self._size = sum(path.stat().st_size for path in self.paths)

    def identity(self) -> Any:
        return [(str(path), file_digest(path)) for path in self.paths], self.warnings

    def progress(self) -> float:
        return (self._done + (self._file.position if self._file else 0)) / max(self._size, 1)

    def rows(self, encoding: str | None, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
        readers: dict[str, Callable[[File], Iterator[Row]]] = {
            "json": read_json,
            "table": lambda file: read_table(file, is_header),
            "parquet": _read_parquet,
            "arrow": _read_arrow,
            "text": _read_text,
        }
        for path in self.paths:
            self._file = File(path, encoding, self.warnings.append)
            try:
                yield from readers[_format(self._file, is_header)](self._file)
            except BadRow as error:
                if _FORMATS.get(_suffix(path), "text") != "text":
                    raise UserError(f"{path}: {error}.") from None
                yield Row(str(path), error)  # a text file is a single row
            except UserError:
                raise
            except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
                raise UserError(f"{path} cannot be read: {error}. Is it damaged or cut short?") from None
            self._done += path.stat().st_size


@dataclass
class Records:
    """Rows in memory, or a `datasets.Dataset`."""

    name: str
    records: Any
    warnings: list[str] = field(default_factory=list)
    _done: int = 0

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

    def rows(self, encoding: str | None, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
        from_arrow = hasattr(self.records, "features")
        for record in self.records.with_format(None) if from_arrow else self.records:
            self._done += 1
            yield Row(f"{self.name}, row {self._done}", without_nulls(record) if from_arrow else record)


Source = Files | Records


def find_sources(data: Any, keep_apart: bool = False) -> list[Source]:
    """`data` is one source or a list of them. A source is a path, a glob, a Hub id, a data set or a list of rows."""
    several = isinstance(data, list | tuple) and not any(_is_row(item) for item in data[:1])
    sources = [_source(item, number) for number, item in enumerate(data if several else [data], 1)]
    files = [source for source in sources if isinstance(source, Files)]
    if keep_apart or len(files) < len(sources) or len(files) <= _MOST_SOURCES:
        return sources
    paths = [path for source in files for path in source.paths]
    warnings = [warning for source in files for warning in source.warnings]
    return [Files(f"{files[0].name} and {len(files) - 1:,} more", paths, warnings)]


def _is_row(item: Any) -> bool:
    return isinstance(item, Mapping) and not any(hasattr(value, "features") for value in item.values())


def _source(item: Any, number: int) -> Source:
    if isinstance(item, str | os.PathLike):
        try:
            return _named(os.fspath(item))
        except OSError as error:
            raise UserError(f"{item} cannot be read: {error.strerror}.") from None
    if isinstance(item, Mapping):
        raise UserError(f"The data is a mapping of {', '.join(map(str, item))}. Give one split, or a list of rows.")
    if hasattr(item, "features") and hasattr(item, "__len__"):
        return Records(f"data set {number}", item)
    if not isinstance(item, Iterable):
        raise UserError(f"A {type(item).__name__} is not data. Give a path, a data set or a list of rows.")
    if hasattr(item, "features"):
        return Records(f"data set {number}", [without_nulls(record) for record in item])
    return Records(f"data set {number}", list(item))


def _named(name: str) -> Source:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return _folder(name, path)
    if path.is_file():
        return Files(name, [path])
    if name and path.exists():
        raise UserError(f"{name} is a pipe or a device, and data is read more than once. Save it to a file.")
    matches = sorted(map(Path, glob.glob(str(path), recursive=True))) if name else []  # noqa: PTH207
    if files := [match for match in matches if match.is_file()]:
        return Files(name, files)
    if (hub := _HUB_ID.fullmatch(name)) and not _suffix(path) and not Path(path.parts[0]).exists():
        return Records(name, _load_from_hub(name, hub["path"], hub["name"], hub["split"] or "train"))
    raise UserError(f"There is no data file or folder {name!r}. Check the path (the current folder is {Path.cwd()}).")


def _folder(name: str, folder: Path) -> Files:
    visible = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    paths = [path for path in visible if _suffix(path)]
    if any(_FORMATS[_suffix(path)] != "text" for path in paths):
        paths = [path for path in paths if not _DATA_SET_PAPERS.fullmatch(path.name)]
    if not paths:
        raise UserError(f"{name} holds no data file ({' '.join(_FORMATS)}). Name other files with a quoted glob.")
    others = sorted(str(path.relative_to(folder)) for path in set(visible) - set(paths))
    warnings = [f"{name}: {len(others)} other file(s) were not read: {', '.join(others[:5])}."] if others else []
    return Files(name, paths, warnings)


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


def _suffix(path: Path) -> str:
    """The suffix that names a known format, or the empty string."""
    suffix = Path(path.stem if path.suffix.lower() in _COMPRESSED else path.name).suffix.lower()
    return suffix if suffix in _FORMATS else ""


def _format(file: File, is_header: Callable[[list[str]], bool]) -> str:
    with file.binary() as stream:
        head = stream.read(64)
    for magic, what in _UNREADABLE.items():
        if head.startswith(magic):
            raise UserError(f"{file.path} is {what}.")
    if head.startswith((b"PAR1\x15", b"ARROW1\0")):
        return "parquet" if head.startswith(b"PAR1") else "arrow"
    named = _FORMATS.get(_suffix(file.path), "text")
    if named != "text":
        return named
    # Rows under another name, such as Excel's "Unicode text", must not be learned as prose.
    with file.text() as stream:
        line = stream.read(2**16).lstrip().partition("\n")[0]
    if re.match(r'(\[\s*)?\{\s*"[^"]+"\s*:', line):
        return "json"
    tables = (line.replace('"', "").split(separator) for separator in "\t,;" if separator in line)
    return "table" if any(" " not in "".join(cells) and is_header(cells) for cells in tables) else "text"


def _read_text(file: File) -> Iterator[Row]:
    """A file is one document. A very long one becomes several, which end at paragraphs where it has any."""
    text, line = "", 1
    with file.text() as stream:
        while text := text + stream.read(_TEXT_BLOCK):
            end = len(text)
            if end >= _TEXT_BLOCK:
                breaks = (at + len(mark) for mark in ("\n\n", "\n", " ") if (at := text.rfind(mark, end // 2)) > 0)
                end = next(breaks, end)
            yield Row(f"{file.path}, line {line}", {"text": text[:end]})
            text, line = text[end:], line + text.count("\n", 0, end)


def _read_parquet(file: File) -> Iterator[Row]:
    import pyarrow.parquet

    with file.binary() as stream:
        yield from _arrow_rows(file, pyarrow.parquet.ParquetFile(_seekable(stream)).iter_batches(256))


def _read_arrow(file: File) -> Iterator[Row]:
    import pyarrow as pa

    with file.binary() as stream:
        if stream.peek(6).startswith(b"ARROW1"):  # type: ignore[attr-defined]
            reader = pa.ipc.open_file(_seekable(stream))
            yield from _arrow_rows(file, map(reader.get_batch, range(reader.num_record_batches)))
        else:
            yield from _arrow_rows(file, pa.ipc.open_stream(stream))


def _seekable(stream: Any) -> Any:
    return stream if stream.seekable() else io.BytesIO(stream.read())


def _arrow_rows(file: File, batches: Iterable[Any]) -> Iterator[Row]:
    slices = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
    records = (record for rows in slices for record in rows.to_pylist(maps_as_pydicts="strict"))
    for number, record in enumerate(records, 1):
        yield Row(f"{file.path}, row {number}", {key: without_nulls(value) for key, value in record.items()})
