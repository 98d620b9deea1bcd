"""Small runs for the tests of resuming and of faults."""

import torch
import torch.nn.functional as F
from torch import nn

import lamella
from lamella.state import read_weights
from tests.support.tiny import chat_rows, read_jsonl, tiny_model, write_jsonl

ROWS = 13  # With 5 to a batch, an epoch is two full batches and a short one.


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))


def noisy_network():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))


def points(count=ROWS):
    xs = torch.randn(count, 3, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "y": x.sum(0, keepdim=True), "row": torch.tensor(row)} for row, x in enumerate(xs)]


class Regression(lamella.Task):
    """Its loss depends on its own state, which a resumed run must therefore get back."""

    def __init__(self, growth=0.0):
        self.scale, self.growth = 1.0, growth

    def loss(self, outputs, batch, state):
        self.scale += self.growth
        return lamella.Loss(self.scale * F.mse_loss(outputs.to(batch["y"]), batch["y"], reduction="sum"), len(outputs))

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


def regression(out, **changes):
    options = {"model": noisy_network, "data": points(), "task": Regression(0.1), "steps": 8, "batch_size": 5}
    return lamella.Trainer(out=out, **options | {"save_every": 1, "lr": 0.01, "device": "cpu", "quiet": True} | changes)


def chat_files(folder, **shape):
    """The model and the data of `chat`."""
    tiny_model(folder / "base", tie_word_embeddings=True, **shape)
    write_jsonl(folder / "chats.jsonl", chat_rows(24))
    return folder


def chat(files, out, **changes):
    options = {"model": str(files / "base"), "data": str(files / "chats.jsonl"), "steps": 6, "batch_size": 4}
    options |= {"seq_len": 96, "save_every": 1, "lr": 0.003, "device": "cpu", "quiet": True}
    return lamella.Trainer(out=out, **options | changes)


def abandon_after(trainer, step):
    """Stop when the checkpoint of `step` is saved and the next step has run, to be lost."""
    steps = trainer.steps()
    while next(steps) <= step:
        pass
    steps.close()


def trajectory(out):
    return [[line[key] for key in ("step", "loss", "grad_norm", "lr")] for line in read_jsonl(out / "metrics.jsonl")]


def assert_same_run(out, expected, tolerance=0.0):
    """By default, bit for bit."""
    torch.testing.assert_close(trajectory(out), trajectory(expected), rtol=tolerance, atol=0)
    weights = (dict(read_weights(at / "model")) for at in (out, expected))
    torch.testing.assert_close(*weights, rtol=tolerance, atol=tolerance)
