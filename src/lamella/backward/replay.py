"""Everything besides its inputs that a block's forward pass depends on."""

import copy
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lamella.kernels.backend import current_backend, use_backend

# BatchNorm writes its statistics without telling autograd, so buffers up to this size are copied on every call.
_SMALL_BUFFER = 1 << 16
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class RandomState:
    """The state of the host's generator and of the given devices'."""

    def __init__(self, devices: Collection[torch.device]) -> None:
        self._host = torch.get_rng_state()
        self._devices = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


class Conditions:
    """Random state, autocast, kernel choice and the block's own buffers and attributes, as a call found them."""

    def __init__(self, block: nn.Module, inputs: list[Tensor], large_buffers: Collection[str] | None) -> None:
        """Of the large buffers, copy those that `large_buffers` names, or all if it is None."""
        self.parameters: list[Tensor] = []
        self._buffers: dict[str, tuple[Tensor, int]] = {}
        self._uncopied: set[str] = set()
        self._attributes: list[tuple[nn.Module, dict[str, Any]]] = []
        for prefix, module in block.named_modules():
            self.parameters += [parameter for parameter in module._parameters.values() if parameter is not None]
            buffers = dict(module._buffers)
            for key, buffer in buffers.items():
                if buffer is None or buffer.is_inference():
                    continue
                name = f"{prefix}.{key}"
                self._buffers[name] = buffer, buffer._version
                if buffer.numel() <= _SMALL_BUFFER or large_buffers is None or name in large_buffers:
                    buffers[key] = buffer.clone()
                else:
                    self._uncopied.add(name)
            own = {key: _as_it_stands(vars(module)[key]) for key in vars(module).keys() - _MODULE_INTERNALS}
            self._attributes.append((module, vars(module) | own | {"_buffers": buffers}))

        devices = {tensor.device for tensor in (*inputs, *self.parameters)}
        self.devices = {device for device in devices if device.type not in ("cpu", "meta")}
        self._random = RandomState(self.devices)
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(device.type for device in self.devices)}
        }
        self._backend = current_backend()

    def written_buffers(self) -> set[str]:
        return {name for name, (buffer, version) in self._buffers.items() if buffer._version != version}

    def is_intact(self) -> bool:
        return not self._uncopied & self.written_buffers()

    @contextmanager
    def replay(self) -> Iterator[None]:
        """Bring the conditions back. Whatever the block writes to itself meanwhile lands in the copy and is dropped."""
        with ExitStack() as stack:
            stack.callback(RandomState(self.devices).restore)
            self._random.restore()
            for kind, (dtype, enabled) in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            stack.enter_context(use_backend(self._backend))
            for module, attributes in self._attributes:
                stack.callback(object.__setattr__, module, "__dict__", vars(module))
                object.__setattr__(module, "__dict__", attributes)
            yield


def _as_it_stands(attribute: Any) -> Any:
    if isinstance(attribute, Tensor) and attribute.grad_fn is not None:
        # Left by the last call, like a side loss. Its graph would keep every earlier call alive in turn.
        return attribute.detach().requires_grad_()
    return attribute.copy() if type(attribute) in (list, dict, set) else attribute


def snapshot(value: Any, copies: dict[int, Any]) -> Any:
    """Copy an argument's containers and objects but not its tensors.

    A block may append to an argument, as transformers' layers do to their key-value cache. The rebuild must find it
    as the first call did, and leave the real one alone.
    """
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is tuple:
        return tuple(snapshot(item, copies) for item in value)
    shared = callable(value) or isinstance(value, Tensor | Enum | ModuleType)
    if shared or not (isinstance(value, list | dict | set) or hasattr(value, "__dict__")):
        return value
    try:
        twin = copies[id(value)] = copy.copy(value)
    except TypeError:  # a handle on something outside Python, such as a file or a process group
        return value
    if isinstance(twin, list):
        twin[:] = [snapshot(item, copies) for item in twin]
    elif isinstance(twin, dict):
        for key, item in list(twin.items()):
            twin[key] = snapshot(item, copies)
    elif twin is not value and hasattr(twin, "__dict__"):
        vars(twin).update({key: snapshot(item, copies) for key, item in vars(twin).items()})
    return twin
