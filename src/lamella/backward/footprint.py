"""What a model's forward pass keeps and computes, for the planner."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from lamella.backward.blocks import map_tensors, tensors_in
from lamella.backward.recompute.policy import Mode
from lamella.backward.recompute.replay import snapshot
from lamella.backward.recompute.selective import is_expensive


@dataclass(frozen=True)
class Footprint:
    """Of one block, or of all that lies outside the blocks, for one row of a batch. Sizes are in bytes."""

    kept: Mapping[Mode, float]
    working: float
    """Needed during the backward pass, on top of what is kept."""
    flops: float
    """Of the forward pass."""
    tileable: float = 0
    """The part of `kept["keep"]` and of `working` together that belongs to layers that can be tiled."""
    fixed: Mapping[Mode, float] = field(default_factory=dict)
    """Kept for each microbatch, whatever the number of its rows."""
    spared: float = 0
    """The part of `working` that a recomputed block does without."""
    unfused: Mapping[Mode, float] = field(default_factory=dict)
    """Kept as well, out of `working`, if tensor parallelism parts the layers of a fused kernel."""
    scratch: float = 0
    """Needed by the experts during either pass, whatever the number of rows."""

    def __add__(self, other: "Footprint") -> "Footprint":
        def add(first: Any, second: Any) -> Any:
            if not isinstance(first, Mapping):
                return first + second
            return {mode: first.get(mode, 0) + second.get(mode, 0) for mode in {**first, **second}}

        return Footprint(*map(add, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class ModelFootprint:
    blocks: Sequence[Footprint]
    outside: Footprint
    loss_bytes: float = 0
    """What the loss needs whatever the number of rows."""
    logit_bytes: float = 0
    """What it needs for each token of a chunk, which has at most `chunk_tokens`."""
    chunk_tokens: int = 0
    tileable: Sequence[str] = ()
    """The names of the layers that `tile` may be applied to."""
    tokens: int = 1
    """In a row."""
    output_bytes: float = 0
    """For one row's outputs and the loss on them, if these are whole on every rank that shares the row."""


def trace_footprint(model: nn.Module, blocks: Sequence[str], args: Any, kwargs: Any) -> ModelFootprint:
    """Follow a forward pass over one row on the meta device, which computes nothing and leaves the model as it is.

    It raises whatever the model raises if it needs its tensors' values.
    """
    args, kwargs = map_tensors(lambda tensor: tensor.to("meta"), (args, kwargs))
    held = [*model.named_parameters(), *model.named_buffers()]
    with _stand_ins(model) as stand_ins:
        tracer = _Tracer(resident=list(stand_ins.values()))
        for module in model.modules():
            # In training it refuses a single row. It keeps its input either way.
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        for name in blocks:
            block = model.get_submodule(name)
            block.register_forward_pre_hook(tracer.enter(name), with_kwargs=True)
            block.register_forward_hook(tracer.leave)
        with torch.enable_grad(), saved_tensors_hooks(tracer.save, lambda nothing: nothing), tracer:
            outputs = torch.func.functional_call(model, {name: stand_ins[id(t)] for name, t in held}, args, kwargs)
    # A loss of the usual kind makes a copy of the outputs, and a gradient for each of the two.
    outside = tracer.outside.footprint(more_working=3 * sum(tensor.nbytes for tensor in tensors_in(outputs)))
    return ModelFootprint([tracer.blocks.get(name, _Tally()).footprint() for name in blocks], outside)


@contextmanager
def _stand_ins(model: nn.Module) -> Iterator[dict[int, Tensor]]:
    """Give each module a copy of its attributes, so that what it caches or counts is dropped.

    Yields the tensors' stand-ins, by the `id` of each original.
    """
    modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
    held = [*model.parameters(), *model.buffers()]
    loose = [value for module in modules for value in vars(module).values() if isinstance(value, Tensor)]
    # A scalar on the host may be read, and goes with tensors on any device.
    tensors = {id(tensor): _on_meta(tensor) if tensor.ndim else tensor.detach().clone() for tensor in loose}
    tensors |= {id(tensor): _on_meta(tensor) for tensor in held}
    copies: dict[int, Any] = dict(tensors)
    with ExitStack() as stack:
        for module in modules:
            own = snapshot(vars(module), copies)
            # torch's hooks compute weights. A user's would be shown tensors without values.
            for hooks in (own["_forward_pre_hooks"], own["_forward_hooks"]):
                for key in [key for key, hook in hooks.items() if not _is_torchs(hook)]:
                    del hooks[key]
            stack.callback(object.__setattr__, module, "__dict__", vars(module))
            object.__setattr__(module, "__dict__", own)
        yield tensors


def _on_meta(tensor: Tensor) -> Tensor:
    empty = torch.empty_like(tensor, device="meta").requires_grad_(tensor.requires_grad)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _is_torchs(hook: Callable[..., Any]) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("torch.nn.")


@dataclass
class _Tally:
    inputs: int = 0
    saved: int = 0
    expensive: int = 0
    largest: int = 0
    flops: float = 0

    def footprint(self, more_working: int = 0) -> Footprint:
        keep = max(self.saved, self.inputs)
        kept: dict[Mode, float] = {"keep": keep, "selective": min(keep, self.inputs + self.expensive)}
        return Footprint(kept | {"recompute": self.inputs}, 2 * self.largest + more_working, self.flops)


@dataclass(eq=False)
class _Tracer(TorchDispatchMode):
    resident: list[Tensor]
    outside: _Tally = field(default_factory=_Tally)
    blocks: dict[str, _Tally] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__init__()
        self._current = self.outside
        # Holding the storages keeps their identities from being used again.
        self._saved = {id(storage := tensor.untyped_storage()): storage for tensor in self.resident}
        self._inputs = dict(self._saved)

    def enter(self, name: str) -> Callable[..., None]:
        def hook(module: nn.Module, args: Any, kwargs: Any) -> None:
            self._current = self.blocks.setdefault(name, _Tally())
            self._current.inputs += sum(_new_bytes(tensor, self._inputs) for tensor in tensors_in((args, kwargs)))

        return hook

    def leave(self, *ignored: Any) -> None:
        self._current = self.outside

    def save(self, tensor: Tensor) -> None:
        size = _new_bytes(tensor, self._saved)
        self._current.saved += size
        self._current.largest = max(self._current.largest, size)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if is_expensive(operator):
            self._current.expensive += sum(tensor.nbytes for tensor in tensors_in(result))
        if count := flop_registry.get(getattr(operator, "overloadpacket", None)):
            self._current.flops += count(*args, **kwargs or {}, out_val=result)
        return result


def _new_bytes(tensor: Tensor, seen: dict[int, Any]) -> int:
    storage = tensor.untyped_storage()
    if id(storage) in seen:
        return 0
    seen[id(storage)] = storage
    return storage.nbytes()
