"""The architectures of encoders and encoder-decoders, which run on transformers' own code."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lamella.backward.blocks import find_blocks
from lamella.backward.footprint import ModelFootprint, trace_footprint
from lamella.data.framing import for_encoder, for_encoder_decoder
from lamella.data.tokenize.shapes import RowFormat
from lamella.errors import UserError, first_line
from lamella.models.encoders import EncoderModel, Seq2SeqModel, first_position
from lamella.models.inputs import Inputs
from lamella.models.parts.head import Head
from lamella.models.transformers_model import empty_parameters, initial_weights
from lamella.options import PlanConfig
from lamella.parallel import Plan
from lamella.pretrained.architectures import Naming, token_ids
from lamella.pretrained.sentence_format import sentence_files, stored_length, stored_pooling
from lamella.pretrained.source import Source
from lamella.pretrained.transformers_code import INCIDENTAL, WithoutValues
from lamella.pretrained.transformers_names import reading_mapper, writing_mapper
from lamella.state import Mapper
from lamella.state.weights import tied_names

_LONGEST = 2048  # tokens in an example, without --seq-len
# These take a mask for each pair of tokens and positions that restart, and are tested to keep texts apart with them.
PACKING = ("bert", "distilbert", "electra", "modernbert", "mpnet", "roberta", "xlm-roberta")


class WithEncoder:
    """What the two architectures share."""

    packs = adapts_swaps = balances = False
    _classes: Mapping[str, str]
    """transformers' auto class for each kind of head."""
    _purpose: str

    def __init__(self, config: Any, stored: Mapping[str, Any], source: Source) -> None:
        self._config, self._stored, self._source, self._name = config, stored, source, source.options.model
        self.settings = {key: value for key, value in stored.items() if key not in INCIDENTAL}

    def reading(self, rows: RowFormat, tokenizer: Any, seq_len: int | None, predict: bool) -> dict[str, Any]:
        """The arguments of `prepare` that this kind of model decides."""
        raise NotImplementedError

    def _wrap(self, inner: Any, head: Head) -> nn.Module:
        raise NotImplementedError

    def _largest(self, row: Inputs) -> Inputs:
        """The model's inputs for a row that needs as much memory as any."""
        raise NotImplementedError

    def build(self, dtype: torch.dtype, head: Head, adapts_all: bool = True) -> tuple[nn.Module, Naming]:
        # The twin stays whole and empty, to answer for the names and shapes of a model that is adapted and sharded.
        inner, self._twin = self._instantiate(dtype, head), self._instantiate(torch.float32, head)
        body = "" if inner.base_model is inner else f"{inner.base_model_prefix}."
        layers = {name for name, module in inner.named_modules() if list(module.parameters())}
        pooler = [f"{body}pooler"] if f"{body}pooler" in layers else []
        heads = [name for name, _ in inner.named_children() if head.classes and name in layers and f"{name}." != body]
        tables = {table.weight for table in (inner.get_input_embeddings(), inner.get_output_embeddings()) if table}
        table_names = [name for name, parameter in inner.named_parameters() if parameter in tables]
        blocks = tuple(f"{name}." for name in [*find_blocks(inner), *(pooler if head.classes else ())])
        return self._wrap(inner, head), Naming(
            class_name=type(inner).__name__,
            body=body,
            modules=Mapper(),
            writer=writing_mapper(self._twin),
            reader=partial(reading_mapper, self._twin),
            linears=[name for name, x in inner.named_modules() if type(x) is nn.Linear and name.startswith(blocks)],
            experts={},
            tables=table_names,
            tied=next((names for names in tied_names(inner) if names[0] in table_names), ()),
            # A model that was pretrained on masked tokens may lack BERT's pooler, or share layers with its new head.
            heads=[*heads, *(pooler if head.classes else ())],
            scores=[name for name in heads if name in ("classifier", "score")] or heads,
            optional=["final_logits_bias", *(f"{name}.*" for name in pooler if not head.classes)],
        )

    def _instantiate(self, dtype: torch.dtype, head: Head) -> Any:
        if head.kind not in self._classes:
            raise UserError(f"{self._name} is {self._purpose}")
        config, kind = copy.deepcopy(self._config), getattr(transformers, self._classes[head.kind])
        if head.classes:
            config.problem_type, config.id2label = None, dict(enumerate(head.classes))
        try:
            with empty_parameters():
                model = kind.from_config(config, dtype=dtype, trust_remote_code=False)
        except Exception as error:  # Any model may fail in its own way.
            reason = first_line(error)
            raise UserError(f"transformers cannot build {self._name} as an {kind.__name__}: {reason}") from error
        model._keys_to_ignore_on_load_unexpected = [*(model._keys_to_ignore_on_load_unexpected or ()), r"\bpooler\."]
        return model

    def plan(self, model: nn.Module) -> Plan:
        return Plan()

    def initial_weights(self, state: Mapping[str, Tensor], seed: int) -> Iterator[tuple[str, Tensor]]:
        blocks = list(find_blocks(self._twin))
        units = [block for block in blocks if any(name.startswith(f"{block}.") for name in state)]
        weights = initial_weights(self._twin, blocks, [*units, ""], seed, next(iter(state.values())).device)
        yield from ((name, value) for name, value in weights if name in state)
        yield from ((name, buffer) for name, buffer in self._twin.named_buffers() if name in state)

    def footprint(self, model: Any, row: Inputs, on_gpu: bool, compiled: bool) -> ModelFootprint | None:
        largest = self._largest(row)
        # On a CPU, and with T5's bias, attention with dropout keeps all its scores.
        try:
            with WithoutValues(fused_attention=on_gpu and not self._config.is_encoder_decoder):
                traced = trace_footprint(model, list(find_blocks(model)), largest.args, largest.kwargs)
        except Exception:  # The planner tries for itself, and tells the user why it cannot be traced.
            return None
        return replace(traced, tokens=token_ids(largest).numel())

    def flops_per_token(self, context: float) -> float | None:
        return None


