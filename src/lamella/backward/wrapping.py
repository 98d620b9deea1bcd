"""`wrap`: policies, passes and compilation for the blocks of any model, inside an ordinary `loss.backward()`."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_map_only

from lamella.backward.blocks import find_blocks, has_forward, tensors_in
from lamella.backward.events import Events
from lamella.backward.passes.boundary import Boundary
from lamella.backward.passes.builtin import Pass, PassFunction, as_passes, patterns_of, runs_at
from lamella.backward.recompute.compiled import Compiler, Forward, tracing_errors
from lamella.backward.recompute.eager import ObservedWrites, RecomputedCall
from lamella.backward.recompute.policy import Policies, Policy, assign_policies, matching, resolve_device
from lamella.backward.recompute.store import BoundaryStore, SavedTensors
from lamella.errors import UserError, first_line
from lamella.kernels.backend import use_backend, wants_triton
from lamella.spmd import is_type_checking

PassState = dict[str, dict[str, dict[str, Tensor]]]  # boundary -> pass -> name -> tensor


class Handle:
    """What `wrap` returns: the `blocks` by name, their `policies`, `passes`, `store` and `events`.

    As a context manager it unwraps the blocks at the end.
    """

    def __init__(
        self, blocks: dict[str, nn.Module], policies: dict[str, Policy], passes: list[Pass], store: BoundaryStore
    ) -> None:
        self.blocks, self.policies, self.passes, self.store = blocks, policies, passes, store
        self.events = Events()
        #: Copied into each `AdjointState` as it stood during the forward pass.
        self.metadata: dict[str, Any] = {}
        #: What the loss is multiplied by before backward, as a number or a 0-dim tensor. Passes see it divided out.
        self.loss_scale: Any = 1.0

    def _keyed_passes(self) -> dict[str, Pass]:
        return {f"{index}.{each.name}": each for index, each in enumerate(self.passes)}

    def _owns(self, boundary: str) -> bool:
        return boundary.partition(":")[0] in self.blocks

    def state_dict(self) -> PassState:
        """A copy of the passes' state at this model's boundaries. Those of pipeline stages merge with `|`."""
        state: PassState = {}
        for key, each in self._keyed_passes().items():
            for boundary, tensors in each.state.items():
                if tensors and self._owns(boundary):
                    state.setdefault(boundary, {})[key] = _copy(tensors)
        return state

    def load_state_dict(self, state: PassState) -> None:
        """Take the state of this model's boundaries, and leave that of other stages."""
        passes = self._keyed_passes()
        own = {boundary: saved for boundary, saved in state.items() if self._owns(boundary)}
        if unknown := {key for saved in own.values() for key in saved} - set(passes):
            raise UserError(
                f"The saved state is of the passes {sorted(unknown)}, but this run has {list(passes)}. "
                "Resume with the same passes in the same order."
            )
        for key, each in passes.items():
            for boundary in list(filter(self._owns, each.state)):
                del each.state[boundary]
            for boundary, saved in own.items():
                if key in saved:
                    each.state[boundary] = _copy(saved[key])

    def remove(self) -> None:
        """Give the blocks their own `forward` back."""
        for block in self.blocks.values():
            runner = vars(block).get("forward")
            if isinstance(runner, _Runner) and runner.handle is self:
                del block.forward
                if runner.replaced is not None:
                    block.forward = runner.replaced

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _copy(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value.clone() if isinstance(value, Tensor) else deepcopy(value) for name, value in state.items()}


