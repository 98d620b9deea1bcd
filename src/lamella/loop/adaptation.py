"""LoRA on a model whose weights have Hugging Face names: what is adapted, and how that is read and written."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from lamella.errors import UserError
from lamella.loop.lora_options import LoraOptions
from lamella.models.lora import LoraLinear, Part
from lamella.seeds import derive_seed
from lamella.state.mappers import Mapper, Rule, concatenate, listed, rename
from lamella.state.peft_format import StoredAdapter, write_adapter
from lamella.state.pieces import piece_of

_TASK_TYPES = {"classify": "SEQ_CLS", "embed": "FEATURE_EXTRACTION"}
_A, _B = ".lora_A.weight", ".lora_B.weight"


@dataclass(frozen=True)
class Lora:
    """What to adapt. Modules are named as in PEFT: by their name in transformers, or the end of it."""

    rank: int
    alpha: float
    dropout: float
    targets: Sequence[str]
    full: Sequence[str]

    @classmethod
    def of(cls, options: LoraOptions, stored: StoredAdapter | None) -> "Lora":
        if stored is None:
            assert options.lora_rank is not None
            alpha = options.lora_alpha or 2 * options.lora_rank
            return cls(options.lora_rank, alpha, options.lora_dropout or 0, options.lora_targets, options.lora_full)
        # The weights say exactly what is adapted, whatever patterns and exclusions the config reached it by.
        names = [_unprefixed(key, stored.config.get("task_type")) for key in stored.weights]
        targets = sorted({name.removesuffix(end) for name in names for end in (_A, _B) if name.endswith(end)})
        full = sorted({name.rpartition(".")[0] for name in names if not name.endswith((_A, _B))})
        if not targets:
            raise UserError(f"The adapter {options.adapter} holds no LoRA weights for a linear layer.")
        dropout = stored.config.get("lora_dropout") if options.lora_dropout is None else options.lora_dropout
        return cls(stored.config["r"], stored.alpha, dropout or 0, targets, full)


class Adaptation:
    """Freezes `model`, whose stored names `mapper` reads, and gives it adapters. `rows` is the kind of task."""

    def __init__(
        self, model: nn.Module, mapper: Mapper, lora: Lora, rows: str, blocks: Collection[str], tied: Sequence[str]
    ) -> None:
        """`tied` are the stored names of a weight that the embedding and the head share, if there is one."""
        self.lora, self._mapper, self._tied = lora, mapper, tied
        self._task_type = _TASK_TYPES.get(rows, "CAUSAL_LM")
        self._layers: dict[str, tuple[LoraLinear, list[str]]] = {}
        model.requires_grad_(False)
        self._full = self._unfreeze(model, [*lora.full, *["score"] * (rows == "classify")])
        self._targets = self._adapt(model, tuple(f"{block}." for block in blocks))

    def _unfreeze(self, model: nn.Module, patterns: Sequence[str]) -> list[str]:
        """Returns the stored names of the weights that are trained in full."""
        full: list[str] = []
        for name, parameter in model.named_parameters():
            sources = self._mapper.sources([name])
            names = self._tied if sources[0] in self._tied else sources
            chosen = [each for each in names if any(_is_within(each, pattern) for pattern in patterns)]
            if chosen and len(chosen) < len(sources):
                raise UserError(f"{listed(sources)} are one weight here. Train all of them in full, or none.")
            if chosen:
                parameter.requires_grad_(True)
                full += names
        if unmatched := [pattern for pattern in patterns if not any(_is_within(name, pattern) for name in full)]:
            raise UserError(
                f"The model has no module {listed(unmatched)} to train in full. Use its name in transformers; for an "
                "adapter, check that it was made for this model and task."
            )
        return full

    def _adapt(self, model: nn.Module, blocks: tuple[str, ...]) -> list[str]:
        """Returns the shortest list of names by which PEFT finds the same layers."""
        lora, known = self.lora, []
        for name, layer in list(model.named_modules()):
            if not (isinstance(layer, nn.Linear) and name.startswith(blocks)):
                continue
            rows = _rows_of_parts(self._mapper, name, layer.out_features)
            known += rows
            chosen = [part for part in rows if not lora.targets or any(_is(part, each) for each in lora.targets)]
            if chosen and not layer.weight.requires_grad:
                parts = tuple(Part(size, part in chosen) for part, size in rows.items())
                adapted = LoraLinear(layer, lora.rank, lora.alpha / lora.rank, lora.dropout, parts)
                model.set_submodule(name, adapted)
                self._layers[name] = adapted, chosen
        names = [part for _, parts in self._layers.values() for part in parts]
        unmatched = [target for target in lora.targets if not any(_is(name, target) for name in names)]
        if unmatched or not names:
            raise UserError(
                f"No frozen linear layer in the model's blocks is named {listed(unmatched) or 'anything'}. They are "
                f"{', '.join(_last_names(known))}; other modules can be trained in full, with --lora-full. "
                "For an adapter, check that it was made for this model."
            )
        everywhere = {name for name in known if name.rpartition(".")[2] in _last_names(names)} == set(names)
        return _last_names(names) if everywhere else [self._local(name) for name in names]

    def is_adapter(self, name: str) -> bool:
        return name.endswith((".lora_a", ".lora_b"))

    def initialise(self, state: Mapping[str, Tensor], seed: int) -> None:
        """As in PEFT, but from the seed and the name alone, so that every layout starts from the same adapters."""
        for name in filter(self.is_adapter, state):
            whole = torch.zeros(state[name].shape)
            if name.endswith(".lora_a"):
                bound = 1 / math.sqrt(whole.shape[-1])
                whole.uniform_(-bound, bound, generator=torch.Generator().manual_seed(derive_seed(seed, "lora", name)))
            mine = piece_of(state[name])
            mine.data.copy_(mine.box.of(whole))

    def load(self, state: Mapping[str, Tensor], stored: StoredAdapter) -> None:
        """Fill the adapters, and whichever modules the stored adapter has in full."""
        task_type = stored.config.get("task_type")
        weights = self._adapter_mapper(task_type)(stored.weights)
        if absent := [name for name in filter(self.is_adapter, state) if name not in weights]:
            raise UserError(f"{stored.folder} lacks {listed(self._adapter_mapper(task_type).sources(absent))}.")
        for name in filter(state.__contains__, weights):
            whole, mine = weights[name], piece_of(state[name])
            if whole.shape != state[name].shape:
                raise UserError(
                    f"In {stored.folder}, {listed(self._adapter_mapper(task_type).sources([name]))} gives the shape "
                    f"{list(whole.shape)}, not {list(state[name].shape)}. Check that it was made for this model."
                )
            mine.data.copy_(mine.box.of(whole))

    def merged(self, name: str, weights: Mapping[str, Tensor]) -> Tensor | None:
        """A weight of the plain model. Only layers in blocks have adapters, so no tied embedding is touched."""
        if self.is_adapter(name):
            return None
        owner, _, attribute = name.rpartition(".")
        weight = weights[name]
        if owner not in self._layers or attribute != "weight":
            return weight
        a, b = (weights[f"{owner}.lora_{factor}"].float() for factor in "ab")
        return self._layers[owner][0].change(a, b).add_(weight).to(weight.dtype)

    def write(
        self, out: Path, state: Mapping[str, Tensor], base: str, classes: list[str] | None, group: ProcessGroup | None
    ) -> None:
        full = set(self._full)
        trained = [name for name in state if self.is_adapter(name) or self._mapper.sources([name])[0] in full]
        config = {
            "task_type": self._task_type,
            "base_model_name_or_path": base,
            "r": self.lora.rank,
            "lora_alpha": self.lora.alpha,
            "lora_dropout": self.lora.dropout,
            "target_modules": self._targets,
            "modules_to_save": sorted({self._local(name.rpartition(".")[0]) for name in full}) or None,
        }
        tensors = {name: state[name] for name in trained}
        write_adapter(out, tensors, self._adapter_mapper(self._task_type), config, classes, group)

    def _adapter_mapper(self, task_type: str | None) -> Mapper:
        prefix = _prefix(task_type)
        adapters = []
        for name, (layer, parts) in self._layers.items():
            ratio = [part.rows for part in layer.parts if part.adapted]
            adapters += [
                concatenate([prefix + part + _A for part in parts], f"{name}.lora_a"),
                concatenate([prefix + part + _B for part in parts], f"{name}.lora_b", ratio=ratio, groups=layer.turns),
            ]
        full: list[Mapper | Rule] = [rename(prefix + name, name) for name in self._full if name not in self._tied]
        if any(name in self._full for name in self._tied):
            # PEFT gives the embedding and the head a copy each.
            keys = tuple(prefix + name for name in self._tied)
            full.append(Rule(keys, (self._tied[0],), _one_of_copies, lambda weight: [weight] * len(keys)))
        return Mapper(*adapters, *full).then(self._mapper)

    def _local(self, name: str) -> str:
        """A module's name in the transformers class that PEFT wraps."""
        return (_prefix(self._task_type) + name).removeprefix(_prefix(None))