class Encoder(WithEncoder):
    _classes = {  # noqa: RUF012
        "classifier": "AutoModelForSequenceClassification",
        "tagger": "AutoModelForTokenClassification",
        "none": "AutoModel",
    }
    _purpose = "an encoder, which writes no text. Give --task classify, tag or embed."

    @cached_property
    def _positions(self) -> int:
        positions = getattr(self._config, "max_position_embeddings", None) or _LONGEST
        return positions - first_position(self._instantiate(torch.float32, Head("none")))

    def _longest_embedded(self, tokenizer: Any) -> int:
        named = stored_length(self._source.folder) or getattr(tokenizer, "model_max_length", self._positions)
        return int(min(named, self._positions))

    def reading(self, rows: RowFormat, tokenizer: Any, seq_len: int | None, predict: bool) -> dict[str, Any]:
        if rows.has_targets:
            raise UserError(f"{self._name} is {self._purpose}")
        longest = min(self._positions, tokenizer.model_max_length)
        # Only a loss that compares the examples of a row needs them packed.
        if compares := rows.examples_per_row > 1:
            longest = self._longest_embedded(tokenizer)
        packed = compares and not predict and self._config.model_type in PACKING
        self._longest = min(longest, room := seq_len or _LONGEST)
        return {"task": for_encoder(rows, tokenizer, int(longest), room, packed), "pack": packed, "max_length": None}

    def sentence_files(self, tokenizer: Any) -> dict[str, Any]:
        pooling = stored_pooling(self._source.folder, self._name)
        return sentence_files(pooling, self._config.hidden_size, self._longest_embedded(tokenizer))

    def _wrap(self, inner: Any, head: Head) -> nn.Module:
        return EncoderModel(inner, stored_pooling(self._source.folder, self._name) if head.kind == "none" else None)

    def _largest(self, row: Inputs) -> Inputs:
        rows, length = token_ids(row).shape
        width = min(length, getattr(self, "_longest", self._positions))
        if "sources" not in row.kwargs:
            # An example's other texts may be fewer than another's, but none is longer.
            ids = torch.zeros(rows, width, dtype=torch.int64)
            return Inputs((ids,), {"mask": ids == 0})
        # Of the rows that texts are packed into, all but one are more than half full.
        ids, sources = torch.zeros(rows, length, dtype=torch.int64), torch.zeros(2 * length // width, width).long()
        return Inputs((ids,), {"positions": ids, "sources": sources, "places": ids})


class EncoderDecoder(WithEncoder):
    _classes = {"language": "AutoModelForSeq2SeqLM"}  # noqa: RUF012
    _purpose = "an encoder-decoder, which Lamella trains only with --task sft."

    def reading(self, rows: RowFormat, tokenizer: Any, seq_len: int | None, predict: bool) -> dict[str, Any]:
        if rows.name not in ("sft", "generate"):
            raise UserError(f"{self._name} is {self._purpose}")
        start = getattr(self._config, "decoder_start_token_id", None)
        if start is None or hasattr(tokenizer, "src_lang"):
            raise UserError(
                f"{self._name} starts its replies with the token of a language, or names no decoder_start_token_id. "
                "Choose a model like T5 or BART."
            )
        # T5's positions are relative, so --seq-len may go beyond the length that it was trained on.
        room = seq_len or _LONGEST
        longest = getattr(self._config, "max_position_embeddings", None) or seq_len or tokenizer.model_max_length
        format = for_encoder_decoder(rows, tokenizer, int(min(longest, room)), room, start)
        return {"task": format, "pack": False, "max_length": None}

    def _instantiate(self, dtype: torch.dtype, head: Head) -> Any:
        model = super()._instantiate(dtype, head)
        if self._has_own_head:
            model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))
        return model

    @cached_property
    def _has_own_head(self) -> bool:
        """transformers builds every T5 with its head tied, and parts the two on loading if the files differ."""
        options, config = self._source.options, self._config
        said_so = self._stored.get("tie_word_embeddings") is False or not getattr(config, "scale_decoder_outputs", True)
        if options.from_scratch or not (config.tie_word_embeddings and (said_so or config.model_type.endswith("mt5"))):
            return False
        if isinstance(options, PlanConfig):  # It downloads no weights.
            return True
        weights = self._source.weights()
        names = "lm_head.weight", "shared.weight"
        return all(name in weights for name in names) and not torch.equal(*(weights[name] for name in names))

    def _wrap(self, inner: Any, head: Head) -> nn.Module:
        return Seq2SeqModel(inner)

    def _largest(self, row: Inputs) -> Inputs:
        """A microbatch is padded to its longest source and its longest target, and either may fill the longest row."""
        length = sum(each.shape[1] for each in (token_ids(row), row.kwargs.get("source")) if each is not None)
        ids = torch.zeros(1, min(length, getattr(self._config, "max_position_embeddings", length)), dtype=torch.int64)
        return Inputs((ids,), {"source": ids, "mask": ids == 0, "targets": ids})


def architecture_with_encoder(config: Any, stored: Mapping[str, Any], source: Source) -> WithEncoder | None:
    if config.is_encoder_decoder:
        reads_text = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        return EncoderDecoder(config, stored, source) if reads_text and hasattr(config, "vocab_size") else None
    is_causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_causal
    return Encoder(config, stored, source) if is_encoder else None
