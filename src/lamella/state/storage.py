"""One checkpoint on disk: a Distributed Checkpoint of tensors, a JSON record, and the checksums of both."""

import hashlib
import io
import json
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed.checkpoint as dcp
from torch import Size, Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from lamella.errors import UserError
from lamella.state.files import MISSING, discard, draft_of, publish, reading, writing
from lamella.state.pieces import Box, Piece, piece_of
from lamella.state.rank_group import RankGroup
from lamella.state.records import FORMAT, read_record
from lamella.state.run_signs import RECORD

_METADATA = ".metadata"
_CHECKSUMS = "SHA256SUMS"
# One thread serializes, or checksums, more slowly than a disk writes. Files of this size are handled side by side.
_FILE_BYTES, _THREADS = 2**29, 8
_MOST_OPEN_FILES = 128  # Half of what macOS allows a process.

# All that the metadata's pickle may name, besides dtypes.
_METADATA_GLOBALS = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class CheckpointPruned(UserError):
    """A checkpoint was removed while it was being read."""


class _OpenFiles(FileSystem):
    """Reads through handles that were opened beforehand, which go on working when the files are deleted."""

    def __init__(self, files: Mapping[Path, BinaryIO]) -> None:
        self.files = files

    def create_stream(self, path: Any, mode: str) -> Any:
        return nullcontext(self.files[path]) if path in self.files else super().create_stream(path, mode)


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # The default would pickle the folder's path.


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        super().__init__()
        self.pieces = pieces

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.pieces[index.fqn].data.cpu().contiguous()


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, data: Tensor) -> None:
        super().__init__()
        self.data = data

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.data


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or name in _METADATA_GLOBALS.get(module, ())):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class(module, name)


def _chunk(box: Box) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(Size(box.offsets), Size(box.sizes))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksums(paths: Sequence[Path]) -> dict[str, str]:
    with ThreadPoolExecutor(_THREADS) as threads:
        return dict(zip((path.name for path in paths), threads.map(_checksum, paths), strict=True))


