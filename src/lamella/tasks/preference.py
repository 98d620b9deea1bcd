"""Learning from pairs of a chosen and a rejected reply: DPO (Rafailov et al., 2023), and its variants."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lamella.options import JobConfig
from lamella.task_options import PreferenceOptions
from lamella.tasks.base import Loss
from lamella.tasks.documents import Batch, at_ends, sums
from lamella.tasks.metrics import Mean
from lamella.tasks.reference import ReferenceTask


class Preference(PreferenceOptions, ReferenceTask):
    """`gamma` is SimPO's target margin. ORPO and SimPO have no reference."""

    rows = "dpo"
    flags = ("dpo_beta", "dpo_loss")
    metrics: dict[str, Mean]

    def __post_init__(self) -> None:
        ReferenceTask.__init__(self, self.reference, uses_reference=self.dpo_loss in ("sigmoid", "ipo"))
        self.beta, self.kind = self.dpo_beta, self.dpo_loss
        self.metrics = {name: Mean() for name in ("accuracy", "chosen_reward", "rejected_reward")}

    def prepare_evaluation(self, config: JobConfig) -> str | None:
        if (reference := super().prepare_evaluation(config)) is None and self._uses_reference:
            self._uses_reference = False
            warnings.warn(
                f"No reference model is known for {config.model}, so the rewards are its own log-probabilities. For "
                "DPO's loss, name the model that it was trained from: --task-options reference=MODEL.",
                stacklevel=1,
            )
        return reference

    def loss(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> Loss:
        # A rejected document follows its chosen one.
        log_ratios = (sums(outputs, batch) - batch["reference"]).view(-1, 2).T
        per_token = log_ratios / batch["length"].view(-1, 2).T
        chosen, rejected = state["rewards"] = self.beta * (per_token if self.kind in ("orpo", "simpo") else log_ratios)
        match self.kind:
            case "ipo":  # Azar et al., 2023
                losses = (per_token[0] - per_token[1] - 1 / (2 * self.beta)).square()
            case "orpo":  # Hong et al., 2024. The clamp keeps the odds of a certain reply finite.
                log_odds = per_token - torch.log(-torch.expm1(per_token.clamp(max=-1e-7)))
                losses = -per_token[0] - self.beta * F.logsigmoid(log_odds[0] - log_odds[1])
            case "simpo":  # Meng et al., 2024
                losses = -F.logsigmoid(chosen - rejected - self.gamma)
            case _:
                losses = -F.logsigmoid(chosen - rejected)
        return Loss(total=losses.sum(), weight=len(chosen))

    def measure(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> None:
        chosen, rejected = state["rewards"]
        for metric, values in zip(self.metrics.values(), (chosen > rejected, chosen, rejected), strict=True):
            metric.update(values)

    def predictions(self, outputs: Tensor, batch: Batch, state: dict[str, Any]) -> list[dict[str, Any]]:
        pairs = zip(
            at_ends(batch["example"], batch)[::2].tolist(), sums(outputs, batch).view(-1, 2).tolist(), strict=True
        )
        return [{"row": row, "chosen_log_prob": a, "rejected_log_prob": b} for row, (a, b) in pairs]

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return {"beta": self.beta} | ({"gamma": self.gamma} if self.kind == "simpo" else {})
