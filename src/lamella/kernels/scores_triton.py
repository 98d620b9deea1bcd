# mypy: allow-untyped-defs
"""What logits and attention scores go through before a softmax: a bias, a scale, the soft cap, and base 2."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def tanh(x):
    """Within 2e-7. The hardware's own is only within 5e-4, which a cap of 50 would turn into 2.5% of a probability."""
    return 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)


@triton.jit
def scale_and_cap(x, scale, soft_cap):
    """`soft_cap * tanh(scale * x / soft_cap)`, and its derivative. Either step may be None, but a cap needs a scale."""
    slope = 1.0
    if soft_cap is not None:
        squashed = tanh(x * (scale / soft_cap))
        x, slope = squashed * soft_cap, scale - scale * squashed * squashed
    elif scale is not None:
        x, slope = x * scale, scale
    return x, slope


@triton.jit
def logits_of(x, column, transform, VOCAB: tl.constexpr):
    """From the head's matmul: the logits in fp32, and their derivative by it."""
    bias, scale, soft_cap = transform
    x = x.to(tl.float32)
    if bias is not None:
        x += tl.load(bias + column, column < VOCAB, 0.0).to(tl.float32)
    return scale_and_cap(x, scale, soft_cap)
