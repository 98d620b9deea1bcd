"""Optimizers that train bfloat16 weights by stochastic rounding, and learning-rate schedules."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lamella.optim.groups import ParameterGroup
from lamella.optim.schedule import Phase, Schedule, preset

if TYPE_CHECKING:
    from lamella.optim.adamw import StochasticAdamW
    from lamella.optim.base import scaled_step
    from lamella.optim.factory import create_optimizer
    from lamella.optim.muon import StochasticMuon
    from lamella.optim.sgd import StochasticSGD

__all__ = [
    "ParameterGroup",
    "Phase",
    "Schedule",
    "StochasticAdamW",
    "StochasticMuon",
    "StochasticSGD",
    "create_optimizer",
    "preset",
    "scaled_step",
]

# Loaded on first use, so that reading a configuration does not wait for torch.
_MODULES = {
    "StochasticAdamW": "adamw",
    "StochasticMuon": "muon",
    "StochasticSGD": "sgd",
    "create_optimizer": "factory",
    "scaled_step": "base",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return value
