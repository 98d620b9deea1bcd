"""Restores what a job changes of its caller's state: random generators, and a model given as a module."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn

from lamella.models.modes import borrowed_modes
from lamella.models.parts.experts import RoutedExperts


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Restore the global generators, which a job seeds, or the caller would draw the same numbers after every job."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        else:  # Reading their state would start CUDA. Until it starts, they have only a seed.
            stack.callback(torch.cuda.manual_seed_all, torch.initial_seed())
        yield


@contextmanager
def borrowed_model(model: nn.Module) -> Iterator[None]:
    """Afterwards the model has its modes and gradients back, and its tensors in their own dtype and place."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(object.__setattr__, module, "__class__", type(module))  # fp8 changes it
            if isinstance(module, RoutedExperts):
                stack.callback(setattr, module, "formats", module.formats)
            for key, buffer in module._buffers.items():
                stack.callback(module._buffers.__setitem__, key, buffer)
        for parameter in model.parameters():
            if not nn.parameter.is_lazy(parameter):
                stack.callback(setattr, parameter, "grad", parameter.grad)
                stack.callback(setattr, parameter, "data", parameter.data)
                parameter.grad = None
        with borrowed_modes([model]):
            yield
