"""The choice of microbatch size and of what each block keeps."""

import math
from dataclasses import dataclass

from torch import nn

from lamella.backward import Policy
from lamella.loop.job import Job
from lamella.parallel import Mesh


@dataclass(frozen=True)
class MemoryPlan:
    micro_batch_size: int
    policies: list[Policy]
    offload_optimizer: bool = False

    def summary(self) -> str:
        return f"Microbatches of {self.micro_batch_size} rows."


def choose_memory_plan(job: Job, model: nn.Module, blocks: list[str], mesh: Mesh) -> MemoryPlan:
    rows = math.ceil(job.config.batch_size / mesh.data_size)
    policy = getattr(job.config, "policy", "auto")
    size = job.config.micro_batch_size or math.ceil(rows / mesh.size("pp"))
    return MemoryPlan(min(size, rows), [Policy.parse("keep" if policy == "auto" else policy)] * len(blocks))
