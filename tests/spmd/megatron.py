"""A block with sequence-parallel attention and a tensor-parallel MLP. The tests plant bugs in copies of this text."""

import torch
import torch.nn.functional as F
from torch import nn

from lamella import spmd
from lamella.spmd import I, P, R, S

WIDTH, HEAD_DIM = 16, 4
TYPES = {
    "attention_norm.weight": R,
    "qkv.weight": S(0),
    "out.weight": S(1),
    "out_bias": R,
    "mlp_norm.weight": I,
    "up.weight": S(0),
    "down.weight": S(1),
    "down_bias": I,
}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.out_bias, self.down_bias = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.randn(WIDTH))

    def attend(self, h):
        q, k, v = self.qkv(h).unflatten(-1, (-1, 3, HEAD_DIM)).transpose(1, 2).unbind(3)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    def forward(self, x):
        x = x + self.out(self.attend(self.attention_norm(x))) + self.out_bias
        return x + self.down(F.gelu(self.up(self.mlp_norm(x)))) + self.down_bias


class Parallel(Plain):
    def __init__(self, whole, tp):
        super().__init__()
        self.tp = tp
        for name, parameter in self.named_parameters():
            values, type_ = whole.get_parameter(name).detach(), TYPES[name]
            own = values.chunk(tp.size(), type_.dim)[tp.rank()] if isinstance(type_, S) else values
            parameter.data = own.clone()

    def forward(self, x):
        tp = self.tp
        h = spmd.all_gather(self.attention_norm(x), tp, src=S(1), dst=R)
        partial = self.out(self.attend(h))
        attended = spmd.reduce_scatter(partial, tp, src=P, dst=S(1))
        x = x + attended + self.out_bias
        x = spmd.all_gather(x, tp, src=S(1), dst=I)
        h = spmd.convert(self.mlp_norm(x), tp, src=I, dst=R)
        hidden = F.gelu(self.up(h))
        y = self.down(hidden)
        y = spmd.all_reduce(y, tp, src=P, dst=I)
        return x + y + self.down_bias


def train_step(block, x):
    optimizer = torch.optim.SGD(block.named_parameters(), lr=0.1)
    loss = block(x).square().mean()
    loss.backward()
    spmd.all_reduce(block.attention_norm.weight.grad, block.tp, src=P, dst=R, inplace=True)
    spmd.all_reduce(block.out_bias.grad, block.tp, src=P, dst=R, inplace=True)
    optimizer.step()
