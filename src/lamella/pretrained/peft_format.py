"""Adapters as PEFT stores them."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lamella.errors import UserError
from lamella.models.parts.head import Head
from lamella.state.export import write_tokenizer
from lamella.state.files import check_format, read_json, write_json
from lamella.state.hub import ADAPTER_FILES, TOKENIZER_FILES, resolve_adapter
from lamella.state.mappers import Mapper, Rule, concatenate
from lamella.state.saving import write_folder

CONFIG, WEIGHTS = ADAPTER_FILES
# PEFT has no place for the names of a classifier's classes.
CLASSES = "classes.json"
_CLASSES_FORMAT = 1
TEMPLATE = "chat_template.jinja"

PREFIX = "base_model.model."
_FACTOR = re.compile(r"(\.base_layer)?\.lora_(embedding_)?[AB](\.weight)?$")
_MAGNITUDE = ".lora_magnitude_vector"
_TABLE = re.compile(
    r"\.(embed_tokens|embeddings|word_embeddings|tok_embeddings|shared|wte|embed_in|embed_out|lm_head)\.weight$"
)

# Settings that would change the result, with the only values that are implemented besides empty ones.
_FIXED_SETTINGS: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION"),
    "bias": ("none",),
    # The other ways to initialise an adapter also change the base model's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
# PEFT keeps adding variants, each with a `use_` or a `_config` setting. They must be empty, but for the harmless ones.
_VARIANT = re.compile(
    r"use_\w+|\w+_config|lora_bias|(rank|alpha)_pattern|layer_replication|trainable_token_indices|alora_\w+"
)
_HARMLESS = ("use_rslora", "use_dora", "eva_config", "runtime_config", "megatron_config")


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
    def task_type(self) -> str:
        return self.config.get("task_type") or "CAUSAL_LM"

    @property
    def targets(self) -> list[str]:
        """The weights say exactly what is adapted, whatever patterns and exclusions the config reached it by."""
        return sorted({_FACTOR.sub("", key).removeprefix(PREFIX) for key in self.weights if _FACTOR.search(key)})

    @property
    def full(self) -> list[str]:
        """The modules that it holds whole."""
        keys = (key for key in self.weights if not (_FACTOR.search(key) or ".base_layer." in key or _MAGNITUDE in key))
        return sorted({key.removeprefix(PREFIX).rpartition(".")[0] for key in keys})

    def config_changes(self, text_config: Any) -> dict[str, Any]:
        """What the embedding and the head that it holds change in the model: their size, or that they are tied."""
        tables = [x for key, x in self.weights.items() if _TABLE.search(key)]
        changes: dict[str, Any] = {}
        if tables and len(tables[0]) != text_config.vocab_size:
            changes["vocab_size"] = len(tables[0])
        if len(tables) == 2 and getattr(text_config, "tie_word_embeddings", False) and not torch.equal(*tables):
            changes["tie_word_embeddings"] = False
        return changes

    @property
    def fingerprint(self) -> str:
        with (self.folder / WEIGHTS).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]

    @property
    def head(self) -> Head | None:
        """The classifier's or tagger's head that it brings, if any."""
        if self.task_type not in ("SEQ_CLS", "TOKEN_CLS"):
            return None
        if (self.folder / CLASSES).is_file():
            classes, problem = _read_classes(self.folder / CLASSES)
        else:
            keys = (f"{PREFIX}{name}.weight" for name in ("score", "classifier", "classifier.out_proj"))
            count = next((len(self.weights[key]) for key in keys if key in self.weights), 0)
            classes, problem = tuple(map(str, range(count))), "single"
        if not classes:
            return None
        return (
            Head("tagger", classes, "tags") if self.task_type == "TOKEN_CLS" else Head("classifier", classes, problem)
        )


def _read_classes(path: Path) -> tuple[tuple[str, ...], str]:
    content = read_json(path)
    check_format(path, content.get("format"), _CLASSES_FORMAT)
    if not isinstance(content.get("classes"), list):
        raise UserError(f"{path} has no list of classes. Fetch the adapter again, or remove that file.")
    problem = content.get("problem")
    return tuple(content["classes"]), problem if problem in ("multi", "score") else "single"


def read_adapter(name: str) -> StoredAdapter:
    """From a folder or the Hub."""
    folder = resolve_adapter(name, [CLASSES, *TOKENIZER_FILES])
    config = read_json(folder / CONFIG)
    try:
        return checked_adapter(name, folder, config, load_file(folder / WEIGHTS))
    except (OSError, SafetensorError) as error:
        raise UserError(f"{folder / WEIGHTS} is damaged ({error}). Fetch it again.") from error


def checked_adapter(name: str, folder: Path, config: dict[str, Any], weights: Mapping[str, Tensor]) -> StoredAdapter:
    variants = [setting for setting in config if _VARIANT.fullmatch(setting) and setting not in _HARMLESS]
    # A variant comes before the other settings, which it may have set for its own purposes.
    for setting in dict.fromkeys(["peft_type", *variants, *_FIXED_SETTINGS]):
        if (value := config.get(setting)) and value not in _FIXED_SETTINGS.get(setting, ()):
            raise UserError(
                f"The adapter {name} sets {setting} to {value!r:.200}, which is not supported. "
                "Merge it into its model with PEFT, and give that model."
            )
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if not (isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float)):
        raise UserError(f"{folder / CONFIG} needs a positive r and a lora_alpha. Fetch the adapter again.")
    # With a resized embedding, PEFT also saves the wrapper of a module in modules_to_save, with both of its copies.
    trained = {key.replace(".modules_to_save.", "."): x for key, x in weights.items() if ".modules_to_save." in key}
    plain = {key: x for key, x in weights.items() if not re.search(r"\.(modules_to_save|original_module)\.", key)}
    adapter = StoredAdapter(folder, config, trained | plain)
    if not adapter.targets:
        raise UserError(f"{folder / WEIGHTS} holds no lora_A or lora_B weight. Fetch the adapter again.")
    return adapter


def write_adapter(
    out: Path,
    state: Mapping[str, Tensor],
    mapper: Mapper,
    config: Mapping[str, Any],
    head: Head,
    group: dist.ProcessGroup | None,
    template: str | None = None,
    tokenizer: Any = None,
) -> None:
    def add_settings(folder: Path) -> None:
        write_json(folder / CONFIG, {"peft_type": "LORA", "bias": "none", "inference_mode": True, **config})
        if head.classes:
            problem = {} if head.problem == "single" else {"problem": head.problem}
            write_json(folder / CLASSES, {"format": _CLASSES_FORMAT, "classes": head.classes, **problem})
        if tokenizer is not None:
            write_tokenizer(folder, folder, tokenizer)
        elif template:
            (folder / TEMPLATE).write_text(template, encoding="utf-8")

    # PEFT reads one file, however large.
    write_folder(out, state, mapper, group=group, stem=Path(WEIGHTS).stem, shard_bytes=1 << 62, finish=add_settings)


def linear_keys(modules: Sequence[str], layer: str, rows: Sequence[int], turns: int, dora: bool) -> Mapper:
    """From the adapters of `modules` to those of the one `Linear` that holds them."""
    a, b = ([f"{PREFIX}{module}.lora_{factor}.weight" for module in modules] for factor in "AB")
    parts = [concatenate(a, f"{layer}.lora_a"), concatenate(b, f"{layer}.lora_b", ratio=rows, groups=turns)]
    if dora:
        magnitudes = [PREFIX + module + _MAGNITUDE for module in modules]
        parts.append(concatenate(magnitudes, f"{layer}.lora_magnitude", ratio=rows, groups=turns))
    return Mapper(*parts)


def expert_keys(module: str, layer: str, weights: Sequence[str], rank: int) -> Mapper:
    """Likewise for `Experts`. PEFT's A is `[experts * rank, inputs]`, and its B `[outputs, rank * experts]`."""

    def factors(key: str, stem: str, halves: int) -> Mapper:
        def read(a: Tensor, b: Tensor) -> list[Tensor]:
            b = b.unflatten(0, (halves, -1)).transpose(0, 1).flatten(0, 1)
            return [a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1)]

        def write(a: Tensor, b: Tensor) -> list[Tensor]:
            b = b.permute(1, 2, 0).flatten(1)
            return [a.flatten(0, 1), b.unflatten(0, (-1, halves)).transpose(0, 1).flatten(0, 1)]

        keys = (f"{PREFIX}{key}.lora_A.weight", f"{PREFIX}{key}.lora_B.weight")
        return Mapper(Rule(keys, (f"{stem}_lora_a", f"{stem}_lora_b"), read, write))

    # PEFT wraps the module once for each weight, and the first wrapper becomes the base layer of the second.
    up, down = (f"{layer}.{weight}" for weight in weights)
    halves = 2 if weights[0] == "gate_up" else 1  # Only the decoder interleaves what transformers stores in halves.
    return Mapper(factors(f"{module}.base_layer", up, halves), factors(module, down, 1))


def full_keys(copies: Sequence[str], name: str) -> Mapper:
    """From a weight that is stored whole. PEFT gives a tied embedding and head a copy each."""

    def one_of(first: Tensor, *others: Tensor) -> list[Tensor]:
        if not all(torch.equal(first, other) for other in others):
            raise ValueError("they differ, but the model ties them. Merge the adapter with PEFT, and give that model.")
        return [first]

    return Mapper(Rule(tuple(PREFIX + copy for copy in copies), (name,), one_of, lambda x: [x] * len(copies)))
