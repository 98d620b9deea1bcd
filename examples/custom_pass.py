"""A pass of your own: how much of the gradient between blocks does learning need?

`LowRank` keeps only the gradient's main directions, as a slow link between pipeline stages might, and reports how
much that loses. It runs inside an ordinary training loop.
"""

import torch
import torch.nn.functional as F
from torch import nn

from lamella.backward import AdjointState, Pass, compare_gradients, wrap


class LowRank(Pass):
    # Both are the defaults. The directions are found from all the rows at hand, so they depend on the microbatch.
    linear = False
    microbatching = "per_microbatch"

    def __init__(self, rank, at=None):
        super().__init__(at=at)
        self.rank = rank

    def __call__(self, adjoint: AdjointState):
        rows = adjoint.tensor.flatten(0, -2)
        state = self.state[adjoint.boundary]  # tensors in here are checkpointed
        basis = state.get("basis", torch.eye(rows.shape[1], self.rank)).to(rows)
        state["basis"] = basis = torch.linalg.qr(rows.T @ (rows @ basis)).Q  # one power iteration a step
        kept = (rows @ basis @ basis.T).view_as(adjoint.tensor)
        state["kept"] = (kept.norm() / adjoint.norm()) ** 2
        return kept

    def report(self):
        return {f"{boundary}/kept": float(state["kept"]) for boundary, state in self.state.items()}


def make_model():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(3)]
    return nn.Sequential(*blocks, nn.Linear(32, 8))


def loss_of(model):
    x = torch.randn(128, 32)
    return F.cross_entropy(model(x), x[:, :8].argmax(1))


def train(passes):
    model = make_model()
    wrap(model, "recompute", passes=passes)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(120):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss_of(model).item()


if __name__ == "__main__":
    torch.set_num_threads(1)  # the tensors are tiny
    print("At full rank the pass should do nothing.", compare_gradients(make_model(), loss_of, passes=[LowRank(32)]))
    print(f"whole gradient: loss {train([]):.2f}")
    for rank in (8, 1):
        low_rank = LowRank(rank, at="[012]")
        print(f"rank {rank} of 32:   loss {train([low_rank]):.2f}, {low_rank.report()['0/kept']:.0%} kept at block 0")
