"""Reinforcement learning from rewards: GRPO (Shao et al., 2024), with the changes of DAPO, Dr. GRPO and GSPO."""

import json
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lamella.built_in import REQUIRED_OPTIONS
from lamella.data.prompt_rows import PROMPTS, column_names
from lamella.errors import UserError
from lamella.generate.requests import Sampling
from lamella.models.parts.head import LogProbs
from lamella.options import ModelConfig
from lamella.pretrained.providers import ModelProvider
from lamella.task_options import GrpoOptions
from lamella.tasks.base import Demands, Engine, Inputs, Loss, Rollout
from lamella.tasks.documents import Batch, DocumentTask, spans, sums
from lamella.tasks.metrics import Mean
from lamella.tasks.rl.episodes import Episode
from lamella.tasks.rl.rewards import Rewards
from lamella.tasks.rl.rollouts import Rollouts, from_all_ranks, shown
from lamella.tasks.rl.starting_weights import StartingWeights

_SHOWN_EVERY = 10  # rollouts
_FLAT_STEPS_BEFORE_WARNING = 10


@dataclass
class _Group:
    """A prompt's completions."""

    episodes: list[Episode]
    scores: list[list[float]]
    """By completion and reward function."""
    shown: list[dict[str, str]]


def advantages(rewards: np.ndarray, scale: str) -> np.ndarray:
    """For `[prompts, completions]`. A completion whose reward is NaN is left out of its group, and gets 0."""
    scored = np.ma.masked_invalid(rewards)
    # The mean of equal numbers may round away from them.
    centred = (scored - scored.mean(1, keepdims=True)) * (scored.min(1) != scored.max(1))[:, None]
    if scale != "none":
        centred = centred / (scored.std(1 if scale == "group" else None, ddof=1, keepdims=True) + 1e-4)
    return centred.filled(0)


