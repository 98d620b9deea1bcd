"""Learning a teacher's distribution over each next token (Hinton et al., 2015; Agarwal et al., 2024)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lamella.built_in import REQUIRED_OPTIONS
from lamella.data import TokenRows
from lamella.data.prompt_rows import PROMPTS
from lamella.data.row_formats import LANGUAGE
from lamella.errors import UserError
from lamella.generate.requests import Sampling
from lamella.kernels.loss.divergence import Logits, linear_kl
from lamella.models import TokenLoss
from lamella.models.inputs import Inputs
from lamella.models.parts.head import Head, LogitSettings, language_head
from lamella.options import ModelConfig
from lamella.parallel import Mesh, Microbatch, ParallelModel
from lamella.pretrained.providers import ModelProvider
from lamella.task_options import DistillationOptions
from lamella.tasks.base import Demands, Engine, Rollout
from lamella.tasks.documents import Batch
from lamella.tasks.language import LanguageModelling
from lamella.tasks.metrics import Mean
from lamella.tasks.rl.rollouts import Rollouts, from_all_ranks

_UNFUSED = "makes its logits in a way of its own, so they cannot be compared a chunk at a time"


class Teacher:
    """A frozen model under the job's layout. It gives its last hidden states and its head, in place of logits."""

    def __init__(self, options: ModelConfig, dtype: torch.dtype) -> None:
        from lamella.pretrained.provider import Pretrained  # It imports transformers.

        self.provider = Pretrained(options)
        self._module = self.provider.build_for(dtype, Head("language")).requires_grad_(False).eval()
        if (head := language_head(self._module)) is None:
            raise UserError(f"The teacher {options.model} {_UNFUSED}.")
        self._shards, self._weight = options.layout.fsdp, head.weight
        self._plan = self.provider.plan(self._module)

    def bytes_needed(self, tokens: int, forward_tokens: int) -> int:
        """With the hidden states of `tokens`, and one block's work on `forward_tokens`."""

        def size(module: nn.Module) -> int:
            return sum(parameter.nbytes for parameter in module.parameters())

        blocks, whole = [size(block) for block in self._plan.named_blocks(self._module).values()], size(self._module)
        # fsdp gathers what lies outside the blocks, and three of them. The head is copied besides.
        gathered = whole - sum(blocks) + 3 * max(blocks) + self._weight.nbytes if self._shards > 1 else 0
        return whole // self._shards + gathered + (tokens + 16 * forward_tokens) * self._weight[0].nbytes

    def load(self, mesh: Mesh) -> None:
        self._model = ParallelModel(self._module, self._plan, mesh)
        self.provider.load(self._model)

    def logits(self, inputs: Inputs) -> Logits:
        """All ranks call it together."""
        found: list[Logits] = []

        def keep(logits: Logits, **_: Any) -> Tensor:
            if self._shards > 1:  # The gathered head is freed when the call ends.
                if self._weight.is_meta:
                    self._weight = logits.weight.clone()
                logits = logits._replace(weight=self._weight, bias=None if logits.bias is None else logits.bias.clone())
            found.append(logits)
            return logits.hidden

        self._model.run([Microbatch(inputs.args, inputs.kwargs | {"output": keep}, lambda x: x)], train=False)
        return found[0]


