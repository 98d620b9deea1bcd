"""The functions of `grouped_triton.py`, on the matmul for Hopper."""

import torch
from torch import Tensor

from lamella.kernels.linear.matmul_gluon import matmul, outer
from lamella.kernels.mlp import swiglu_gluon

__all__ = ["down_gradient", "gate_up", "matmul", "outer"]


def gate_up(
    x: Tensor, weight: Tensor, scales: Tensor, ends: Tensor, owners: Tensor, halves: bool
) -> tuple[Tensor, Tensor]:
    pairs, activation = x.new_empty(len(x), weight.shape[1]), x.new_empty(len(x), weight.shape[1] // 2)
    swiglu_gluon.gate_up(x, weight, pairs, activation, groups=(ends, owners), scales=scales, halves=halves)
    return pairs, activation


def down_gradient(
    grad: Tensor, weight: Tensor, pairs: Tensor, scales: Tensor, ends: Tensor, owners: Tensor, halves: bool
) -> tuple[Tensor, Tensor | None]:
    grad_pairs = torch.empty_like(pairs)
    return grad_pairs, swiglu_gluon.down_gradient(
        grad, weight, pairs, grad_pairs, None, groups=(ends, owners), scales=scales, halves=halves
    )
