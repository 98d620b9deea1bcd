"""A Hugging Face model that is written back: its weights, adapter, tokenizer and cards."""

import copy
import warnings
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from lamella.data.images.processor import as_options
from lamella.errors import UserError
from lamella.options import RunConfig
from lamella.parallel import ParallelModel
from lamella.pretrained.heads import head_settings, stored_head
from lamella.pretrained.model_card import recorded_results, write_card
from lamella.pretrained.provider import Pretrained
from lamella.pretrained.round_trip import as_stored, classifier_pad, with_text_settings
from lamella.pretrained.sentence_format import sentence_files
from lamella.pretrained.source import pack_tokenizer
from lamella.state import export_model, model_state
from lamella.state.rank_group import RankGroup


class Exportable(Pretrained):
    """The provider of a job's own model. A second model, such as a teacher, is only read."""

    def export(self, model: ParallelModel, out: Path) -> None:
        state, group = model_state(model), model.mesh.host_group
        # The adapter goes first: it is all that was learned, and fits where the merged model may not.
        self.write_adapter(state, out / "adapter", group)
        self.write_model(state, out / "model", group)
        results = partial(recorded_results, out / "metrics.jsonl", None)
        RankGroup(group).on_rank_zero(lambda: self.write_cards(out / "model", out / "adapter", results()))
        self._take_result(out)

    def _take_result(self, out: Path) -> None:
        self.source.take_result(out)

    @cached_property
    def export_record(self) -> dict[str, Any]:
        """What a checkpoint keeps for `export_run`."""
        other = self.source.other_tokenizer
        record: dict[str, Any] = {
            "chat_template": self.chat_template,
            "head": self._head,
            "config_changes": self._changes,
        }
        record["stop_tokens"] = self.stop_tokens
        if self._vision and (given := self.source.other_processor):
            record["image_options"] = as_options(given.image_processor)
        return record | {"data": self.data_counts, "tokenizer": None if other is None else pack_tokenizer(other)}

    def write_adapter(self, state: Mapping[str, Tensor], folder: Path, group: ProcessGroup | None = None) -> None:
        if self._adaptation:
            base = {"base_model_name_or_path": self.source.address, "revision": self._revision}
            tokenizer = self._exported_tokenizer(self._has_other_tokenizer)
            self._adaptation.write(folder, state, base, self.chat_template, tokenizer, group)

    def write_model(self, state: Mapping[str, Tensor], folder: Path, group: ProcessGroup | None = None) -> None:
        stored_config, naming = self._stored_config, self._naming
        config = {**(naming.config or stored_config), "architectures": [naming.class_name]}
        mapper = naming.writer
        if self._is_as_downloaded:
            state, mapper = as_stored(state, self._stored_weights(), naming)
            config = config if naming.config is None else stored_config
        config = config | head_settings(self._head, config)
        if self._pools_at_pad:
            config = with_text_settings(config, {"pad_token_id": self._pad})
        if config["model_type"] == stored_config["model_type"]:  # With it, `export_model` would take it for a part.
            config = {key: value for key, value in config.items() if key != "model_type"}
        export_model(
            folder,
            state,
            mapper,
            source=self.folder,
            config=config | self._balancing | {"dtype": str(self._dtype).removeprefix("torch.")},
            tokenizer=self._exported_tokenizer(bool(self.chat_template) or self._has_other_tokenizer),
            stop_tokens=self.stop_tokens,
            files=self._sentence_files if self._head.kind == "none" else None,
            transform=self._quantization.exporting(self._adaptation.merged) if self._adaptation else None,
            group=group,
            processor=self.processor.loaded if self._vision and self.processor and self.processor.is_changed else None,
        )

    @property
    def _sentence_files(self) -> dict[str, Any]:
        if hasattr(self.architecture, "sentence_files"):
            return self.architecture.sentence_files(self.tokenizer)
        return sentence_files("lasttoken", self.hugging_face_config.get_text_config().hidden_size, self.max_length)

    @property
    def _pools_at_pad(self) -> bool:
        """Whether transformers will look for the pad token to find the end of a text."""
        return bool(self._classes) and self.tokenizer is not None and not self._has_encoder

    def write_cards(self, model: Path, adapter: Path, results: Mapping[str, Any]) -> None:
        if not isinstance(options := self.options, RunConfig):
            return
        rate = self.learning_rate if options.lr is None else options.lr
        options = options.model_copy(
            update={"task": options.task or self.default_task, "lr": rate, "revision": self._revision}
        )
        notices = None if options.from_scratch else self.source.notices()
        facts: dict[str, Any] = {"base": self.source.hub_id, "notices": notices, "head": self._head.kind}
        for folder in [model, adapter] if self._adaptation else [model]:
            write_card(
                folder, is_adapter=folder == adapter, options=options, data=self.data_counts, results=results, **facts
            )

    @property
    def _is_as_downloaded(self) -> bool:
        """Whether the folder's weights were loaded, and with the head that they had."""
        had_language_head = stored_head(self.hugging_face_config, self.folder, None, False).kind == "language"
        if self._head.kind != "language" or not had_language_head or self.options.from_scratch:
            return False
        try:
            self._stored_weights()
        except UserError as error:  # A checkpoint of a whole fine-tune can be exported without them.
            warnings.warn(f"{error} Only the tensors that were trained are exported.", stacklevel=1)
            return False
        return True

    @cached_property
    def _pad(self) -> int | None:
        return classifier_pad(self.tokenizer, self.vocab_size or 0)

    @property
    def _has_other_tokenizer(self) -> bool:
        return bool(self._added) or self.source.other_tokenizer is not None

    def _exported_tokenizer(self, changed: bool) -> Any:
        """None if the model's own files will do."""
        if not self._pools_at_pad or self._pad in (None, self.tokenizer.pad_token_id):
            return self.tokenizer if changed else None
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(self._pad)
        return tokenizer
