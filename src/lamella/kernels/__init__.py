"""Triton kernels, each with the PyTorch reference that a CPU uses."""

from lamella.kernels.backend import use_backend
from lamella.kernels.causal_attention import attention
from lamella.kernels.gated import silu_mul, swiglu
from lamella.kernels.loss import linear_cross_entropy, linear_log_probs
from lamella.kernels.rope import split_rope

__all__ = ["attention", "linear_cross_entropy", "linear_log_probs", "silu_mul", "split_rope", "swiglu", "use_backend"]
