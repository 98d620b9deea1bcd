"""The architecture of a model that Lamella's decoder does not cover: transformers' own code."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from lamella.backward.blocks import find_blocks
from lamella.backward.footprint import ModelFootprint, trace_footprint
from lamella.errors import UserError, first_line
from lamella.models.inputs import Inputs
from lamella.models.parts.base import Row, count_flops
from lamella.models.parts.head import Head, LogitSettings, language_head, with_fused_loss
from lamella.models.swaps.chain import ChainedModel
from lamella.models.swaps.costs import chained_footprint
from lamella.models.swaps.experts import SwappedExperts
from lamella.models.swaps.linear_attention import GatedDeltaNet
from lamella.models.swaps.plan import chained_plan
from lamella.models.swaps.router import balance_routers
from lamella.models.transformers_model import TransformersModel, empty_parameters, initial_weights
from lamella.models.vision.families import takes_images
from lamella.parallel import Plan
from lamella.pretrained.architectures import Naming, token_ids
from lamella.pretrained.probe import Findings, probe, probe_configs, reference_functions
from lamella.pretrained.transformers_names import reading_mapper, writing_mapper
from lamella.state import Mapper
from lamella.state.weights import tied_names

# Entries of a config that say where it came from, and not what the model computes.
INCIDENTAL = ("transformers_version", "_name_or_path", "architectures", "dtype", "torch_dtype", "use_cache")
_PROBED: dict[str, tuple[Findings, bool]] = {}


class TransformersCode:
    def __init__(self, config: Any, stored: Mapping[str, Any], name: str) -> None:
        """`stored` is the config as its file has it, which unlike `config` is the same in every transformers."""
        self._config, self._name, self._auto_class = config, name, _language_class(config)
        if self._auto_class is None or config.is_encoder_decoder:
            raise UserError(
                f"{name} has the model_type {config.model_type!r}, which is no causal language model. "
                "Give one that is, or pass a module and a task of your own to lamella.Trainer."
            )
        # A job may open its model several times, as `lamella check` does.
        if (key := config.to_json_string(use_diff=False)) not in _PROBED:
            for smaller in probe_configs(config):
                with torch.random.fork_rng(devices=[]):
                    trial = self._instantiate(torch.float32, Head(), smaller)
                    _PROBED[key] = probe(trial), self._part_config(trial) is not None
                if _PROBED[key][0].failure is None:
                    break
        self._found, self._is_part = _PROBED[key]
        self.swaps = self._found.swaps
        self.packs, self.balances = self._found.packs, "router" in self._found.swaps
        self.adapts_swaps = bool(self._found.swaps & {SwappedExperts.kind, GatedDeltaNet.kind})
        self.settings = {key: value for key, value in stored.items() if key not in INCIDENTAL}

    @property
    def drawbacks(self) -> list[str]:
        """What the user should know about how this model runs."""
        found, notes = self._found, []
        if found.failure:
            notes.append(f"Its code could not be tried on a CPU ({found.failure}), so no shortcut is trusted.")
        if not found.packs:
            notes.append("Packing is not exact for it, so each document gets a row, padded to those of like length.")
        if found.rejected:
            kinds = " and ".join(sorted(found.rejected))
            notes.append(f"Lamella's {kinds} would not give its exact result, so transformers' code is kept for that.")
        if found.logits is None:
            notes.append("The fused loss is not exact for it, so its own logits are computed, which takes more memory.")
        if getattr(self._config.get_text_config(), "output_router_logits", False) and not self.balances:
            notes.append("The balancing loss that output_router_logits asks for is not added.")
        if self._is_part:
            unless = ", unless the data has images" * takes_images(self._config)
            notes.append(f"Only its text model is trained{unless}.")
        return notes

    def build(self, dtype: torch.dtype, head: Head, adapts_all: bool = True) -> tuple[nn.Module, Naming]:
        # The twin stays whole and empty, to answer for the names and shapes of a model that is adapted and sharded.
        inner, self._twin = self._instantiate(dtype, head), self._instantiate(torch.float32, head)
        model = self._model = self._wrap(inner, head)
        tables = {table.weight for table in (inner.get_input_embeddings(), inner.get_output_embeddings()) if table}
        table_names = [name for name, parameter in inner.named_parameters() if parameter in tables]
        dispensable = inner._keys_to_ignore_on_load_missing or ()
        return model, Naming(
            class_name=type(inner.base_model if head.kind == "none" else inner).__name__,
            body=f"{inner.base_model_prefix}.",
            modules=Mapper(),
            writer=writing_mapper(self._twin),
            reader=partial(reading_mapper, self._twin),
            linears=list(self._linears(model, adapts_all)),
            experts={
                name: name for name, part in model.named_modules() if adapts_all and isinstance(part, SwappedExperts)
            },
            tables=table_names,
            tied=next((names for names in tied_names(inner) if names[0] in table_names), ()),
            optional=[name for name, _ in inner.named_buffers() if any(re.search(each, name) for each in dispensable)],
            config=self._part_config(inner),
        )

    def _wrap(self, inner: Any, head: Head) -> nn.Module:
        found, logits = self._found, self._found.logits or LogitSettings()
        if not found.swaps:
            heads: dict[str, Any] = {"language": "fused" if found.logits else "own", "classifier": "score"}
            return TransformersModel(inner, heads.get(head.kind), self.packs, logits)
        return self._chained(ChainedModel, inner, head)

    def _chained(self, kind: type[ChainedModel], inner: Any, head: Head) -> nn.Module:
        model = kind(inner, self.swaps, head, self._found.logits or LogitSettings(), self.packs)
        balance_routers(model, model.text_config)
        return model

    def _part_config(self, model: Any) -> dict[str, Any] | None:
        """transformers builds some models that also take images as their text model alone."""
        return None if type(model.config) is type(self._config) else json.loads(model.config.to_json_string())

    def plan(self, model: nn.Module) -> Plan:
        return chained_plan(model) if isinstance(model, ChainedModel) else Plan()

    def initial_weights(self, state: Mapping[str, Tensor], seed: int) -> Iterator[tuple[str, Tensor]]:
        blocks = [block for block in find_blocks(self._twin) if any(name.startswith(f"{block}.") for name in state)]
        device = next(iter(state.values())).device
        weights = initial_weights(self._twin, list(find_blocks(self._twin)), [*blocks, ""], seed, device)
        return ((name, value) for name, value in weights if name in state)

    def footprint(self, model: Any, row: Inputs, on_gpu: bool, compiled: bool) -> ModelFootprint | None:
        """Parts know what they keep in a compiled block. All else is traced, up to the hidden states or own logits."""
        ids, head = token_ids(row), language_head(model)
        if compiled and on_gpu and isinstance(model, ChainedModel) and model.is_all_parts:
            size = Row(ids.numel(), next(model.parameters()).itemsize, on_gpu)
            return chained_footprint(model, head, size)
        # With no target, the fused loss is left out of the trace, to be counted as it is for the decoder.
        traced = copy.copy(model)
        if head is not None and isinstance(model, ChainedModel):
            traced.head_name = "no_head"
        elif head is not None:
            traced.head_kind = None
        try:
            with WithoutValues(), reference_functions(model):
                blocks = list(self.plan(model).named_blocks(model))
                footprint = replace(trace_footprint(traced, blocks, (ids,), {}), tokens=ids.numel())
        except Exception:  # The planner tries for itself, and tells the user why it cannot be traced.
            return None
        return with_fused_loss(footprint, head, on_gpu)

    def flops_per_token(self, context: float) -> float | None:
        model = self._model
        if not (isinstance(model, ChainedModel) and model.is_all_parts):
            return None
        return 3 * sum(count_flops(model.get_submodule(name), context) for name in (model.blocks, model.head_name))

    def _instantiate(self, dtype: torch.dtype, head: Head, config: Any = None) -> Any:
        config, kind = copy.deepcopy(config or self._config), self._auto_class
        options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": False}
        if getattr(config.get_text_config(), "attn_logit_softcapping", None):
            options["attn_implementation"] = "eager"  # The default one leaves the cap out.
        if head.kind == "classifier":
            config.num_labels = len(head.classes)
            kind = transformers.AutoModelForSequenceClassification
        try:
            with empty_parameters():
                model = kind.from_config(config, **options)
        except Exception as error:  # Any model may fail in its own way.
            reason = first_line(error)
            raise UserError(f"transformers cannot build {self._name} as an {kind.__name__}: {reason}") from error
        # Padding needs no mask here, and looking for it would wait for the device.
        model.base_model.warn_if_padding_and_no_attention_mask = lambda *args, **kwargs: None
        heads = [name for name, child in model.named_children() if child is not model.base_model]
        if head.kind == "classifier" and not (heads == ["score"] and getattr(model.score, "bias", True) is None):
            raise UserError(f"{type(model).__name__} does not score a text at its last token. Choose another model.")
        for name in heads if head.kind == "none" else ():
            setattr(model, name, None)
        return model

    def _linears(self, model: nn.Module, adapts_all: bool) -> Iterator[str]:
        called = self._found.called
        for block_name, block in find_blocks(model).items():
            for prefix, parent in block.named_modules(prefix=block_name):
                for name, child in parent.named_children():
                    # Other subclasses, such as routers, compute something else.
                    plain = type(child) in (nn.Linear, Conv1D) or type(child).__name__ == "FalconLinear"
                    # On a GPU, Mamba's kernels take this layer's weight without calling it.
                    lent = name == "out_proj" and hasattr(parent, "A_log")
                    lent = lent and not (adapts_all and isinstance(parent, GatedDeltaNet))
                    if plain and not lent and (called is None or (type(parent).__name__, name) in called):
                        yield f"{prefix}.{name}"


class WithoutValues(TorchFunctionMode):
    """Lets transformers' code run on the meta device as it would on a real one."""

    def __init__(self, fused_attention: bool = True) -> None:
        super().__init__()
        self._fused_attention = fused_attention

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__bool__ and args[0].is_meta:
            return False  # It asks whether a mask can be left out.
        if function in (torch._grouped_mm, getattr(F, "grouped_mm", None)):
            return args[0] @ args[1][0]
        if (
            self._fused_attention
            and function is F.scaled_dot_product_attention
            and args[0].shape[-1] == args[2].shape[-1]
        ):
            # The meta device's own attention would keep all the scores.
            return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*args[:3])[0]
        return function(*args, **kwargs or {})


def _language_class(config: Any) -> Any:
    """The Auto class that builds the model with its language head. Mistral 3 is listed only as taking images."""
    kinds = (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText)
    return next((kind for kind in kinds if type(config) in kind._model_mapping), None)
