"""The provider of Hugging Face models."""

import copy
import sys
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lamella.backward.footprint import ModelFootprint
from lamella.data.batch.interface import DatasetInfo
from lamella.data.images.processor import ImageProcessor
from lamella.data.images.rows import ImageRows
from lamella.data.report import Report
from lamella.data.tokenize.chat import load_template
from lamella.data.tokenize.shapes import RowFormat
from lamella.errors import UserError
from lamella.host import is_first_rank
from lamella.models.config import FAMILIES
from lamella.models.inputs import Inputs
from lamella.models.parts.head import Head
from lamella.models.vision.families import takes_images
from lamella.options import ModelConfig, RunConfig, UpdateConfig, flag
from lamella.parallel import ParallelModel, Plan
from lamella.pretrained.adaptation import Adaptation, Lora, is_adapter
from lamella.pretrained.added_tokens import AddedTokens
from lamella.pretrained.architectures import Architecture, OwnDecoder
from lamella.pretrained.balancing import set_balancing
from lamella.pretrained.heads import carries_over, stated_labels, stored_head, task_of
from lamella.pretrained.late_sklearn import defer_sklearn
from lamella.pretrained.peft_format import TEMPLATE
from lamella.pretrained.providers import ModelProvider
from lamella.pretrained.quantized.published import unquantized
from lamella.pretrained.quantized.quantization import Quantization
from lamella.pretrained.round_trip import Downloaded, keep_float32, with_text_settings
from lamella.pretrained.source import Source, load_tokenizer
from lamella.pretrained.untrained_tokens import untrained_tokens
from lamella.state import model_state
from lamella.state.files import read_json
from lamella.state.mappers import LazyTensors, Mapper, drop, listed
from lamella.state.pieces import piece_of
from lamella.state.run_folder import RunFolder
from lamella.state.storage import first_identity
from lamella.state.weights import fill_weights

# In the identity of a run whose adapters may be on transformers' experts or on the output of Gated DeltaNet.
_ADAPTS_ALL = "adapts_swapped_parts"
_IMAGE_OPTIONS = ("train_vision", "image_options", "image_tokens")  # The last is `lamella plan`'s.


