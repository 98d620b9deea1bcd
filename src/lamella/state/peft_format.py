"""Adapters as PEFT stores them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lamella.errors import UserError
from lamella.state.export import save_weights
from lamella.state.files import read_json, write_json
from lamella.state.hub import _fetch, _is_hub_id
from lamella.state.mappers import Mapper

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
# PEFT has no place for the names of a classifier's classes.
CLASSES = "classes.json"

# Settings that would change the result, with the only values that are implemented besides empty ones.
_FIXED_SETTINGS: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_CLS", "FEATURE_EXTRACTION"),
    "bias": ("none",),
    # The other ways to initialise an adapter also change the base model's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
    **dict.fromkeys(("use_dora", "use_qalora", "use_bdlora", "lora_bias", "rank_pattern", "alpha_pattern"), ()),
    **dict.fromkeys(("layer_replication", "trainable_token_indices", "alora_invocation_tokens", "arrow_config"), ()),
}


@dataclass(frozen=True)
class StoredAdapter:
    folder: Path
    config: dict[str, Any]
    weights: Mapping[str, Tensor]

    @property
    def alpha(self) -> float:
        """That of the plain scaling, alpha / rank."""
        return self.config["lora_alpha"] * (math.sqrt(self.config["r"]) if self.config.get("use_rslora") else 1)

    @property
    def classes(self) -> list[str] | None:
        if self.config.get("task_type") != "SEQ_CLS":
            return None
        if (self.folder / CLASSES).is_file():
            return read_json(self.folder / CLASSES)["classes"]
        return [str(index) for index in range(len(self.weights.get("base_model.model.score.weight", ())))]


def read_adapter(name: str) -> StoredAdapter:
    """From a folder or the Hub."""
    folder = Path(name).expanduser()
    if not folder.is_dir() and _is_hub_id(name):
        folder = _fetch(name, [CONFIG, WEIGHTS, CLASSES])
    if absent := [file for file in (CONFIG, WEIGHTS) if not (folder / file).is_file()]:
        hint = "a run's adapter/ folder" if (folder / "adapter").is_dir() else "a LoRA adapter in PEFT's format"
        raise UserError(f"The adapter {name} has no {absent[0]}. Give {hint}.")
    config = read_json(folder / CONFIG)
    for setting, supported in _FIXED_SETTINGS.items():
        if (value := config.get(setting)) and value not in supported:
            raise UserError(
                f"The adapter {name} sets {setting} to {value!r}, which is not supported. "
                "Merge it into its model with PEFT, and give that model."
            )
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if not (isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float)):
        raise UserError(f"{folder / CONFIG} needs a positive r and a lora_alpha. Fetch the adapter again.")
    try:
        return StoredAdapter(folder, config, load_file(folder / WEIGHTS))
    except (OSError, SafetensorError) as error:
        raise UserError(f"{folder / WEIGHTS} is damaged ({error}). Fetch it again.") from error


def write_adapter(
    out: Path,
    state: Mapping[str, Tensor],
    mapper: Mapper,
    config: Mapping[str, Any],
    classes: list[str] | None,
    group: dist.ProcessGroup | None,
) -> None:
    def add_settings(folder: Path) -> None:
        write_json(folder / CONFIG, {"peft_type": "LORA", "bias": "none", "inference_mode": True, **config})
        if classes:
            write_json(folder / CLASSES, {"classes": classes})

    # PEFT reads one file, however large.
    save_weights(out, state, mapper, group=group, stem=Path(WEIGHTS).stem, shard_bytes=1 << 62, finish=add_settings)
