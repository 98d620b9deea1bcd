"""Files to batches: read, tokenize once, pack, and order."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lamella.data.options import DataOptions

if TYPE_CHECKING:
    from lamella.data.dataset import TokenRows
    from lamella.data.order import Order
    from lamella.data.preparation import prepare

__all__ = ["DataOptions", "Order", "TokenRows", "prepare"]

# The command line reads the options before it knows whether it needs torch.
_MODULES = {"Order": "order", "TokenRows": "dataset", "prepare": "preparation"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
