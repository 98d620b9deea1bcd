"""Files to batches: read, tokenize once, pack, and order."""

from typing import TYPE_CHECKING

from lamella.lazy import lazy_exports

if TYPE_CHECKING:
    from lamella.data.dataset import TokenRows
    from lamella.data.options import DataOptions
    from lamella.data.order import Order
    from lamella.data.preparation import prepare

__all__ = ["DataOptions", "Order", "TokenRows", "prepare"]
__getattr__, __dir__ = lazy_exports(
    __name__, dataset=("TokenRows",), options=("DataOptions",), order=("Order",), preparation=("prepare",)
)
