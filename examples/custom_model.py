"""A model that is no transformer trains, resumes, and goes on sharded over two ranks."""

import torch
import torch.nn.functional as F
from torch import nn

import lamella


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift = nn.Linear(2, 64)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(4))
        self.out = nn.Linear(64, 1)

    def forward(self, x):
        x = self.lift(x)
        for layer in self.layers:
            x = x + layer(x)
        return self.out(x).squeeze(-1)


def points():
    xs = torch.randn(512, 2, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "y": x[0].sin() * x[1]} for x in xs]


def loss(outputs, batch):
    return lamella.Loss(total=F.mse_loss(outputs, batch["y"], reduction="sum"), weight=len(batch["y"]))


if __name__ == "__main__":
    run = {"out": "runs/regressor", "batch_size": 64, "lr": 3e-3, "schedule": "constant"}
    print(lamella.Trainer(Regressor, points, loss, steps=20, **run).fit()["loss"])
    # The folder holds a checkpoint, so this goes on from step 20.
    print(lamella.Trainer(Regressor, points, loss, steps=40, parallel="fsdp=2", **run).fit()["loss"])
