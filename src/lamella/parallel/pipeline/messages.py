"""What passes between pipeline stages: any picklable value with tensors in it, of any shapes."""

import io
import pickle
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lamella.errors import UserError
from lamella.parallel.mesh import Mesh, uses_nccl

# A send holds on to its tensors until it has been waited for.
_OPEN_SENDS = 3


@dataclass
class Message:
    structure: bytes
    """The value, pickled with an index in place of each tensor."""
    tensors: list[Tensor]
    differentiable: list[bool]
    """Which of the tensors required a gradient where they came from."""
    works: list[Any] = field(default_factory=list)

    def wait(self) -> None:
        while self.works:
            self.works.pop().wait()


def pack(value: Any) -> Message:
    """Pickle finds the tensors also inside dataclasses and other objects that a pytree takes for leaves."""
    indices: dict[Tensor, int] = {}

    def index_of(obj: Any) -> int | None:
        return indices.setdefault(obj, len(indices)) if isinstance(obj, Tensor) else None

    buffer = io.BytesIO()
    pickler: Any = pickle.Pickler(buffer)
    pickler.persistent_id = index_of
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"What a pipeline stage returns goes to another rank, so it must be picklable: {error}. Return tensors "
            "and plain data, in tuples, dicts or dataclasses."
        ) from None
    return Message(buffer.getvalue(), list(indices), [tensor.requires_grad for tensor in indices])


def unpack(structure: bytes, tensors: Sequence[Tensor]) -> Any:
    unpickler: Any = pickle.Unpickler(io.BytesIO(structure))
    unpickler.persistent_load = tensors.__getitem__
    return unpickler.load()


class StageChannel:
    """Carries messages between positions along pp. Both ends must send and receive them in the same order.

    A header with the shapes goes ahead over the host's group, so reading it never waits for a GPU.
    """

    def __init__(self, mesh: Mesh) -> None:
        group = mesh.group("pp")
        self._mesh = mesh
        self._ranks = [] if group is None else dist.get_process_group_ranks(group)
        # gloo sends only from host memory.
        self._gpu_group = group if group is not None and uses_nccl(group) else None
        self._sends: deque[Message] = deque()

    def send(self, message: Message, to: int) -> None:
        kinds = [(tuple(tensor.shape), tensor.dtype, tensor.is_cpu) for tensor in message.tensors]
        header = bytearray(pickle.dumps((message.structure, message.differentiable, kinds)))
        parts = [torch.tensor([len(header)], device="cpu"), torch.frombuffer(header, dtype=torch.uint8)]
        parts += [(t if self._gpu_group else t.cpu()).contiguous() for t in message.tensors if t.numel()]
        works = [dist.isend(part, self._ranks[to], self._group(part)) for part in parts]
        self._sends.append(Message(b"", parts, [], works))
        if len(self._sends) > _OPEN_SENDS:
            self._sends.popleft().wait()

    def receive(self, source: int) -> Message:
        """Read a header and start receiving its tensors, which the message can wait for."""
        peer, length = self._ranks[source], torch.zeros(1, dtype=torch.int64, device="cpu")
        dist.recv(length, peer, self._mesh.host_group)
        header = bytearray(int(length))
        dist.recv(torch.frombuffer(header, dtype=torch.uint8), peer, self._mesh.host_group)
        structure, differentiable, kinds = pickle.loads(header)
        message = Message(structure, [], differentiable)
        for shape, dtype, on_host in kinds:
            direct = on_host or self._gpu_group is not None
            tensor = torch.empty(shape, dtype=dtype, device="cpu" if on_host or not direct else self._mesh.device)
            if tensor.numel():
                message.works.append(dist.irecv(tensor, peer, self._group(tensor)))
            if not direct:
                message.wait()
                tensor = tensor.to(self._mesh.device)
            message.tensors.append(tensor)
        return message

    def flush(self) -> None:
        while self._sends:
            self._sends.popleft().wait()

    def _group(self, tensor: Tensor) -> dist.ProcessGroup | None:
        return self._mesh.host_group if tensor.is_cpu else self._gpu_group
