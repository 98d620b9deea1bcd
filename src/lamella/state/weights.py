"""Fill a model from stored weights, a tensor at a time."""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from lamella.errors import UserError, first_line
from lamella.parallel import ParallelModel
from lamella.paths import user_path
from lamella.state.hub import weight_files
from lamella.state.mappers import LazyTensors, Mapper, listed, rename
from lamella.state.pieces import piece_of


def model_state(model: nn.Module | ParallelModel, *, trainable_only: bool = False) -> dict[str, Tensor]:
    """This rank's parameters and persistent buffers themselves, by whole-model name; a tied weight appears once."""
    state: dict[str, Tensor] = {
        name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad or not trainable_only
    }
    for stage in [model] if isinstance(model, nn.Module) else model.stages:
        if buffers := dict(stage.named_buffers()):
            persistent = stage.state_dict(keep_vars=True)
            state |= {name: buffer for name, buffer in buffers.items() if name in persistent}
    return state


def read_weights(
    folder: Path | str, mapper: Mapper | None = None, *, allow_pickle: bool = False
) -> Mapping[str, Tensor]:
    """A folder's weights under the mapper's names. A tensor is read when it is looked up, and is not kept."""
    files: dict[str, Path] = {}
    pickled: dict[str, Tensor] = {}
    for path in weight_files(user_path(folder), allow_pickle):
        try:
            if allow_pickle and path.suffix == ".bin":
                content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
                pickled |= content
                names = list(content)
            else:
                with safe_open(path, "pt") as file:
                    names = file.keys()
        except (OSError, SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
            reason = first_line(error)[:120]
            raise UserError(f"{path} is damaged or holds more than tensors ({reason}). Fetch it again.") from error
        for name in names:
            if files.setdefault(name, path) != path:
                raise UserError(f"Both {files[name]} and {path} hold {name}. Fetch the model again.")

    def read(name: str) -> Tensor:
        if name in pickled:
            return pickled[name]
        # The file is mapped anew for each tensor, so that its pages leave memory with the tensor.
        with safe_open(files[name], "pt") as file:
            return file.get_tensor(name)

    return (mapper or Mapper())(LazyTensors(list(files), read))


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    """Tells models apart by their weights, however they are sharded. It reads only the start of each tensor."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        tensor = weights[name]
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().reshape(-1)[:1024].cpu().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def load_weights(
    state: nn.Module | Mapping[str, Tensor],
    folder: Path | str,
    mapper: Mapper | None = None,
    *,
    optional: Sequence[str] = (),
    allow_pickle: bool = False,
) -> list[str]:
    """Fill plain and sharded tensors in place, without communication, and return the `optional` ones that are absent.

    Every other tensor must be stored, and every stored one must be wanted: by `state` or, since a pipeline stage
    holds only some of them, by a rule of the mapper. `optional` takes names and shell patterns.
    """
    mapper = mapper or Mapper()
    if isinstance(state, nn.Module):
        mapper, state = mapper.then(ties(state)), model_state(state)
    return fill_weights(state, read_weights(folder, allow_pickle=allow_pickle), mapper, str(folder), optional)


def fill_weights(
    state: Mapping[str, Tensor], weights: Mapping[str, Tensor], mapper: Mapper, folder: str, optional: Sequence[str]
) -> list[str]:
    """`load_weights` from any `weights`. `folder` names them in errors."""
    stored = mapper(weights)
    absent = [name for name in state if name not in stored]
    missing = [name for name in absent if not any(fnmatchcase(name, pattern) for pattern in optional)]
    known = mapper.targets()
    unread = [name for name in stored if name not in state and name not in known]
    if missing or unread:
        problems = {"lacks": mapper.sources(missing), "has weights that the model does not use:": unread}
        found = "; it ".join(f"{problem} {listed(names)}" for problem, names in problems.items() if names)
        raise UserError(f"{folder} {found}. Check that its config.json belongs to these weights.")

    for name in filter(state.__contains__, stored):
        source, target = stored[name], state[name]
        if target.is_meta:
            raise UserError(f"{name} is on the meta device. Allocate the model with to_empty before loading it.")
        if source.shape != target.shape or source.is_floating_point() != target.is_floating_point():
            raise UserError(
                f"In {folder}, {listed(mapper.sources([name]))} gives {source.dtype} {list(source.shape)}, but {name} "
                f"is {target.dtype} {list(target.shape)}. Check that its config.json belongs to these weights."
            )
        data, box = piece_of(target)
        data.copy_(box.of(source))
    return absent


def tied_names(model: nn.Module) -> list[list[str]]:
    """The names of each parameter that has several."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return [aliases for aliases in names.values() if len(aliases) > 1]


def ties(model: nn.Module) -> Mapper:
    """A file may hold a tied weight under any of its names."""
    return Mapper(*(rename(first, first, also=others) for first, *others in tied_names(model)))
