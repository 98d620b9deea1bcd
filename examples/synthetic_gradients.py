"""Synthetic gradients: the first block learns although no true gradient ever reaches it.

A small network predicts the block's gradient from its output and the labels. The block's backward pass runs at once,
before the rest of the model has seen the batch. The last layer is linear and the classes are not, so with the first
block frozen the model gets about half of them wrong.
"""

import torch
import torch.nn.functional as F
from torch import nn

from lamella.backward import Decoupled, Runtime, Synthetic


def sample(rows):
    """Four classes, each a parity of two signs."""
    x = torch.randn(rows, 8)
    return x, (x[:, 0] * x[:, 1] > 0) * 2 + (x[:, 2] * x[:, 3] > 0)


def accuracy(frozen=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 32), nn.GELU()), nn.Linear(32, 4))
    model[0].requires_grad_(not frozen)
    runtime = Runtime(model, torch.optim.Adam(model.parameters(), lr=1e-2), policy="keep", **options)
    for _ in range(400):
        x, y = sample(256)
        runtime.train_step(x, F.cross_entropy, y)
    x, y = sample(4096)
    return (model(x).argmax(1) == y).float().mean().item()


if __name__ == "__main__":
    torch.set_num_threads(1)  # the tensors are tiny
    synthetic = Synthetic(at="0", lr=1e-2, condition=lambda metadata: F.one_hot(metadata["targets"], 4))
    print(f"first block frozen:  {accuracy(frozen=True):.0%}")
    print(f"true gradients:      {accuracy():.0%}")
    print(f"synthetic gradients: {accuracy(passes=[synthetic], scheduler=Decoupled()):.0%}")
