"""Where a Hugging Face model's settings, tokenizer and weights come from: the Hub, a folder or a loaded model."""

import copy
import os
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from lamella.errors import UserError
from lamella.options import ModelConfig, RunConfig
from lamella.paths import user_path
from lamella.pretrained import peft_format
from lamella.pretrained.peft_format import StoredAdapter, read_adapter
from lamella.state import read_weights, resolve_model
from lamella.state.hub import CARD, LEGAL_FILES, TOKENIZER_FILES, fetch, hub_id_of
from lamella.state.run_signs import is_run
from lamella.state.weights import fingerprint


class Source:
    """A model that is given by its Hub id or folder. `folder` has its settings; the weights are fetched on demand."""

    folder: Path
    frozen: frozenset[str] = frozenset()
    """transformers' names of the parameters that the user has frozen."""
    names_classes = True
    """Whether a classifier's config has the names of its classes, or else the data does."""

    def __init__(self, options: ModelConfig, tokenizer: Any = None) -> None:
        self.options, self._tokenizer = options, tokenizer
        self.folder = self._settings_folder()

    def _settings_folder(self) -> Path:
        return resolve_model(self.options.model, weights=False, revision=self.options.revision)

    @property
    def _is_local(self) -> bool:
        return user_path(self.options.model).is_dir()

    @property
    def revision(self) -> str | None:
        """The commit of a model from the Hub."""
        return None if self._is_local else self.folder.name

    @property
    def address(self) -> str:
        """What transformers loads it by."""
        return str(self.folder.absolute()) if self._is_local else self.options.model

    @property
    def hub_id(self) -> str | None:
        return hub_id_of(self.folder) if self._is_local else self.options.model

    @cached_property
    def weights_folder(self) -> Path:
        return resolve_model(self.options.model, allow_pickle=self.options.allow_pickle, revision=self.revision)

    def weights(self) -> Mapping[str, Tensor]:
        return read_weights(self.weights_folder, allow_pickle=self.options.allow_pickle)

    def identity(self) -> dict[str, Any]:
        """What tells these weights from others, for a run that resumes."""
        found = {"adapter": self.adapter.fingerprint} if self.adapter else {}
        return found if self.options.from_scratch else found | {"weights": fingerprint(self.weights())}

    def notices(self) -> Path | None:
        """The folder with the model's card and licence."""
        return notices_of(self.address, self.revision)

    @cached_property
    def adapter(self) -> StoredAdapter | None:
        options = self.options
        if options.adapter:
            return read_adapter(options.adapter)
        if options.from_scratch or not (self.folder / peft_format.CONFIG).is_file():
            return None
        found = f"{options.model} holds an adapter beside its weights"
        if isinstance(options, RunConfig) and is_run(user_path(options.out)):
            warnings.warn(f"{found}. This run began without it, and goes on without it.", stacklevel=1)
            return None
        if isinstance(options, RunConfig) or options.uses_lora:
            raise UserError(
                f"{found}, which transformers applies. To train it further, add --adapter {options.model}. To train "
                f"the model without it, move {peft_format.CONFIG} away."
            )
        warnings.warn(f"{found}. It is applied, as in transformers.", stacklevel=1)
        return read_adapter(options.model)

    @cached_property
    def other_tokenizer(self) -> Any:
        """The one that takes the place of the model's own: the user's, or else that in the adapter's folder."""
        if self._tokenizer is not None:
            return as_tokenizer(self._tokenizer)
        if self.adapter and any(any(self.adapter.folder.glob(name)) for name in ("tokenizer*", "vocab.*")):
            return load_tokenizer(self.adapter.folder, str(self.adapter.folder))
        return None

    @property
    def other_processor(self) -> Any:
        """The user's, if a processor was given as the tokenizer."""
        return self._tokenizer if hasattr(self._tokenizer, "image_processor") else None

    def take_result(self, out: Path) -> None:
        """Called when the run in `out` has exported its model."""


def notices_of(name: str, revision: str | None) -> Path | None:
    if Path(name).is_dir():
        return Path(name)
    with suppress(UserError):
        return fetch(name, [CARD, *LEGAL_FILES], revision)
    warnings.warn(
        f"The licence of {name} could not be fetched. Add it to the export before you share it.", stacklevel=1
    )
    return None


def load_tokenizer(folder: Path, name: str) -> Any:
    """None if the folder has no tokenizer."""
    if not any(path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)):
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
        raise UserError(f"transformers cannot load the tokenizer of {name}: {error}") from error


def as_tokenizer(given: Any) -> Any:
    """From a tokenizer, a processor, or the id or folder of a model. An object is copied, since it may be changed."""
    if isinstance(given, str | os.PathLike):
        folder = user_path(given)
        folder = folder if folder.is_dir() else resolve_model(given, weights=False)
        if (tokenizer := load_tokenizer(folder, str(given))) is None:
            raise UserError(f"{given} has no tokenizer's files.")
        return tokenizer
    tokenizer = getattr(given, "tokenizer", given)
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise UserError(f"tokenizer must be a transformers tokenizer or processor, not a {type(given).__name__}.")
    return copy.deepcopy(tokenizer)


def pack_tokenizer(tokenizer: Any) -> dict[str, Tensor]:
    """Its files as byte tensors, which a checkpoint can hold."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = {str(path.relative_to(folder)): path for path in sorted(Path(folder).rglob("*")) if path.is_file()}
        return {name: torch.from_numpy(np.fromfile(path, np.uint8)) for name, path in files.items()}


def unpack_tokenizer(files: Mapping[str, Tensor]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            if any(fnmatchcase(name, pattern) for pattern in TOKENIZER_FILES) and ".." not in name:
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(content.numpy().tobytes())
        return load_tokenizer(Path(folder), "the run")
