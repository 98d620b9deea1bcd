"""Write weights as a folder of safetensors, a shard at a time."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn

from lamella.paths import user_path
from lamella.state.destinations import WRITER, require_replaceable
from lamella.state.files import discard, draft_of, publish, write_json, writing
from lamella.state.hub import INDEX, SETTINGS_FILES
from lamella.state.mappers import LazyTensors, Mapper
from lamella.state.pieces import assign_writers, piece_of
from lamella.state.rank_group import RankGroup
from lamella.state.weights import model_state

Transform = Callable[[str, Mapping[str, Tensor]], Tensor | None]

_SHARD_BYTES = 2 << 30


def save_weights(
    out: Path | str,
    state: nn.Module | Mapping[str, Tensor],
    mapper: Mapper | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    shard_bytes: int = _SHARD_BYTES,
) -> None:
    """Write the folder `out` atomically, with `state` in safetensors under the names that `mapper` reads.

    Every rank of the gloo `group` calls this with the tensors that it has. Rank 0 fetches them one by one and never
    holds more than a shard.
    """
    write_folder(out, state, mapper, group=group, shard_bytes=shard_bytes)


def write_folder(
    out: Path | str,
    state: nn.Module | Mapping[str, Tensor],
    mapper: Mapper | None,
    *,
    group: dist.ProcessGroup | None,
    transform: Transform | None = None,
    stem: str = "model",
    shard_bytes: int = _SHARD_BYTES,
    finish: Callable[[Path], None] | None = None,
) -> None:
    """On rank 0, `finish(folder)` adds other files to `<stem>.safetensors` before the folder takes its name."""
    out = user_path(out).resolve()

    def write(weights: Mapping[str, Tensor]) -> None:
        with writing(out), _replacing(out, stem) as draft:
            tensors = _transformed(weights, (mapper or Mapper()).inverse(), transform)
            _write_shards(draft, stem, tensors, shard_bytes)
            if finish:
                finish(draft)

    _with_whole_tensors(write, model_state(state) if isinstance(state, nn.Module) else state, RankGroup(group))


def _with_whole_tensors(
    work: Callable[[Mapping[str, Tensor]], None], state: Mapping[str, Tensor], ranks: RankGroup
) -> None:
    """Rank 0 works on whole CPU tensors; the others send their pieces of each one that it asks for."""
    if ranks.group is None:
        work(LazyTensors(list(state), lambda name: piece_of(state[name]).data.cpu()))
        return
    pieces = {name: piece_of(tensor) for name, tensor in state.items()}
    owners = assign_writers(pieces, ranks)
    dtypes = ranks.merge({name: piece.data.dtype for name, piece in pieces.items()})

    def fetch(name: str) -> Tensor:
        whole = torch.empty(next(iter(owners[name].values())).shape, dtype=dtypes[name])
        ranks.broadcast(name)
        for rank, box in owners[name].items():
            data = pieces[name].data if rank == 0 else torch.empty(box.sizes, dtype=whole.dtype)
            if rank != 0:
                dist.recv(data, group=ranks.group, group_src=rank)
            box.of(whole).copy_(data)
        return whole

    def ask() -> None:
        try:
            work(LazyTensors(list(owners), fetch))
        finally:
            ranks.broadcast("")

    def answer() -> None:
        while name := ranks.broadcast(""):
            if ranks.rank in owners[name]:
                dist.send(pieces[name].data.cpu().contiguous(), group=ranks.group, group_dst=0)

    ranks.gather(ask if ranks.rank == 0 else answer)


class _LeftOut(Exception):
    """The transform gave None for a tensor that the mapper asked for."""


def _transformed(
    weights: Mapping[str, Tensor], mapper: Mapper, transform: Transform | None
) -> Iterator[tuple[str, Tensor]]:
    def make(name: str) -> Tensor:
        if (tensor := transform(name, weights) if transform else weights[name]) is None:
            raise _LeftOut
        return tensor

    mapped = mapper(LazyTensors(list(weights), make))
    for name in mapped:
        with suppress(_LeftOut):
            yield name, mapped[name]


def _write_shards(folder: Path, stem: str, tensors: Iterator[tuple[str, Tensor]], shard_bytes: int) -> None:
    shard: dict[str, Tensor] = {}
    contents: list[list[str]] = []
    held = total = 0

    def flush() -> None:
        path = folder / str(len(contents))
        save_file(shard, path, {"format": "pt", "writer": WRITER})
        _order_metadata(path)
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask and makes its files private.
        contents.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and held + tensor.nbytes > shard_bytes:
            flush()
            held = 0
        # A copy, because safetensors refuses tensors that share memory.
        shard[name] = tensor.clone(memory_format=torch.contiguous_format)
        held, total = held + tensor.nbytes, total + tensor.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for index, names in enumerate(contents):
        number = f"-{index + 1:05}-of-{len(contents):05}" if len(contents) > 1 else ""
        path = (folder / str(index)).rename(folder / f"{stem}{number}.safetensors")
        weight_map |= dict.fromkeys(names, path.name)
    if len(contents) > 1:
        write_json(folder / f"{stem}.safetensors{INDEX}", {"metadata": {"total_size": total}, "weight_map": weight_map})


def _order_metadata(path: Path) -> None:
    """safetensors writes the metadata's keys in random order, and the same run should give the same bytes."""
    first, second = b'"format":"pt"', f'"writer":"{WRITER}"'.encode()
    with path.open("r+b") as file:
        start = file.read(128).replace(second + b"," + first, first + b"," + second)
        file.seek(0)
        file.write(start)


@contextmanager
def _replacing(out: Path, stem: str) -> Iterator[Path]:
    """A new folder that becomes `out`. Only an earlier export is replaced, and files added to that one are kept."""
    draft, previous = draft_of(out), out.with_name(f".{out.name}.previous")
    if previous.exists() and not out.exists():  # A kill fell between the two renames below.
        previous.rename(out)
    if out.exists():
        require_replaceable(out, stem)
    discard(draft)
    discard(previous)
    try:
        draft.mkdir(parents=True)
        if out.exists():
            _copy_additions(out, draft)
        yield draft
        if out.exists():
            out.rename(previous)
        publish(draft, out)
    finally:
        if previous.exists() and not out.exists():
            previous.rename(out)
        discard(draft)
        discard(previous)


def _copy_additions(export: Path, draft: Path) -> None:
    ours = shutil.ignore_patterns(*SETTINGS_FILES, "*.safetensors", f"*.safetensors{INDEX}", "*_chat_templates")
    shutil.copytree(
        export,
        draft,
        symlinks=True,
        ignore=lambda folder, names: ours(folder, names) if Path(folder) == export else (),
        dirs_exist_ok=True,
    )