def _split(items: list[dcp.WriteItem], sizes: list[int]) -> list[list[dcp.WriteItem]]:
    """Runs of about equal size, at most one for each thread."""
    share = max(_FILE_BYTES, sum(sizes) // _THREADS + 1)
    runs = groupby(zip(accumulate(sizes, initial=0), items, strict=False), key=lambda pair: pair[0] // share)
    return [[item for _, item in run] for _, run in runs]


def write_checkpoint(folder: Path, pieces: Mapping[str, Piece], record: dict[str, Any], ranks: RankGroup) -> None:
    """Each rank writes its `pieces`, which no other rank has. The folder appears whole or not at all."""
    draft = draft_of(folder)
    items = [
        dcp.WriteItem(
            MetadataIndex(name, box.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(_chunk(box), TensorProperties(data.dtype), Size(box.shape)),
        )
        for name, (data, box) in pieces.items()
    ]

    def clear() -> None:
        with writing(folder):
            for leftover in folder.parent.glob(draft_of(Path("step-*")).name):
                discard(leftover)
            draft.mkdir(parents=True)

    # torch holds a file's tensors on the host until it is complete, so those on a GPU get a file each, in turn.
    on_host = all(piece.data.is_cpu for piece in pieces.values())

    def write_share(index: int, share: list[dcp.WriteItem]) -> list[Any]:
        writer = _Writer(draft, on_host, per_thread_copy_ahead=0)  # Copies ahead would use a CUDA stream.
        prefix: Any = f"{ranks.rank}_part{index}" if index else ranks.rank
        writer.set_up_storage_writer(False, rank=prefix, use_collectives=False)
        return writer.write_data(writer.prepare_local_plan(dcp.SavePlan(share)), _SavePlanner(pieces)).wait()

    def write_own() -> tuple[dcp.SavePlan, list[Any], dict[str, str]]:
        sizes = [piece.data.nbytes for piece in pieces.values()]
        shares = _split(items, sizes) if on_host and items else [items]
        # Not the writer's own threads, whose errors are lost.
        with writing(folder), ThreadPoolExecutor(_THREADS) as threads:
            results = [result for each in threads.map(write_share, range(len(shares)), shares) for result in each]
            return dcp.SavePlan(items), results, _checksums(sorted(draft.glob(f"__{ranks.rank}_*")))

    def commit() -> None:
        plans, results, sums = zip(*written, strict=True)
        checksums = {name: checksum for own in sums for name, checksum in own.items()}
        if absent := [name for name in checksums if not (draft / name).exists()]:
            raise UserError(f"Rank 0 cannot see {draft / absent[0]}. Put the run on a disk that all nodes share.")
        with writing(folder):
            _Writer(draft).finish(create_default_global_save_plan(list(plans))[1], list(results))
            (draft / RECORD).write_text(json.dumps({"format": FORMAT} | record), encoding="utf-8")
            checksums |= {name: _checksum(draft / name) for name in (_METADATA, RECORD)}
            lines = [f"{checksum}  {name}\n" for name, checksum in checksums.items()]
            (draft / _CHECKSUMS).write_text("".join(lines), encoding="utf-8")
            publish(draft, folder)

    ranks.on_rank_zero(clear)
    try:
        written = ranks.gather(write_own)
        ranks.on_rank_zero(commit)
    finally:
        if ranks.rank == 0:
            discard(draft)


def find_damage(folder: Path, ranks: RankGroup) -> str | None:
    """What is wrong with a checkpoint's files, if anything. The ranks share the reading."""

    def compare_checksums() -> str | None:
        lines = (folder / _CHECKSUMS).read_text(encoding="utf-8", errors="replace").splitlines()
        entries = [re.fullmatch(r"([0-9a-f]{64})  ([\w.]+)", line) for line in lines]
        checksums = {entry[2]: entry[1] for entry in entries if entry}
        if not all(entries) or {RECORD, _METADATA, *(p.name for p in folder.glob("__*.distcp"))} - checksums.keys():
            return f"{_CHECKSUMS} is incomplete"
        found = _checksums([folder / name for name in checksums][ranks.rank :: ranks.size])
        return next((f"{name} is truncated or altered" for name in found if found[name] != checksums[name]), None)

    def check_share() -> str | None:
        try:
            read_record(folder)  # First, since a later format may have other files, and would look damaged.
            with reading(folder):
                return compare_checksums()
        except MISSING as error:
            return f"{Path(error.filename or folder).name}: {error.strerror}"

    return next(filter(None, ranks.gather(check_share)), None)


class StoredCheckpoint:
    """A checkpoint whose checksums hold. Any block of any tensor can be read, without communication."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with self._reading():
            record, pickled = read_record(folder), (folder / _METADATA).read_bytes()
        if record is None or record.get("format") != FORMAT:
            raise UserError(f"{folder / RECORD} was not written by Lamella: it has no known format. Do not use it.")
        self.record = record
        try:
            metadata = _MetadataUnpickler(io.BytesIO(pickled)).load()
            if any(Path(info.relative_path).name != info.relative_path for info in metadata.storage_data.values()):
                raise pickle.UnpicklingError("it points outside its folder")
        except Exception as error:
            raise UserError(f"{folder / _METADATA} was not written by Lamella: {error}. Do not use it.") from error
        self.tensors: dict[str, dcp.TensorStorageMetadata] = metadata.state_dict_metadata
        self._reader = dcp.FileSystemReader(folder)
        self._reader.set_up_storage_reader(metadata, True)

    @contextmanager
    def held_open(self) -> Iterator[None]:
        """Keep the checkpoint readable, even if its run prunes it meanwhile."""
        with ExitStack() as stack:
            with self._reading():
                paths = sorted(path for path in self.folder.iterdir() if path.suffix == ".distcp")[:_MOST_OPEN_FILES]
                files = {path: stack.enter_context(path.open("rb")) for path in paths}
            stack.callback(setattr, self._reader, "fs", self._reader.fs)
            self._reader.fs = _OpenFiles(files)
            yield

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self.folder.exists():
                raise CheckpointPruned(f"{self.folder} is gone: its run has pruned it. Try again.") from error
            raise UserError(f"Cannot read {self.folder}: {error}. Check its disk, and try again.") from error

    def fill(self, name: str, piece: Piece) -> None:
        if piece.data.numel():
            items = create_read_items_for_chunk_list(name, self.tensors[name], [_chunk(piece.box)])
            try:
                with self._reading():
                    self._reader.read_data(dcp.LoadPlan(items), _LoadPlanner(piece.data)).wait()
            except pickle.UnpicklingError as error:
                raise UserError(f"In {self.folder}, {name} is more than a tensor. Do not use it.") from error

    def read(self, name: str) -> Tensor:
        """A whole tensor, on the CPU."""
        whole = torch.empty(self.tensors[name].size, dtype=self.tensors[name].properties.dtype, device="cpu")
        self.fill(name, piece_of(whole))
        return whole


def first_identity(checkpoints: Path) -> dict[str, Any]:
    """That of the earliest checkpoint in a run's folder of them, or nothing if it has none."""
    records = map(read_record, sorted(checkpoints.glob("step-" + "[0-9]" * 8)))
    return next(filter(None, records), {}).get("identity") or {}
