"""A block's RMS norms on Lamella's kernels. Inductor's backward pass is slower, and an eager norm is ten launches.

A norm is not a part: it is planned and sharded as before, and only its forward pass changes, on a GPU.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily

from lamella.kernels.backend import wants_triton
from lamella.kernels.decoding.norm import add_and_norm
from lamella.kernels.residual_norm import MAX_WIDTH, Norm, plain_norm
from lamella.models.swaps.base import mixed_class

# A narrower block is so quick that the time to launch more kernels counts for more.
MIN_WIDTH = 1024


class SwappedNorm(nn.Module):
    weight: Tensor
    gain_offset: float
    """The gain is `weight + gain_offset`."""
    norm_eps: float
    fuses_backward: bool
    _is_decoding = False

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or x.dtype != self.weight.dtype or x.numel() == 0 or not wants_triton(x):
            return super().forward(x, *args, **kwargs)
        if self._is_decoding:
            return add_and_norm(x, None, self.weight, self.norm_eps, self.gain_offset)[1]
        # Without the weight's gradient Inductor's kernel is fast, and it also adds the residual stream's gradient.
        if self.fuses_backward and self.weight.requires_grad:
            return Norm.apply(x, self.weight, self.norm_eps, self.gain_offset)
        return super().forward(x)

    @contextmanager
    def decoding(self, *unused: Any) -> Iterator[None]:
        self._is_decoding = True
        try:
            yield
        finally:
            del self._is_decoding


def swap_norms(block: Any) -> None:
    for module in block.modules():
        eps = getattr(module, "eps", None) or getattr(module, "variance_epsilon", None)
        if eps and _has_one_weight(module) and (offset := _gain_offset(module, eps)) is not None:
            module.__class__ = mixed_class(SwappedNorm, module.__class__)
            fuses_backward = len(module.weight) >= MIN_WIDTH and module in block.children()
            vars(module).update(gain_offset=offset, norm_eps=eps, fuses_backward=fuses_backward)


def _has_one_weight(module: Any) -> bool:
    if isinstance(module, SwappedNorm) or list(module.state_dict()) != ["weight"]:
        return False
    return module.weight.ndim == 1 and len(module.weight) <= MAX_WIDTH


def _gain_offset(module: Any, eps: float) -> float | None:
    """0 or 1, by trying the module's own code on rows from far below `eps` to far above; None if it is no RMS norm."""
    with unset_fake_temporarily(), torch.no_grad():
        noise = torch.randn(5, len(module.weight), generator=torch.Generator().manual_seed(0), device="cpu")
        weight, x = noise[0], noise[None, 1:] * noise.new_tensor([1e-5, 1e-3, 1, 1e4])[:, None]
        stand_in = copy.copy(module)
        stand_in._parameters, stand_in.training = {"weight": weight}, True
        try:
            expected = type(module).forward(stand_in, x)
            agrees = [torch.allclose(plain_norm(x, weight, eps, each), expected, 1e-5, 1e-8) for each in (0, 1)]
        except Exception:  # It takes other arguments, or returns something else.
            return None
    return float(agrees.index(True)) if any(agrees) else None
