"""Write a model out as a Hugging Face folder, a shard at a time."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from lamella.errors import UserError
from lamella.state.files import discard, draft_of, publish, read_json, write_json, writing
from lamella.state.hub import INDEX, SETTINGS_FILES, TOKENIZER_FILES
from lamella.state.mappers import LazyTensors, Mapper
from lamella.state.pieces import piece_of, share_out
from lamella.state.team import Team
from lamella.state.weights import model_state

Transform = Callable[[str, Mapping[str, Tensor]], Tensor | None]

SHARD_BYTES = 2 << 30
_MARK = {"format": "pt", "writer": "lamella"}


def save_weights(
    out: Path | str,
    state: nn.Module | Mapping[str, Tensor],
    mapper: Mapper | None = None,
    *,
    transform: Transform | None = None,
    group: dist.ProcessGroup | None = None,
    stem: str = "model",
    shard_bytes: int = SHARD_BYTES,
    finish: Callable[[Path], None] | None = None,
) -> None:
    """Write the folder `out` atomically, with `state` in `<stem>.safetensors` under the names that `mapper` reads.

    Every rank of the gloo `group` calls this with the tensors that it has. Rank 0 fetches them one by one and never
    holds more than a shard. There, `transform(name, weights)` gives the tensor to write, or None for none, and
    `finish(folder)` adds other files before the folder takes its name.
    """
    team = Team(group)
    out = Path(out).resolve()

    def write(weights: Mapping[str, Tensor]) -> None:
        with writing(out), _replacing(out) as draft:
            tensors = _transformed(weights, (mapper or Mapper()).inverse(), transform)
            _write_shards(draft, stem, tensors, shard_bytes)
            if finish:
                finish(draft)

    _on_first_rank(write, model_state(state) if isinstance(state, nn.Module) else state, team)


def export_model(
    out: Path | str,
    state: nn.Module | Mapping[str, Tensor],
    mapper: Mapper | None = None,
    *,
    source: Path | str,
    config: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    transform: Transform | None = None,
    group: dist.ProcessGroup | None = None,
) -> None:
    """`save_weights`, with the settings of the model folder `source`; `config` and `tokenizer` override those."""
    source = Path(source)
    if source.resolve() == Path(out).resolve():
        raise UserError(f"{out} is the model that was trained from, and would be lost. Choose another folder.")

    def add_settings(folder: Path) -> None:
        settings = _with_old_rope_spelling(read_json(source / "config.json") | dict(config or {}))
        dtype = _main_dtype(folder)
        write_json(folder / "config.json", settings | {"dtype": dtype, "torch_dtype": dtype})
        write_json(folder / "generation_config.json", _generation_config(source, settings, tokenizer))
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
            return
        for path in (path for pattern in TOKENIZER_FILES for path in source.glob(pattern)):
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)

    save_weights(out, state, mapper, transform=transform, group=group, finish=add_settings)


def _on_first_rank(work: Callable[[Mapping[str, Tensor]], None], state: Mapping[str, Tensor], team: Team) -> None:
    """Rank 0 works on whole CPU tensors; the others send their pieces of each one that it asks for."""
    if team.group is None:
        work(LazyTensors(list(state), lambda name: piece_of(state[name]).data.cpu()))
        return
    pieces = {name: piece_of(tensor) for name, tensor in state.items()}
    owners = share_out(pieces, team)
    dtypes: dict[str, torch.dtype] = {}
    for held in team.each(lambda: {name: piece.data.dtype for name, piece in pieces.items()}):
        dtypes |= held

    def fetch(name: str) -> Tensor:
        whole = torch.empty(next(iter(owners[name].values())).shape, dtype=dtypes[name])
        team.broadcast(name)
        for rank, box in owners[name].items():
            data = pieces[name].data if rank == 0 else torch.empty(box.sizes, dtype=whole.dtype)
            if rank != 0:
                dist.recv(data, group=team.group, group_src=rank)
            box.of(whole).copy_(data)
        return whole

    def ask() -> None:
        try:
            work(LazyTensors(list(owners), fetch))
        finally:
            team.broadcast("")

    def answer() -> None:
        while name := team.broadcast(""):
            if team.rank in owners[name]:
                dist.send(pieces[name].data.cpu().contiguous(), group=team.group, group_dst=0)

    team.each(ask if team.rank == 0 else answer)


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
        save_file(shard, path, _MARK)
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


@contextmanager
def _replacing(out: Path) -> Iterator[Path]:
    """A new folder that becomes `out`. Only an earlier export is replaced, and files added to that one are kept."""
    draft, previous = draft_of(out), out.with_name(f".{out.name}.previous")
    if previous.exists() and not out.exists():  # A kill fell between the two renames below.
        previous.rename(out)
    if out.exists() and not _is_replaceable(out):
        raise UserError(f"{out} already holds files that are not an earlier export. Choose another folder, or move it.")
    discard(draft)
    discard(previous)
    try:
        draft.mkdir(parents=True)
        if out.exists():
            ours = shutil.ignore_patterns(*SETTINGS_FILES, "*.safetensors", f"*.safetensors{INDEX}", "*_chat_templates")
            shutil.copytree(
                out, draft, True, lambda at, names: ours(at, names) if Path(at) == out else (), dirs_exist_ok=True
            )
        yield draft
        if out.exists():
            out.rename(previous)
        publish(draft, out)
    finally:
        if previous.exists() and not out.exists():
            previous.rename(out)
        discard(draft)
        discard(previous)


def _is_replaceable(folder: Path) -> bool:
    def is_ours(path: Path) -> bool:
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            return file.metadata() == _MARK
        return False

    shards = list(folder.glob("*.safetensors"))
    return all(map(is_ours, shards)) if shards else folder.is_dir() and not any(folder.iterdir())


def _main_dtype(folder: Path) -> str:
    sizes: Counter[torch.dtype] = Counter()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for tensor in map(file.get_tensor, file.keys()):  # Mapped, not read.
                sizes[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    return str(sizes.most_common(1)[0][0]).removeprefix("torch.")


def _with_old_rope_spelling(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 ignores `rope_parameters`, and would silently use its default frequencies."""
    rope = config.get("rope_parameters") or {}
    if "rope_theta" not in rope:
        return config
    scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
    # The scaling repeats theta, since transformers 5 prefers it to `rope_parameters` as a whole.
    spelling = {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": config.get("rope_scaling") or (rope if scaled else None),
    }
    return config | spelling


def _generation_config(source: Path, config: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    if (source / "generation_config.json").is_file():
        settings = read_json(source / "generation_config.json")
    else:
        settings = {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}
    # The model has learned to end with the tokenizer's token, so generation must stop there.
    stops = settings.get("eos_token_id")
    stops = [stops] if isinstance(stops, int) else stops or []
    if tokenizer is not None and tokenizer.eos_token_id not in (None, *stops):
        settings["eos_token_id"] = [*stops, tokenizer.eos_token_id]
    return settings
