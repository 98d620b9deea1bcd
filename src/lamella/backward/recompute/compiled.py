"""Recompute in a compiled block. It sits inside the graph, where the compiler fuses it and drops what is not needed.

That is why it is not `eager.py`'s replay around compiled code, which would repeat the block's last matmul too.
"""

import logging
from collections.abc import Callable, Hashable, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lamella.backward.recompute.policy import SAVED_OPERATORS, Mode, is_expensive

Forward = Callable[..., Any]  # called with the block, then its arguments

# PyTorch warns of in-place operators in every selective region, though its compiler has removed them by then.
logging.getLogger("torch._higher_order_ops.wrap").addFilter(
    lambda record: "context_fn is passed" not in str(record.msg)
)


def _choose(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if is_expensive(operator) else CheckpointPolicy.PREFER_RECOMPUTE


def _selective_contexts() -> Any:
    return create_selective_checkpoint_contexts(_choose)


def _recompute_contexts() -> Any:
    """A plain checkpoint does not mark the operators inside autograd Functions, whose results would then be kept."""
    return create_selective_checkpoint_contexts(lambda *call, **named: CheckpointPolicy.PREFER_RECOMPUTE)


# Without these, PyTorch leaves the graph out of its on-disk cache.
_selective_contexts.cache_hash = str(SAVED_OPERATORS)  # type: ignore[attr-defined]
_recompute_contexts.cache_hash = "recompute"  # type: ignore[attr-defined]


class Compiler:
    """Compiles each forward function once per mode. The block is an argument, so like blocks share a graph."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {"dynamic": False, **options}
        self._compiled: dict[tuple[Forward, Mode, Hashable], Forward] = {}
        #: The module types of blocks that could not be traced whole, so that similar blocks are not tried.
        self.untraceable: set[tuple[type, ...]] = set()

    def __getstate__(self) -> dict[str, Any]:
        """Compiled functions cannot be pickled. A copy makes its own."""
        return vars(self) | {"_compiled": {}}

    def get(self, forward: Forward, mode: Mode, kind: Hashable) -> Forward:
        """Each `kind` of block has its own allowance of graphs, which a model of many kinds would otherwise use up."""
        if (key := (forward, mode, kind)) not in self._compiled:
            # Past a graph break PyTorch would fall back on its own eager checkpoint, which updates buffers twice.
            options = self._options if mode == "keep" else self._options | {"fullgraph": True}
            self._compiled[key] = torch.compile(_entry_point(forward, mode), **_with_fusion(options))
        return self._compiled[key]


def _with_fusion(options: dict[str, Any]) -> dict[str, Any]:
    """Only Inductor takes the pass, and PyTorch refuses options beside a `mode`."""
    from lamella.kernels.fusion import INDUCTOR_OPTIONS

    if options.get("backend", "inductor") != "inductor" or options.get("mode"):
        return options
    return options | {"options": INDUCTOR_OPTIONS | (options.get("options") or {})}


def _entry_point(forward: Forward, mode: Mode) -> Forward:
    contexts = {"selective": _selective_contexts, "recompute": _recompute_contexts}.get(mode)

    def function(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if contexts is None:
            return forward(block, *args, **kwargs)
        return checkpoint(lambda: forward(block, *args, **kwargs), use_reentrant=False, context_fn=contexts)

    # The compiler allows a few graphs per code object. A copy keeps other models from using up this one's share.
    return FunctionType(function.__code__.replace(), function.__globals__, mode, None, function.__closure__)


def tracing_errors() -> tuple[type[Exception], ...]:
    """The errors by which the compiler declines a block. They come before any of the block has run."""
    from torch._dynamo import exc

    return exc.Unsupported, exc.UserError, exc.UncapturedHigherOrderOpError, exc.FailOnRecompileLimitHit
