"""Tasks that compare a reply's log-probability with the one that a reference model gives it."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lamella.errors import UserError
from lamella.options import JobConfig, RunConfig, read_yaml
from lamella.paths import user_path
from lamella.references import names_code
from lamella.state.run_folder import RunFolder
from lamella.state.run_signs import is_run
from lamella.tasks.base import Engine, Inputs
from lamella.tasks.documents import Batch, DocumentTask, spans, sums
from lamella.tasks.sampling import sample_replies


class ReferenceTask(DocumentTask):
    """The reference is the model as the run began. It scores all documents once, so no second model takes up memory.

    The model's outputs are its targets' log-probabilities. For each document, a batch has `reference`, their sum
    under the reference, and `length`, their count.
    """

    learning_rate_divisor = 10  # These losses are usually run at a tenth of SFT's rate, or less.
    fused_loss = True
    sample = staticmethod(sample_replies)

    def __init__(self, reference: str | None, uses_reference: bool = True) -> None:
        self._named_reference, self._uses_reference = reference, uses_reference
        self._reads_all_rows_first = uses_reference
        self._scores: dict[int, float] = {}

    def prepare_evaluation(self, config: JobConfig) -> str | None:
        """The reference is the one that is named, or the model without its adapter, or what its run began from."""
        if not self._uses_reference:
            return None
        return self._named_reference or (config.model if config.adapter else _began_from(config.model))

    def start(self, engine: Engine, datasets: Sequence[Any]) -> None:
        if self._named_reference and isinstance(engine.config, RunConfig):
            raise UserError(
                "In training, the reference is the model as the run begins. Leave the option reference out."
            )
        if self._scores or not self._uses_reference:
            return
        found: dict[int, float] = {}

        def keep(log_probs: Tensor, share: Any, state: dict[str, Any]) -> Tensor:
            found.update(zip(share.batch["key"].tolist(), sums(log_probs, share.batch).tolist(), strict=True))
            return log_probs.sum()

        with engine.evaluating():
            for dataset in datasets:
                for shares in engine.epoch(dataset):
                    engine.run(shares, keep, train=False)
        self._scores = {key: value for theirs in engine.mesh.gather(found) for key, value in theirs.items()}

    def finalize(self) -> None:
        self._scores = {}

    def prepare(self, batch: Batch) -> Batch:
        batch = super().prepare(batch)
        content = batch["input_ids"] + (batch["images"].token_digests() if "images" in batch else 0)
        tokens = torch.stack([content.flatten(), batch["targets"].flatten()], dim=1).numpy()
        # A document is known by its content, whichever data set, row or rank it is in.
        keys = [
            int.from_bytes(hashlib.blake2b(tokens[at].data, digest_size=8).digest(), signed=True) for at in spans(batch)
        ]
        missing = torch.nan if self._uses_reference else 0.0
        return batch | {
            "key": torch.tensor(keys, dtype=torch.int64),
            "reference": torch.tensor([self._scores.get(key, missing) for key in keys]),
            "length": sums(batch["targets"] != -100, batch),
            "target_count": int((batch["targets"] != -100).sum()),
        }

    def inputs(self, model: nn.Module, batch: Batch, state: dict[str, Any]) -> Inputs:
        inputs = super().inputs(model, batch, state)
        head = {"targets": batch["targets"], "output": "log_probs", "max_targets": batch["target_count"]}
        return Inputs(inputs.args, inputs.kwargs | head)


def _began_from(model: str) -> str | None:
    """If `model` is the result of a run, the stored model that the run began from."""
    folder = user_path(model).absolute()
    if folder.name != "model" or not is_run(folder.parent) or not RunFolder(folder.parent).config.exists():
        return None
    options = read_yaml(RunFolder(folder.parent).config)
    began = str(options.get("model", "<"))
    is_stored = not (options.get("adapter") or options.get("from_scratch") or names_code(began))
    return began if is_stored and (Path(began).exists() or not Path(began).is_absolute()) else None