def wrap(
    model: nn.Module,
    policy: Policies = "recompute",
    *,
    blocks: Iterable[str | nn.Module] | None = None,
    all_blocks: Sequence[str] | None = None,
    passes: Iterable[Pass | PassFunction] = (),
    compile: bool | Mapping[str, Any] = False,
    store: BoundaryStore | None = None,
) -> Handle:
    """Take over the `forward` of the model's blocks, in place. Parameters, hooks and `state_dict` stay as they are.

    `policy` is one for all blocks, a list with one each, or a mapping from names or globs. `blocks` (names, globs or
    modules) overrides `find_blocks`. If `model` is a pipeline stage, `all_blocks` names the whole model's blocks, to
    which `policy` and the passes then refer. `compile` is True or options for `torch.compile`. Wrap before FSDP.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"wrap takes an nn.Module, not {type(model).__name__}; put a list in an nn.ModuleList.")
    chosen = _choose_blocks(model, blocks, all_blocks)
    names = list(chosen if all_blocks is None else all_blocks)
    ordered = as_passes(passes)
    if not names and (ordered or compile or policy not in ("keep", Policy())):
        raise UserError(f"Found no repeated blocks in {type(model).__name__}; name them with blocks=[...].")
    for pattern in chain.from_iterable(map(patterns_of, ordered)):
        matching(pattern, names)
    policies = assign_policies(policy, names)
    handle = Handle(chosen, {name: policies[name] for name in chosen}, ordered, store or BoundaryStore())
    compiler = Compiler(compile) if isinstance(compile, Mapping) else Compiler({}) if compile else None
    # All checks run before the first block changes.
    runners = [_Runner(handle, name, names.index(name), compiler) for name in chosen]
    for runner in runners:
        if runner.device is not None:
            runner.block.to(runner.device)
        runner.block.forward = runner
    return handle


def _choose_blocks(
    model: nn.Module, blocks: Iterable[str | nn.Module] | None, all_blocks: Sequence[str] | None
) -> dict[str, nn.Module]:
    modules = dict(model.named_modules())
    if blocks is None:
        return find_blocks(model) if all_blocks is None else {n: modules[n] for n in all_blocks if n in modules}
    names = {module: name for name, module in modules.items()}
    chosen: dict[str, nn.Module] = {}
    for block in [blocks] if isinstance(blocks, str) else blocks:
        if isinstance(block, str):  # `layers.*` means the layers, not their parts too
            found = [name for name in matching(block, list(modules)) if name.count(".") == block.count(".")]
        else:
            found = [names[block]] if block in names else []
        if not found:
            raise UserError(f"The block {block!r} is not part of the model; give its modules or their full names.")
        chosen |= {name: modules[name] for name in found}
    for name, module in chosen.items():
        if not has_forward(module):
            raise UserError(
                f"{name!r} is a {type(module).__name__}, which is never called; name its parts: '{name}.*'."
            )
    return chosen


def _call_bound(forward: Callable[..., Any], block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


class _Runner:
    """Stands in for one block's `forward`."""

    def __init__(self, handle: Handle, name: str, position: int, compiler: Compiler | None) -> None:
        self.handle, self.name, self.position, self.compiler = handle, name, position, compiler
        self.block, self.policy = handle.blocks[name], handle.policies[name]
        self.replaced = vars(self.block).get("forward")
        if isinstance(self.replaced, _Runner):
            raise UserError(f"Block {name!r} is wrapped already; call remove() on the first handle.")
        self.eager: Forward = type(self.block).forward if self.replaced is None else partial(_call_bound, self.replaced)
        self.module_types = tuple(type(module) for module in self.block.modules())
        self.shapes = str([each.shape for each in self.block.parameters() if not nn.parameter.is_lazy(each)])
        self.passes = [each for each in handle.passes if runs_at(each, name)]
        self.device = resolve_device(self.policy.device)
        if self.policy.kernels == "triton":
            device = self.device or next((parameter.device for parameter in self.block.parameters()), "meta")
            with use_backend("triton"):
                wants_triton(torch.empty(0, device=device))
        if compiler is not None:  # now, and not inside the trace of a model that is compiled whole
            compiler.get(self.eager, "keep", self.shapes)
        self.is_plain = self.policy == Policy() and not self.passes
        # By which of the modules are in training mode.
        self.writes: defaultdict[tuple[bool, ...], ObservedWrites] = defaultdict(ObservedWrites)

    @property
    def plain(self) -> Forward:
        """The forward pass that keeps everything. The type checker cannot see into compiled code."""
        return (
            self.eager
            if self.compiler is None or is_type_checking()
            else self.compiler.get(self.eager, "keep", self.shapes)
        )

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For `inspect.signature`."""
        return self.replaced or partial(self.eager, self.block)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_plain and not self.handle.events:
            return self.plain(self.block, *args, **kwargs)
        return self._place(args, kwargs)

    @torch._disable_dynamo
    def _place(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with use_backend(self.policy.kernels) if self.policy.kernels else nullcontext():
            if self.device is None:
                return self._observe(args, kwargs)
            home = next((tensor.device for tensor in tensors_in(args, kwargs)), self.device)
            outputs = self._observe(*tree_map_only(Tensor, lambda tensor: tensor.to(self.device), (args, kwargs)))
            return tree_map_only(Tensor, lambda tensor: tensor.to(home), outputs)

    def _observe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        handle, outputs = self.handle, None
        handle.events.emit("forward_start", self.name)
        try:
            if not torch.is_grad_enabled():
                outputs = self.plain(self.block, *args, **kwargs)
            elif self.passes or handle.events:
                boundary = Boundary(self.name, self.passes, handle.events, handle.metadata, handle.loss_scale)
                boundary.watch(tensors_in(args, kwargs))
                outputs = boundary.attach(self._run(args, kwargs))
            else:
                outputs = self._run(args, kwargs)
            return outputs
        finally:
            if handle.events:
                handle.events.emit("forward_end", self.name, outputs=tensors_in(outputs))

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mode = self.policy.mode
        if mode == "keep":
            return self._run_whole(self.plain, args, kwargs)
        if self.compiler is not None and self.module_types not in self.compiler.untraceable and not is_type_checking():
            try:
                return self._run_whole(self.compiler.get(self.eager, mode, self.shapes), args, kwargs)
            except tracing_errors() as error:
                self.compiler.untraceable.add(self.module_types)
                how = "uncompiled" if mode == "selective" else "compiled in pieces"
                reason = first_line(error)
                message = f"{type(self.block).__name__} cannot be traced as one graph, so it runs {how}: {reason}"
                warnings.warn(message, stacklevel=1)
        # The recording of a selective block cannot see into compiled code.
        forward = self.eager if mode == "selective" else self.plain
        writes = self.writes[tuple(module.training for module in self.block.modules())]
        return RecomputedCall(self.block, forward, self._saved(), writes).run(args, kwargs)

    def _run_whole(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run code that decides for itself what to save, and store that."""
        if not (self.policy.offload or self.policy.dtype):
            return forward(self.block, *args, **kwargs)
        saved = self._saved()
        inputs = [(tensor, tensor.requires_grad) for tensor in tensors_in(args, kwargs)]
        saved.declare(inputs, chain(self.block.parameters(), self.block.buffers()))
        with saved_tensors_hooks(saved.put, lambda stored: stored.get()):
            return forward(self.block, *args, **kwargs)

    def _saved(self) -> SavedTensors:
        return SavedTensors(self.handle.store, self.handle.events, self.name, self.position, self.policy)
