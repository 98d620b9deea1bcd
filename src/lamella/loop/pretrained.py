"""The provider of Hugging Face models."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from lamella.backward.footprint import ModelFootprint
from lamella.data.chat import load_template
from lamella.errors import UserError
from lamella.loop.adaptation import Adaptation, Lora
from lamella.loop.config import ModelConfig
from lamella.loop.providers import ModelProvider
from lamella.loop.task import Inputs, Task
from lamella.models import Decoder, DecoderConfig
from lamella.models.footprint import decoder_footprint
from lamella.models.initialise import initial_value
from lamella.models.plans import decoder_plan
from lamella.parallel import ParallelModel, Plan
from lamella.state import decoder_mapper, export_model, load_weights, model_state, resolve_model
from lamella.state.hub import TOKENIZER_FILES
from lamella.state.peft_format import read_adapter
from lamella.state.pieces import piece_of
from lamella.state.weights import weights_fingerprint


class Pretrained(ModelProvider):
    """A model of the decoder's families, from the Hub or a folder."""

    def __init__(self, options: ModelConfig) -> None:
        self.options = options
        # The weights are fetched later, once the options and the data have been accepted.
        self.folder = resolve_model(options.model, weights=False)
        try:
            self.hugging_face_config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # Its validators raise errors of many unrelated types.
            raise UserError(f"transformers cannot read the config of {options.model}: {error}") from error
        self.config = DecoderConfig.from_hugging_face(self.hugging_face_config)
        self._architecture = type(self.hugging_face_config).__name__.removesuffix("Config")
        if f"{self._architecture}ForSequenceClassification" in (self.hugging_face_config.architectures or ()):
            self.default_task = "classify"
            self.data_options = {"label_names": [name for _, name in sorted(self.hugging_face_config.id2label.items())]}
        self.vocab_size = self.config.vocab_size
        self.max_length = self.hugging_face_config.max_position_embeddings
        # Adam moves every weight by about the rate, so a layer's output moves in proportion to its width.
        narrowness = 4096 / self.config.hidden_size
        self.learning_rate = min(3e-4 * narrowness, 1e-3) if options.from_scratch else min(1e-5 * narrowness, 1e-4)
        # Random weights differ between kinds of device, so a checkpoint has to keep them.
        self.reloads_frozen = not options.from_scratch
        self._adapter = read_adapter(options.adapter) if options.adapter else None
        self._lora = Lora.of(options, self._adapter) if options.uses_lora else None
        self._adaptation: Adaptation | None = None
        if self._lora:
            self.learning_rate = min(2e-4 * narrowness, 1e-3)
        if self._adapter and self._adapter.classes:
            self.default_task, self.data_options = "classify", {"label_names": self._adapter.classes}

    @cached_property
    def tokenizer(self) -> Any:
        if not any(path for pattern in TOKENIZER_FILES for path in self.folder.glob(pattern)):
            return None
        try:
            return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises a bare Exception for a damaged file.
            raise UserError(f"transformers cannot load the tokenizer of {self.options.model}: {error}") from error

    @cached_property
    def _weights_folder(self) -> Path:
        return resolve_model(self.options.model, allow_pickle=self.options.allow_pickle)

    def build(self, dtype: torch.dtype, task: Task, dataset: Any) -> nn.Module:
        return self.build_for(task.rows, getattr(dataset, "label_names", None) or ["0", "1"]).to(dtype)

    def build_for(self, rows: str, classes: Sequence[str]) -> nn.Module:
        """Build the model with the head that a kind of task needs, and settle how it is read and written."""
        head: nn.Module | None = None
        self._mapper, self._settings = (
            decoder_mapper(self.config),
            {"architectures": [f"{self._architecture}ForCausalLM"]},
        )
        with torch.device("meta"):
            if rows == "classify":
                head = nn.Linear(self.config.hidden_size, len(classes), bias=False)
                self._mapper = decoder_mapper(self.config, "score")
                self._settings = {
                    "architectures": [f"{self._architecture}ForSequenceClassification"],
                    "id2label": dict(enumerate(classes)),
                    "label2id": {name: index for index, name in enumerate(classes)},
                }
            elif rows == "embed":
                head = nn.Identity()
                self._mapper = decoder_mapper(self.config, None)
                self._settings = {"architectures": [f"{self._architecture}Model"]}
            model = Decoder(self.config, head)
        if self._lora:
            tied = ["model.embed_tokens.weight", "lm_head.weight"] if self.config.tied and head is None else []
            self._adaptation = Adaptation(model, self._mapper, self._lora, rows, ["blocks"], tied)
        return model

    def plan(self, model: nn.Module) -> Plan:
        assert isinstance(model, Decoder)
        return decoder_plan(model)

    def load(self, model: ParallelModel) -> None:
        state, options = model_state(model), self.options
        if self._adaptation:
            self._adaptation.initialise(state, options.seed)
            state = {name: tensor for name, tensor in state.items() if not self._adaptation.is_adapter(name)}
        new = list(state)
        if not options.from_scratch:
            # Only training can make something of a classifier's head that the folder lacks.
            optional = (
                ["head.weight"]
                if "id2label" in self._settings and ("out" in vars(options) or self._adapter and self._adapter.classes)
                else []
            )
            new = load_weights(
                state, self._weights_folder, self._mapper, optional=optional, allow_pickle=options.allow_pickle
            )
        for name in new:
            tensor = state[name]
            whole = initial_value(name, tensor.shape, std=self.config.init_std, seed=options.seed, device=tensor.device)
            mine = piece_of(tensor)
            mine.data.copy_(mine.box.of(whole))
        if self._adaptation and self._adapter:
            self._adaptation.load(model_state(model), self._adapter)

    def export(self, model: ParallelModel, out: Path) -> None:
        state, group = model_state(model), model.mesh.host_group
        if self._adaptation:
            classes = list(self._settings.get("label2id", ()))
            self._adaptation.write(out / "adapter", state, self.options.model, classes, group)
        self.write(state, out / "model", group)

    def write(self, state: Mapping[str, Tensor], folder: Path, group: ProcessGroup | None = None) -> None:
        tokenizer = None
        if template := getattr(self.options, "chat_template", None):
            tokenizer = self.tokenizer
            tokenizer.chat_template = load_template(template)
        export_model(
            folder,
            state,
            self._mapper,
            source=self.folder,
            config=self._settings,
            tokenizer=tokenizer,
            group=group,
            transform=self._adaptation.merged if self._adaptation else None,
        )

    def footprint(self, model: nn.Module, row: Inputs, on_gpu: bool) -> ModelFootprint | None:
        assert isinstance(model, Decoder)
        return decoder_footprint(model, row.args[0].numel(), on_gpu)

    def flops_per_token(self, context: float) -> float:
        return self.config.flops_per_token(context)

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return self.config.as_json() | ({"lora": asdict(self._lora)} if self._lora else {})

    @property
    def identity(self) -> dict[str, Any]:
        if self.options.from_scratch:
            return self.hyperparameters
        weights = weights_fingerprint(self._weights_folder, allow_pickle=self.options.allow_pickle)
        return self.hyperparameters | {"weights": weights}