def _prefix(task_type: str | None) -> str:
    """A model without a head has no `model.` of its own."""
    return "base_model." if task_type == "FEATURE_EXTRACTION" else "base_model.model."


def _unprefixed(key: str, task_type: str | None) -> str:
    return key.removeprefix(_prefix(task_type))


def _one_of_copies(first: Tensor, *others: Tensor) -> list[Tensor]:
    if not all(torch.equal(first, other) for other in others):
        raise ValueError("they differ, but the model ties them. Merge the adapter with PEFT, and give that model.")
    return [first]


def _rows_of_parts(mapper: Mapper, name: str, rows: int) -> dict[str, int]:
    """The stored layers that a linear layer is fused from, and how many rows each takes at its turn."""
    parts = mapper.inverse()({f"{name}.weight": torch.arange(rows, device="cpu").unsqueeze(1)})
    if len(parts) == 1:
        return {next(iter(parts)).removesuffix(".weight"): 1}
    first, second = (parts[part] for part in list(parts)[:2])
    turns = len(first) // int(second[0])
    return {part.removesuffix(".weight"): len(parts[part]) // turns for part in parts}


def _is(name: str, pattern: str) -> bool:
    return f".{name}".endswith(f".{pattern}")


def _is_within(name: str, pattern: str) -> bool:
    return f".{pattern}." in f".{name}"


def _last_names(names: Iterable[str]) -> list[Any]:
    return sorted({name.rpartition(".")[2] for name in names})
