"""Your own model under tensor parallelism: declare a plan, check it, then train with it.

The model has no communication in it. The plan says how each module is sharded, and `lamella.check` proves that the
gradients will be those of one process. It also shows what happens to a plan that forgets a sum.
"""

import tempfile
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

import lamella
from lamella.parallel import Plan, Style, columnwise, rowwise
from lamella.spmd import S


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Regressor(nn.Module):
    parallel_plan = Plan(blocks="blocks", tp={"blocks.*.up": columnwise(), "blocks.*.down": rowwise()})

    def __init__(self, width=16):
        super().__init__()
        self.blocks = nn.Sequential(Block(width), Block(width))

    def forward(self, x):
        return self.blocks(x)


class Forgetful(Regressor):
    """It shards `down` as `rowwise` does, but never sums the ranks' products. Every shape still fits."""

    parallel_plan = replace(
        Regressor.parallel_plan, tp={"blocks.*.up": columnwise(), "blocks.*.down": Style({"weight": S(1)})}
    )


def waves():
    inputs = torch.randn(256, 16, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "y": x.roll(1).sin() + x} for x in inputs]


def squared_error(outputs, batch):
    return lamella.Loss(total=F.mse_loss(outputs, batch["y"], reduction="sum"), weight=batch["y"].numel())


# The ranks are new processes, which import this file.
if __name__ == "__main__":
    for model in (Regressor, Forgetful):
        print(model.__name__, lamella.check(model, waves, squared_error, parallel="tp=2"), sep="\n", end="\n\n")

    with tempfile.TemporaryDirectory() as out:
        options = {"parallel": "tp=2", "steps": 40, "batch_size": 32, "lr": 1e-2, "quiet": True}
        record = lamella.Trainer(Regressor, waves, squared_error, out=out, **options).fit()
    print(f"After {record['step']} steps on two ranks, the loss is {record['loss']:.3f}.")
