"""From a model's name to a local folder whose files are safe to read."""

import glob
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lamella.errors import UserError
from lamella.paths import user_path
from lamella.state.files import read_json, reading, writing

SAFE_WEIGHTS = "model.safetensors"
PICKLED_WEIGHTS = "pytorch_model.bin"
INDEX = ".index.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
SENTENCE_FILES = ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json")
SETTINGS_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES, *PROCESSOR_FILES, *SENTENCE_FILES)
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
CARD = "README.md"
LEGAL_FILES = (
    "[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*",
    "[Nn][Oo][Tt][Ii][Cc][Ee]*",
    "USE_POLICY*",
    "USAGE_POLICY*",
    "COPYING*",
)
# After a request to the Hub has gone unanswered, only the cache is used for so long.
_SECONDS_OFFLINE = 300
_offline_until: dict[str, float] = {}
_GGUF = "GGUF is llama.cpp's format, which Lamella does not read. Give the original model, with --quantize nf4."
# What people give in place of a model, by an entry that such a folder has.
_NOT_A_MODEL = {
    "model": "For a run's result, give its model/ folder.",
    "adapter_config.json": "It is an adapter: give it with --adapter, and the model that it adapts with --model.",
    "checkpoints": "It is a run without a result so far: make one with `lamella export`.",
    "*.gguf": _GGUF,
    "SHA256SUMS": "If it is a checkpoint, make a model from it with `lamella export`.",
}


def resolve_model(
    model: str | os.PathLike[str], *, weights: bool = True, allow_pickle: bool = False, revision: str | None = None
) -> Path:
    """The folder of a local model, or of a Hub model in the cache. Code that comes with a model is never fetched.

    With `weights=False`, only the config and the tokenizer are fetched. `revision` is a branch, tag or commit.
    """
    name = os.fspath(model)
    folder = user_path(name)
    with reading(folder):
        if folder.is_file() and folder.suffix.lower() == ".gguf":
            raise UserError(f"The model {name} is a file. {_GGUF}")
        if folder.is_file():
            raise UserError(f"The model {name} is a file. Give the folder that holds config.json and the weights.")
        is_folder = bool(name) and folder.is_dir()
    if is_folder and revision is not None:
        raise UserError(f"{name} is a folder, and only a model on the Hub has revisions. Leave out --revision.")
    if not is_folder:
        if isinstance(model, os.PathLike) or is_local(name) or not is_hub_id(name):
            raise UserError(f"The model folder {name!r} does not exist. Give a folder, or a Hub id such as owner/name.")
        folder = _fetch_model(name, weights, allow_pickle, revision)
    with reading(folder):
        _check_config(folder, name)
        if weights:
            weight_files(folder, allow_pickle)
    return folder


def resolve_adapter(name: str, more: Sequence[str] = ()) -> Path:
    """The folder of a local adapter, or of a Hub adapter in the cache, with those of the `more` files that it has."""
    folder = fetch(name, [*ADAPTER_FILES, *more]) if not is_local(name) and is_hub_id(name) else user_path(name)
    if absent := [file for file in ADAPTER_FILES if not (folder / file).is_file()]:
        hint = "a run's adapter/ folder" if (folder / "adapter").is_dir() else "a LoRA adapter in PEFT's format"
        raise UserError(f"The adapter {name} has no {absent[0]}. Give {hint}.")
    return folder