class Grpo(GrpoOptions, DocumentTask):
    """Makes the completions that score above their group's mean more likely. See docs/reference/rl.md."""

    rows = PROMPTS
    flags = ("reward", "reward_weights", "group_size", "max_new_tokens", "temperature", "kl_beta", "rollout")
    defaults: Mapping[str, Any] = {"temperature": 1.0}
    axes = GrpoOptions.axes
    learning_rate_divisor = 10
    fused_loss = samples_replies = _reads_all_rows_first = True
    metrics: dict[str, Mean]

    def __post_init__(self) -> None:
        self._rewards = Rewards(self.reward, self.reward_weights)
        sampling = Sampling(
            max_new_tokens=self.max_new_tokens, temperature=self.temperature, top_k=self.top_k, top_p=self.top_p
        )
        self._rollouts = Rollouts(sampling, self.rollout)
        self.steps_per_batch = self.updates
        self.bounds = 1 - self.epsilon, 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)
        names = ["reward", *(f"reward/{name}" for name in self._rewards.names), "reward_std", "flat_groups"]
        names += ["completion_length", "cut_off", "entropy", "clipped", "sampler_gap", *["kl"] * bool(self.kl_beta)]
        self.metrics = {name: Mean() for name in names}
        self._kept: tuple[int, list[_Group]] | None = None  # a rollout that has updates to come, and its number
        self._flat_steps = 0

    @property
    def weighs_examples(self) -> bool:
        return self.loss_type == "grpo"

    def demands(
        self, config: ModelConfig, provider: ModelProvider, model: nn.Module, datasets: Sequence[Any]
    ) -> Demands:
        if datasets and not self._rewards.names:
            raise UserError(REQUIRED_OPTIONS["grpo"]["reward"])
        demands = self._rollouts.demands(config, provider, datasets, self.group_size)
        if datasets:
            columns = set.union(*map(column_names, datasets))
            self._rewards.expect_columns(columns, complete=self._rollouts.function is None)
        dtype = next(each.dtype for each in model.parameters() if each.is_floating_point())
        models = self._rewards.bytes_needed(dtype, demands.length)
        return replace(demands, reserved={"reward models": models} if models else {}, copies_weights=self.kl_beta > 0)

    def start(self, engine: Engine, datasets: Sequence[Any]) -> None:
        self._rollouts.start(engine)
        self._rewards.load(engine.dtype, engine.mesh.device)
        self._reference = StartingWeights(engine.model) if self.kl_beta else None
        self._kept = None

    def finalize(self) -> None:
        self._rollouts.finalize()
        self._reference = None

    def roll_out(self, engine: Engine, dataset: Any, shares: Sequence[Any], train: bool) -> Rollout:
        record: dict[str, Any] = {}
        number, update = divmod(engine.run_state.global_step, self.steps_per_batch)
        if train and self._kept and self._kept[0] == number:
            groups = self._kept[1]
        else:
            groups = self._sample(engine, dataset, [row for share in shares for row in share.rows], train, record)
            self._add_values(engine, groups, shares[0].seed, train)
        if train:
            self._kept = (number, groups) if update + 1 < self.steps_per_batch else None
        if engine.mesh.is_main:
            self._describe(groups, train)
        if train and update == 0 and number % _SHOWN_EVERY == 0:
            record["completions"] = self._best_and_worst(groups)
        episodes = [episode for group in groups for episode in group.episodes]
        return Rollout(self._rollouts.microbatches(engine, episodes, shares[0].seed), record)

    def _sample(
        self, engine: Engine, dataset: Any, rows: list[int], train: bool, record: dict[str, Any]
    ) -> list[_Group]:
        """All ranks' groups. What the rewards log goes into `record`."""
        size, logged = self.group_size if train else self.eval_group_size, defaultdict[str, list[float]](list)
        changes = {"temperature": 0.0} if self.greedy and not train else {}

        def sample_and_score() -> dict[int, _Group]:
            found = self._rollouts.sample(engine, dataset, rows, size, train, **changes)
            episodes, replies = [episode for episode, _ in found], [reply for _, reply in found]
            for episode in episodes if changes else ():  # A greedy token has no probability to compare.
                episode.values["sampled"] = math.nan
            if not engine.model.reports:
                return {}
            scores = self._rewards.score(
                replies,
                trainer_state=engine.run_state,
                log_metric=lambda name, value: logged[name].append(float(value)),
            ).tolist()
            cuts = {row: slice(at * size, (at + 1) * size) for at, row in enumerate(rows)}
            return {row: _Group(episodes[cut], scores[cut], [*map(shown, replies[cut])]) for row, cut in cuts.items()}

        groups = from_all_ranks(engine, sample_and_score)
        everyones = engine.mesh.gather(dict(logged))
        for name in sorted({name for theirs in everyones for name in theirs}):
            record[f"reward/{name}"] = float(np.mean([x for theirs in everyones for x in theirs.get(name, ())]))
        return groups

    def _totals(self, groups: list[_Group]) -> np.ndarray:
        """The rewards as `[prompts, completions]`."""
        return np.stack([self._rewards.total(np.array(group.scores)) for group in groups])

    def _add_values(self, engine: Engine, groups: list[_Group], seed: int, train: bool) -> None:
        """Give each episode what the loss needs."""
        episodes, rewards = [episode for group in groups for episode in group.episodes], self._totals(groups)
        if train:
            self._weigh(episodes, advantages(rewards, self.scale_rewards).flatten().tolist())
        for episode, reward in () if train else zip(episodes, rewards.flatten().tolist(), strict=True):
            episode.totals = {"reward": 0, "weight": 0} if math.isnan(reward) else {"reward": reward, "weight": 1}
        if train and self.steps_per_batch > 1:
            self._add_log_probs(engine, episodes, seed, "old")
        if self._reference:
            with self._reference.in_place():
                self._add_log_probs(engine, episodes, seed, "reference")

    def _weigh(self, episodes: list[Episode], advantages: list[float]) -> None:
        for episode in episodes:
            if self.mask_cut_off and not episode.finished:
                episode.learned = [False] * len(episode.tokens)
        counts, longest = [sum(episode.learned) for episode in episodes], self._rollouts.sampling.max_new_tokens
        for episode, advantage, count in zip(episodes, advantages, counts, strict=True):
            episode.values |= {"advantage": advantage, "scale": 1 / max(count, 1) if self.loss_type == "grpo" else 1}
            # A step's loss is divided by the sum of its weights, which must not be 0.
            weights = {"dapo": count if any(counts) else 1, "grpo": 1, "dr_grpo": longest}
            episode.totals = {"weight": weights[self.loss_type]}

    def _add_log_probs(self, engine: Engine, episodes: list[Episode], seed: int, name: str) -> None:
        mine: dict[int, list[float]] = {}

        def keep(log_probs: Tensor, share: Any, state: dict[str, Any]) -> Tensor:
            values = log_probs.flatten().cpu()
            for number, at in zip(share.rows, spans(share.batch), strict=True):
                mine[number] = values[at][-len(episodes[number].tokens) :].tolist()
            return log_probs.sum()

        with engine.evaluating():
            engine.run(self._rollouts.microbatches(engine, episodes, seed), keep, train=False)
        for episode, values in zip(episodes, from_all_ranks(engine, lambda: mine), strict=True):
            episode.values[name] = values

    def _describe(self, groups: list[_Group], train: bool) -> None:
        """Update the metrics that are known on the host."""
        rewards, scores = self._totals(groups), np.concatenate([group.scores for group in groups])
        episodes = [episode for group in groups for episode in group.episodes]
        spread = np.ma.masked_invalid(rewards).std(1, ddof=1).filled(np.nan)
        is_flat = ~advantages(rewards, "none").any(1)
        found = {f"reward/{name}": values for name, values in zip(self._rewards.names, scores.T, strict=True)}
        found |= {"reward": rewards, "reward_std": spread, "flat_groups": is_flat if rewards.shape[1] > 1 else []}
        found["completion_length"] = [len(episode.tokens) for episode in episodes]
        found["cut_off"] = [not episode.finished for episode in episodes]
        for name, values in found.items():
            tensor = torch.tensor(np.array(values, float))
            self.metrics[name].update(tensor, ~tensor.isnan())
        if not train:
            return
        self._flat_steps = (self._flat_steps + 1) * bool(is_flat.all())
        if self._flat_steps == _FLAT_STEPS_BEFORE_WARNING:
            warnings.warn(
                f"For {self._flat_steps} steps, all completions of each prompt have had the same reward, so nothing is "
                "learned. Compare the `completions` in metrics.jsonl with what the reward expects. Easier prompts, "
                "a larger --group-size or --max-new-tokens, or a reward for partial success may help.",
                stacklevel=1,
            )

    def _best_and_worst(self, groups: list[_Group]) -> list[dict[str, Any]]:
        """Two completions of the prompt whose rewards differ most."""
        rewards = self._totals(groups)
        at = int(np.ptp(advantages(rewards, "none"), axis=1).argmax())
        order = np.argsort(-rewards[at], kind="stable")[[0, -1]]
        return [groups[at].shown[each] | {"reward": float(rewards[at, each])} for each in order]

    def prepare(self, batch: Batch) -> Batch:
        return super().prepare(batch) | {"target_count": int((batch["targets"] != -100).sum())}

    def inputs(self, model: nn.Module, batch: Batch, state: dict[str, Any]) -> Inputs:
        inputs = super().inputs(model, batch, state)
        head = {"targets": batch["targets"], "max_targets": batch["target_count"]}
        return Inputs(inputs.args, inputs.kwargs | head | {"output": LogProbs(self.temperature)})

    def loss(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> Loss:
        """`outputs` and the batch's values are `[rows, length]`, and 0 where there is no target."""
        old = batch.get("old", outputs.detach())
        state["gap"], log_ratio = old - batch["sampled"], outputs - old
        if self.kl_beta:  # Schulman's estimate. The ratio makes its gradient that of the KL, too.
            distance = batch["reference"] - outputs
            state["kl"] = (distance.expm1() - distance) * log_ratio.exp()
        if "reward" in batch:  # The loss below is about 0 for any model, so evaluation reports the objective itself.
            return Loss(total=outputs.new_full((), -batch["reward"]), weight=batch["weight"])
        if self.ratio == "sequence":
            means = sums(log_ratio, batch) / sums(batch["targets"] != -100, batch).clamp(min=1)
            log_ratio = torch.cat([means, means.new_zeros(1)])[batch["document"]]
        ratio = log_ratio.exp()
        free, clipped = ratio * batch["advantage"], ratio.clamp(*self.bounds) * batch["advantage"]
        state["clipped"], losses = clipped < free, -torch.minimum(free, clipped)
        if self.importance_cap:  # The tokens were drawn from the sampler's probabilities, not from the trainer's.
            losses = losses * state["gap"].nan_to_num(0).exp().clamp(max=self.importance_cap)
        if self.kl_beta:
            losses = losses + self.kl_beta * state["kl"]
        return Loss(total=(losses * batch["scale"]).sum(), weight=batch["weight"])

    def measure(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> None:
        learned = batch["targets"] != -100
        # The mean surprise at a model's own samples is an unbiased estimate of its entropy, and costs nothing.
        self.metrics["entropy"].update(-batch.get("old", outputs), learned)
        self.metrics["sampler_gap"].update(state["gap"].abs(), learned & ~state["gap"].isnan())
        for name in state.keys() & {"clipped", "kl"}:
            self.metrics[name].update(state[name], learned)

    def evaluation_results(self, results: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in results.items() if name != "weight"}

    def sample(self, engine: Engine, dataset: Any, count: int) -> list[dict[str, str]]:
        return self._rollouts.show(engine, dataset, count)

    def state_dict(self) -> dict[str, Any]:
        """A rollout that has updates to come was sampled from weights that are gone."""
        if self._kept is None:
            return {}
        groups = json.dumps([*map(asdict, self._kept[1])])
        return {"number": self._kept[0], "groups": groups, "settings": self._rollout_settings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A rollout that was scored under other settings is dropped, and sampled again."""
        if state and state["settings"] == self._rollout_settings:
            groups = json.loads(state["groups"])
            episodes = ([Episode(**each) for each in group["episodes"]] for group in groups)
            self._kept = state["number"], [_Group(**group | {"episodes": next(episodes)}) for group in groups]

    @property
    def _rollout_settings(self) -> str:
        """What a rollout's stored values depend on."""
        weighing = self.loss_type, self.scale_rewards, self.mask_cut_off, self._rewards.weights.tolist()
        return json.dumps([self._rewards.names, self.temperature, self.kl_beta > 0, self.steps_per_batch, *weighing])

    @property
    def hyperparameters(self) -> dict[str, Any]:
        settings = {"updates": self.steps_per_batch, "ratio_bounds": list(self.bounds), "ratio": self.ratio}
        return settings | {"loss_type": self.loss_type, "scale_rewards": self.scale_rewards}
