"""Triton kernels, each with the PyTorch reference that a CPU uses."""

from lamella.kernels.backend import use_backend
from lamella.kernels.causal_attention import attention
from lamella.kernels.fp8 import fp8_linear
from lamella.kernels.gated import silu_mul, swiglu
from lamella.kernels.loss import linear_cross_entropy, linear_log_probs
from lamella.kernels.mlp import gated_mlp
from lamella.kernels.norm import sum_of_squares
from lamella.kernels.rope import split_rope
from lamella.kernels.stochastic import copy_stochastic_

__all__ = [
    "attention",
    "copy_stochastic_",
    "fp8_linear",
    "gated_mlp",
    "linear_cross_entropy",
    "linear_log_probs",
    "silu_mul",
    "split_rope",
    "sum_of_squares",
    "swiglu",
    "use_backend",
]