def weight_files(folder: Path, allow_pickle: bool = False) -> list[Path]:
    for name in (SAFE_WEIGHTS, PICKLED_WEIGHTS):
        single, index = folder / name, folder / (name + INDEX)
        if not (single.is_file() or index.is_file()):
            continue
        if name == PICKLED_WEIGHTS and not allow_pickle:
            raise UserError(
                f"{folder} has only pickled weights ({name}), which are not safe to read from a stranger. "
                "Convert them to safetensors or, if you trust them, opt in with --allow-pickle (allow_pickle=True)."
            )
        return [single] if single.is_file() else [_locate(index, shard) for shard in _shard_names(index)]
    if any(folder.glob("*.gguf")):
        raise UserError(f"{folder} has no {SAFE_WEIGHTS}. {_GGUF}")
    raise UserError(
        f"{folder} has no {SAFE_WEIGHTS} and no index of shards. Give a model with weights in safetensors "
        "(pickled ones need --allow-pickle), or train with --from-scratch."
    )


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise UserError(f"{index} has no weight_map from names to files. Fetch the model again.")
    names = sorted(set(weight_map.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise UserError(f"{index} points outside its folder, to {name!r}. Do not use this model.")
    return names


def _locate(index: Path, name: str) -> Path:
    path = index.parent / name
    if not path.is_file():
        raise UserError(f"{index} lists {name!r}, which is missing. Fetch the model again.")
    # In the Hub's cache every file, the index too, is a link to <cache>/models--<id>/blobs or a store beside it.
    home = index.resolve().parent
    if home.name == "blobs" and home.parent.name.startswith("models--"):
        home = home.parent.parent
    if not any(path.resolve().is_relative_to(root) for root in (index.parent.resolve(), home)):
        raise UserError(f"{index} points outside its folder: {name!r} is a link. Put the file itself there.")
    return path


def _check_config(folder: Path, name: str) -> None:
    if not (folder / "config.json").is_file():
        hint = next((hint for entry, hint in _NOT_A_MODEL.items() if any(folder.glob(entry))), "")
        hint = hint or _GGUF * name.lower().endswith("gguf")  # None of such a repository's files were fetched.
        raise UserError(f"{name} has no config.json, so it is not a model in the Hugging Face format. {hint}".strip())
    config = read_json(folder / "config.json")
    if "auto_map" in config:
        from transformers import CONFIG_MAPPING

        if config.get("model_type") not in CONFIG_MAPPING:
            raise UserError(
                f"{name} needs the Python code that comes with it, which is never run for you. "
                "If you trust it, load the model yourself and pass the module to lamella.Trainer."
            )


def is_local(name: str) -> bool:
    """Whether a name is a folder's, or is spelt as only a path can be. The Hub's client is not imported for this."""
    return name.startswith((".", "/", "~")) or os.path.isdir(name)  # noqa: PTH112 (Path.is_dir may raise)


def is_hub_id(name: str) -> bool:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def is_cached(name: str) -> bool:
    """Whether the Hub's cache has anything of a model with this id."""
    from huggingface_hub import constants

    return os.path.isdir(Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}"))  # noqa: PTH112


def _fetch_model(name: str, weights: bool, allow_pickle: bool, revision: str | None) -> Path:
    # Naming the files leaves out the copies in other formats that many repositories hold.
    folder = fetch(name, [*SETTINGS_FILES, SAFE_WEIGHTS + INDEX, "adapter_config.json"], revision)
    _check_config(folder, name)
    for single in [SAFE_WEIGHTS, PICKLED_WEIGHTS][: 1 + allow_pickle] if weights else []:
        folder = fetch(name, [single, single + INDEX], folder.name)
        if (folder / single).is_file():
            break
        if (index := folder / (single + INDEX)).is_file():
            return fetch(name, [glob.escape(shard) for shard in _shard_names(index)], folder.name)
    return folder


def hub_id_of(folder: Path) -> str | None:
    """The id of a model whose folder lies in the Hub's cache."""
    match = re.search(r"/models--([^/]+)/snapshots/[^/]+$", folder.absolute().as_posix())
    return match[1].replace("--", "/") if match else None


def _hub_answers(name: str) -> bool:
    """`snapshot_download` asks without a timeout, and would wait forever for a Hub that accepts and never replies."""
    from huggingface_hub import HfApi, constants, errors

    if time.monotonic() < _offline_until.get(constants.ENDPOINT, 0):
        return False
    try:
        HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except (errors.HfHubHTTPError, errors.OfflineModeIsEnabled):  # `snapshot_download` deals with these.
        pass
    except errors.HTTPError:
        _offline_until[constants.ENDPOINT] = time.monotonic() + _SECONDS_OFFLINE
        return False
    return True


def fetch(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """The folder of the commit, in the cache, with the files that match."""
    from huggingface_hub import constants, errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class SlowOnly(tqdm):
        """Files that are already in the cache get no progress bar."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 2})

    with writing(Path(constants.HF_HUB_CACHE)):
        try:
            options: dict[str, Any] = {"revision": revision, "allow_patterns": patterns, "tqdm_class": SlowOnly}
            try:
                return Path(snapshot_download(name, local_files_only=not _hub_answers(name), **options))
            except (errors.HTTPError, errors.OfflineModeIsEnabled):
                # Given a commit, it does not fall back on the cache by itself.
                with suppress(errors.LocalEntryNotFoundError):
                    return Path(snapshot_download(name, local_files_only=True, **options))
                raise
        except errors.RevisionNotFoundError:
            raise UserError(f"The model {name} has no revision {revision!r}. Check --revision.") from None
        # `HTTPError` is that of the Hub client's own HTTP library, which differs between its versions.
        except (errors.HTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
            raise UserError(_explain(name, error)) from error


def _explain(name: str, error: BaseException) -> str:
    from huggingface_hub import errors

    # When the Hub refuses and the cache has no copy, the refusal is the cause of a "not in the cache".
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.GatedRepoError):
        return f"The model {name} is gated. Accept its terms at https://huggingface.co/{name} and run `hf auth login`."
    if status in (401, 403, 404):
        return (
            f"There is no folder {name}, and the Hub has no such model or denies access to it (HTTP {status}). "
            "Check the spelling; for a private or gated model, run `hf auth login`."
        )
    reason = f"answers HTTP {status}" if status else "cannot be reached (no network, or HF_HUB_OFFLINE is set)"
    return (
        f"There is no folder {name}, the cache does not hold that model, and the Hub {reason}. "
        "Try again when it is back, or give a local folder."
    )