class Distillation(DistillationOptions, LanguageModelling):
    """KL(teacher || student), or the `reverse`, on the data's replies or, `on_policy`, on the student's own samples."""

    flags = ("teacher", "temperature", "max_new_tokens", "rollout")
    defaults: Mapping[str, Any] = {"temperature": 1.0}
    axes = DistillationOptions.axes
    weighs_examples = False
    metrics: dict[str, Mean]

    def __post_init__(self) -> None:
        self.samples_replies = self._reads_all_rows_first = self.on_policy or self.rollout is not None
        sampling = Sampling(max_new_tokens=self.max_new_tokens, temperature=self.temperature)
        self._rollouts = Rollouts(sampling, self.rollout)
        replies = replace(LANGUAGE, packs=self.pack, takes_images=False)
        self.rows = replace(PROMPTS, name="distill") if self.samples_replies else replies

    def demands(
        self, config: ModelConfig, provider: ModelProvider, model: nn.Module, datasets: Sequence[Any]
    ) -> Demands:
        if self.teacher is None:
            raise UserError(REQUIRED_OPTIONS["distill"]["teacher"])
        if (head := language_head(model)) is None:
            raise UserError(f"{config.model} {_UNFUSED}.")
        options = {"model": self.teacher, "quantize": self.teacher_quantize}
        options |= {name: getattr(config, name) for name in ("allow_pickle", "parallel")}
        self._teacher = teacher = Teacher(ModelConfig.read(options), head.weight.dtype)
        self._check_vocabulary(provider, head.out_features, config.model)
        if self.pack and provider._packs and not teacher.provider._packs:
            raise UserError(f"The teacher {self.teacher} cannot take packed rows. Add --task-options pack=false.")
        if self.samples_replies:
            demands = self._rollouts.demands(config, provider, datasets, group=1, packs=self.pack)
        else:
            demands = Demands.of_rows(config, provider, datasets)
        self._check_length(demands.length, datasets)
        tokens = -(-demands.rows // config.layout.data_size) * demands.length
        needed = teacher.bytes_needed(tokens, min(tokens, demands.largest_microbatch * demands.length))
        # The loss sums the head's gradient in fp32, even where a cross-entropy would need only one chunk.
        needed += head.weight.numel() * torch.float32.itemsize * head.weight.requires_grad
        return replace(demands, reserved={"teacher": needed})

    def _check_length(self, length: int, datasets: Sequence[Any]) -> None:
        if not self.samples_replies:  # A packed row may be longer than any of its documents.
            longest = [each.report.lengths["max"] for each in datasets if isinstance(each, TokenRows)]
            length = min(length, max(longest, default=0))
        if length > (limit := self._teacher.provider.max_length or length):
            raise UserError(
                f"The teacher {self.teacher} has {limit:,} positions, and would get {length:,} tokens. "
                f"Give --seq-len {limit}."
            )

    def _check_vocabulary(self, provider: ModelProvider, size: int, name: str) -> None:
        theirs = self._teacher.provider
        tokens = [each.tokenizer and each.tokenizer.get_vocab() for each in (provider, theirs)]
        if size != theirs.vocab_size:
            cause = f"it has {theirs.vocab_size:,} tokens, not {size:,}"
        elif all(tokens) and tokens[0] != tokens[1]:
            cause = f"they disagree on the token {min(tokens[0].items() ^ tokens[1].items())[0]!r}"
        else:
            return
        raise UserError(
            f"The teacher {self.teacher} has another vocabulary than {name}: {cause}. Choose one with the same "
            "vocabulary, or let it write replies with lamella generate, and train on those."
        )

    def start(self, engine: Engine, datasets: Sequence[Any]) -> None:
        self._teacher.load(engine.mesh)
        super().start(engine, [] if self.samples_replies else datasets)
        if self.samples_replies:
            self._rollouts.start(engine)
            self.metrics = {name: Mean() for name in ("completion_length", "cut_off")}

    def finalize(self) -> None:
        self._rollouts.finalize()
        vars(self).pop("_teacher", None)

    def roll_out(self, engine: Engine, dataset: Any, shares: Sequence[Any], train: bool) -> Rollout:
        if not self.samples_replies:
            return Rollout(shares, {})
        rows = [row for share in shares for row in share.rows]
        sample = partial(self._rollouts.sample, engine, dataset, rows, 1, train)
        episodes = from_all_ranks(engine, lambda: {row: each for row, (each, _) in zip(rows, sample(), strict=True)})
        for episode in episodes if engine.mesh.is_main else ():
            self.metrics["completion_length"].update(len(episode.tokens))
            self.metrics["cut_off"].update(not episode.finished)
        return Rollout(self._rollouts.microbatches(engine, episodes, shares[0].seed), {})

    def inputs(self, model: nn.Module, batch: Batch, state: dict[str, Any]) -> Inputs:
        inputs = super().inputs(model, batch, state)
        teacher = self._tempered(self._teacher.logits(inputs))

        def divergence(student: Logits, **chunking: Any) -> TokenLoss:
            student = self._tempered(student)
            return TokenLoss(*linear_kl(student, teacher, batch["targets"], reverse=self.reverse, **chunking))

        return Inputs(inputs.args, inputs.kwargs | {"output": divergence})

    def _tempered(self, logits: Logits) -> Logits:
        return logits._replace(**LogitSettings(logits.scale, logits.soft_cap).at(self.temperature)._asdict())

    def evaluation_results(self, results: dict[str, Any]) -> dict[str, Any]:
        targets = int(results.pop("weight"))
        return results | {"targets": targets}

    def predictions(self, outputs: TokenLoss, batch: Batch, state: dict[str, Any]) -> list[dict[str, Any]]:
        raise UserError("distill has no predictions of its own. Leave --task out, for the model's log-probabilities.")

    def sample(self, engine: Engine, dataset: Any, count: int) -> list[dict[str, str]]:
        return (self._rollouts.show if self.samples_replies else super().sample)(engine, dataset, count)

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return {"reverse": self.reverse, "on_policy": self.samples_replies}
