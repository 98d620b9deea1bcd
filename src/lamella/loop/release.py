"""Lending the GPU to someone else between steps."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


@contextmanager
def parked_on_host(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Free the tensors' GPU memory, and restore it afterwards.

    Their storages are emptied in place, so views, ties, FSDP and the optimizer go on seeing the same objects.
    """
    local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in local if tensor.is_cuda}
    parked = []
    try:
        for storage in storages.values():
            parked.append((storage, storage.cpu()))
            storage.resize_(0)
        torch.cuda.empty_cache()
        yield
    finally:
        for storage, copy in parked:
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