class Pretrained(ModelProvider):
    """A model from the Hub or a folder, whole or with LoRA. `Exportable` also writes it."""

    _allows_cuda_graphs = True

    def __init__(
        self,
        options: ModelConfig,
        learning_rate_divisor: float = 1,
        source: Source | None = None,
        config_changes: Mapping[str, Any] | None = None,
        begun: Mapping[str, Any] | None = None,
    ) -> None:
        """`config_changes` are settings of the language model that differ from the stored ones.

        `begun` is the identity of the run that this continues, by default that of the one in `options.out`.
        """
        # The weights are fetched later, once the options and the data have been accepted.
        self.source = source = source or Source(options)
        self.options, self.folder = options, source.folder
        defer_sklearn()
        try:
            self.hugging_face_config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # Its validators raise errors of many unrelated types.
            raise UserError(f"transformers cannot read the config of {options.model}: {error}") from error
        self._quantization = Quantization(options, source, self.hugging_face_config)
        text = self.hugging_face_config.get_text_config()
        self._adapter = source.adapter
        self._changes = {**(self._adapter.config_changes(text) if self._adapter else {}), **(config_changes or {})}
        self._added = self._add_tokens(text) if options.add_tokens else None
        if self._added:
            self._changes["vocab_size"] = self._added.vocab_size
        for config in (self.hugging_face_config, text):
            config.update(
                {key: value for key, value in self._changes.items() if config is text or hasattr(config, key)}
            )
        self._stored_config = with_text_settings(unquantized(read_json(self.folder / "config.json")), self._changes)
        self._balancing = set_balancing(self.hugging_face_config, options)
        self.architecture = _choose_architecture(self.hugging_face_config, self._stored_config, source)
        if (options.balancing_loss or options.balancing_bias) and not self.architecture.balances:
            raise UserError(
                f"{options.model} has no experts that Lamella can balance. "
                "Leave out --balancing-loss and --balancing-bias."
            )
        self._lora = Lora.of(options, self._adapter) if options.uses_lora or self._adapter else None
        if self._lora and self._lora.dora and options.layout.tp > 1:
            raise UserError("DoRA needs the whole of each row of a weight, which tp cuts. Use fsdp or pp instead.")
        # A run keeps the rows and the adapters that it began with, even where a later release would choose others.
        begun = begun or (isinstance(options, RunConfig) and first_identity(RunFolder(options.out).checkpoints)) or {}
        packed = not isinstance(begun.get("data"), Mapping) or begun["data"].get("pack", True)
        self._adapts_all = not begun or _ADAPTS_ALL in begun.get("model", ())
        self.data_counts: Mapping[str, int] = {}
        # Random weights differ between kinds of device, so a checkpoint has to keep them.
        self.reloads_frozen = not options.from_scratch

        self._packs = self.architecture.packs
        self.data_options = {"pack": self._packs and packed}
        self.processor: ImageProcessor | None = None
        self._vision: Any = None  # the architecture, once it is one for images
        if takes_images(config := self.hugging_face_config) and (not begun or "images" in begun.get("model", ())):
            self.processor = ImageProcessor(
                self.folder, config.image_token_id, options.image_options, source.other_processor
            )
            self.data_options["images"] = self.processor
        self._stored_head = stored_head(self.hugging_face_config, self.folder, self._adapter, self._has_encoder)
        self.default_task = task_of(self._stored_head)
        # Before scores and lists were understood, each was a class.
        self._begun_with_classes = bool(begun.get("classes")) and "problem" not in begun.get("data", ())
        self.vocab_size = text.vocab_size
        self.max_length = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
        length = getattr(options, "seq_len", None)
        has_limit = not (self._has_encoder or getattr(text, "rope_parameters", None))  # An encoder's texts are cut.
        if has_limit and length and self.max_length and length > self.max_length:
            raise UserError(
                f"{options.model} has only {self.max_length} positions. Lower --seq-len from {length} to that or less."
            )
        # Adam moves every weight by about the rate, so a layer's output moves in proportion to its width.
        rate, ceiling = (2e-4, 1e-3) if self._lora else (3e-4, 1e-3) if options.from_scratch else (1e-5, 1e-4)
        self.learning_rate = min(rate * (4096 / text.hidden_size), ceiling) / learning_rate_divisor

    def _add_tokens(self, text_config: Any) -> AddedTokens | None:
        added = AddedTokens(self.options.add_tokens, self._stored_tokenizer(), text_config)
        if added.tokens and self._adapter:
            raise UserError("An adapter brings its own tokens. Leave out --add-tokens, or start from the merged model.")
        return added if added.tokens else None

    def _stored_tokenizer(self) -> Any:
        other = self.source.other_tokenizer
        return load_tokenizer(self.folder, self.options.model) if other is None else other

    @cached_property
    def chat_template(self) -> str | None:
        """The one that takes the place of the model's own, if any."""
        if choice := getattr(self.options, "chat_template", None):
            return load_template(choice)
        if (
            self._adapter
            and self.source.other_tokenizer is None
            and (path := self._adapter.folder / TEMPLATE).is_file()
        ):
            return load_template(str(path))
        return None

    @cached_property
    def tokenizer(self) -> Any:
        if (tokenizer := self._added.tokenizer if self._added else self._stored_tokenizer()) is None:
            return None
        if self.processor and self.source.other_tokenizer is None and (self.folder / "chat_template.json").is_file():
            tokenizer.chat_template = load_template(str(self.folder / "chat_template.json"))  # the processor's
        own = getattr(self.source.other_processor, "chat_template", None)
        tokenizer.chat_template = self.chat_template or own or tokenizer.chat_template
        return tokenizer

    @property
    def _revision(self) -> str | None:
        return self.source.revision

    @property
    def _has_encoder(self) -> bool:
        return hasattr(self.architecture, "reading")

    def _reading(self, rows: RowFormat, seq_len: int | None, predict: bool) -> dict[str, Any]:
        if rows.problem is None and self._begun_with_classes:
            rows = replace(rows, problem="single")
        rows = stated_labels(rows, self._stored_head, self.source.names_classes)
        reading = super()._reading(rows, seq_len, predict)
        if hasattr(self.architecture, "reading"):
            return reading | self.architecture.reading(rows, self.tokenizer, seq_len, predict)
        return reading

    def build(self, dtype: torch.dtype, task: Any, dataset: Any) -> nn.Module:
        info = DatasetInfo.of(dataset)
        self._special_targets, self.stop_tokens = info.special_targets, list(info.stop_tokens)
        if isinstance(report := getattr(dataset, "report", None), Report):
            self.data_counts = {"rows": report.kept, "tokens": report.tokens, "tokens learned": report.targets}
        self._take_data(dataset)
        named = self.options.changed([name for name in _IMAGE_OPTIONS if hasattr(self.options, name)])
        if named and dataset is None and self.processor:  # Without data, an image may fill a row.
            self.use_images(getattr(self.options, "image_tokens", None) or sys.maxsize)
        if named and not self._vision:
            raise UserError(f"{flag(named[0])} needs data with images, and a model that takes them. Leave it out.")
        head = task.model_head(info.label_names)
        return self.build_for(dtype, head._replace(problem=info.problem) if info.label_names else head)

    def _take_data(self, dataset: Any) -> None:
        if isinstance(dataset, ImageRows):
            self.use_images(dataset.largest_image)

    def use_images(self, largest_image: int = 0) -> None:
        """From now on, build the model with its vision tower. `largest_image` is in tokens, for the memory plan."""
        from lamella.pretrained.vision_language import VisionLanguage

        if not self._vision:
            self.architecture = self._vision = VisionLanguage(
                self.architecture, self.options.train_vision, largest_image
            )

    def build_for(self, dtype: torch.dtype, head: Head) -> nn.Module:
        """Build the model with this head, and settle how it is read and written."""
        self._head, self._classes = head, list(head.classes)
        if head.kind == "tagger" and not self._has_encoder:
            raise UserError(
                f"{self.options.model} is a decoder, which cannot see the words after the one that it tags. "
                "Choose an encoder, such as BERT."
            )
        model, self._naming = self.architecture.build(dtype, head, self._adapts_all)
        self._dtype, downloaded = dtype, Downloaded()
        if (inner := getattr(model, "inner", None)) is not None:
            keep_float32(model, inner._keep_in_fp32_modules_strict)
            downloaded = Downloaded.of(inner, self.hugging_face_config)
        self._head_weights, scores = (
            self._weights_of(model, names) for names in (self._naming.heads, self._naming.scores)
        )
        is_replaced = (
            self._stored_head.classes and self.source.names_classes and not carries_over(self._stored_head, head)
        )
        self._unread = scores if is_replaced else []
        lora = self._vision.freeze(model, self._lora, self._adapter) if self._vision else self._lora
        if lora and self._added:  # New rows in a frozen embedding could not learn.
            lora = replace(lora, full=[*lora.full, *self._table_modules])
        self._downloaded = downloaded
        self._growing = self._added.growing(model_state(model), self._naming.tables) if self._added else Mapper()
        self._adaptation = lora and Adaptation(model, self._naming, downloaded, lora, head, self._adapter)
        self._freeze(model, {downloaded.built_name(name) for name in self.source.frozen})
        self._naming = self._quantization.apply(model, self._naming, dtype, adapted=bool(self._lora))
        return model

    @property
    def _table_modules(self) -> list[str]:
        return [name.split(".")[-2] for name in self._naming.modules.sources(self._naming.tables)]

    def _transformers_names(self, name: str) -> list[str]:
        if self._adaptation and is_adapter(name):
            return self._adaptation.peft_names(name)
        return [*map(self._downloaded.name, self._naming.modules.sources([name]))]

    def _weights_of(self, model: nn.Module, modules: Iterable[str]) -> list[str]:
        """The model's names for the weights of these modules of transformers."""
        starts, names = tuple(f"{module}." for module in modules), dict(model.named_parameters())
        outside = [name for name in names if not name.startswith("blocks.")] if self._classes else []
        return [name for name in outside if self._naming.modules.sources([name])[0].startswith(starts)]

    def _freeze(self, model: nn.Module, frozen: set[str]) -> None:
        for name, parameter in model.named_parameters() if frozen else ():
            sources = self._naming.modules.sources([name])
            chosen = [each for each in sources if frozen & {each, each.removeprefix(self._naming.body)}]
            if 0 < len(chosen) < len(sources):
                raise UserError(f"{listed(sources)} are one weight here. Freeze all of them, or none.")
            parameter.requires_grad_(parameter.requires_grad and not chosen)

    def plan(self, model: nn.Module) -> Plan:
        return self.architecture.plan(model)

    def load(self, model: ParallelModel) -> None:
        options, whole = self.options, model_state(model)
        replaced = self._adaptation.stored_weights() if self._adaptation else {}
        state = {name: tensor for name, tensor in whole.items() if not is_adapter(name) and name not in replaced}
        new = list(state)
        if not options.from_scratch:
            # Only training or an adapter can make something of a classifier's head that the folder lacks.
            gets_head = self._classes and (isinstance(options, RunConfig) or (self._adapter and self._adapter.head))
            optional = [*self._naming.optional, *(self._head_weights if gets_head else [])]
            stored = self._stored_weights()
            new = fill_weights(state, stored, self._reader(stored, model.mesh.device), options.model, optional)

        def initial(names: Iterable[str]) -> Iterable[tuple[str, Tensor]]:
            make = partial(self.architecture.initial_weights, seed=options.seed)
            return self._quantization.from_floats({name: state[name] for name in names}, make)

        if new:
            _fill(whole, initial(new))
        if self._adaptation:
            fresh = LazyTensors(new, lambda name: dict(initial([name]))[name])
            base = fresh if options.from_scratch else self._reader(stored, model.mesh.device)(stored)
            _fill(whole, self._adaptation.initial_weights(whole, options.seed, self._quantization.as_floats(base)))
            if model.mesh.is_main and isinstance(options, RunConfig) and not options.from_scratch:
                self._warn_of_untrained_tokens(self._adaptation)

    def base_weights(self) -> Mapping[str, Tensor]:
        """The stored weights as the model last built holds them. Each is read when it is looked up."""
        stored = self._stored_weights()
        return self._reader(stored)(stored)

    def _reader(self, stored: Mapping[str, Tensor], device: torch.device | None = None) -> Mapper:
        reader = self._naming.reader(stored).then(Mapper(*map(drop, self._unread))).then(self._growing)
        return reader.then(self._quantization.encoder(device))

    def _stored_weights(self) -> Mapping[str, Tensor]:
        return self._quantization.stored_weights()

    def _warn_of_untrained_tokens(self, adaptation: Adaptation) -> None:
        frozen = [name for name in self._naming.tables if name not in adaptation.full]
        if not (frozen and self._special_targets):
            return
        weights, special = self.base_weights(), list(self.tokenizer.added_tokens_decoder)
        found = {token for name in frozen for token in untrained_tokens(weights[name], self._special_targets, special)}
        if found:
            modules = self._table_modules
            warnings.warn(
                f"The targets use {', '.join(self.tokenizer.convert_ids_to_tokens(sorted(found)))}, which "
                f"{self.options.model} seems never to have been trained on. LoRA leaves embeddings frozen, so the "
                f"model may not learn to end a reply. Add --lora-full {' '.join(modules)}, or use an instruct model.",
                stacklevel=1,
            )

    def footprint(self, model: nn.Module, row: Inputs, on_gpu: bool) -> ModelFootprint | None:
        return self.architecture.footprint(model, row, on_gpu, getattr(self.options, "compile", False) is not False)

    def _quantized(self) -> tuple[ModelProvider, nn.Module] | None:
        if self._quantization.is_four_bit:
            return None
        adapters = {"lora_rank": 16} if isinstance(self.options, UpdateConfig) and not self._lora else {}
        options = self.options.model_copy(update={"quantize": "nf4", "fp8": False, **adapters})
        try:
            other = Pretrained(options, source=self.source, config_changes=self._changes)
            other.architecture, other._vision = copy.copy(self.architecture), self._vision
            return other, other.build_for(self._dtype, self._head)
        except UserError:  # Then it is no remedy.
            return None

    def flops_per_token(self, context: float) -> float | None:
        flops, of_weights = (self.architecture.flops_per_token(tokens) for tokens in (context, 0))
        # A frozen weight takes part in two of the three matmuls.
        return flops - of_weights / 3 if self._lora and flops and of_weights else flops

    @property
    def hyperparameters(self) -> dict[str, Any]:
        if not self._lora:
            return self.architecture.settings
        marker = {_ADAPTS_ALL: True} if self._adapts_all and self.architecture.adapts_swaps else {}
        return self.architecture.settings | self._quantization.settings | self._lora.settings | marker

    @property
    def identity(self) -> dict[str, Any]:
        return self.hyperparameters | self.source.identity()


def _choose_architecture(config: Any, stored: Mapping[str, Any], source: Source) -> Architecture:
    notes, name = [], source.options.model
    if config.model_type in FAMILIES:
        try:
            return OwnDecoder(config)
        except UserError as refusal:
            notes.append(str(refusal))
    # These import transformers' modelling code, which takes seconds.
    from lamella.pretrained.encoders import architecture_with_encoder
    from lamella.pretrained.transformers_code import TransformersCode

    if with_encoder := architecture_with_encoder(config, stored, source):
        return with_encoder
    architecture = TransformersCode(config, stored, name)
    if (notes := notes + architecture.drawbacks) and is_first_rank():
        where = " in places" * bool(architecture.swaps)
        warnings.warn(" ".join([f"{name} runs on transformers' own code{where}.", *notes]), stacklevel=1)
    return architecture


def _fill(state: Mapping[str, Tensor], values: Iterable[tuple[str, Tensor]]) -> None:
    for name, whole in values:
        mine = piece_of(state[name])
        mine.data.copy_(mine.box.of(whole))
