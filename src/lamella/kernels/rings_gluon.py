# mypy: allow-untyped-defs
"""Rings of buffers in shared memory, through which the warps of a Hopper kernel hand each other tiles.

Gluon is the dialect of Triton in which groups of warps run different code and a matmul runs beside other work. A ring
is its buffers and, for each, a barrier that says it is full and one that says it is empty. Both sides count the tiles
that have passed, and that count gives the buffer and the barriers' phase.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# Triton 3.7 and 3.8 renamed these.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
start_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
start_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16, torch.float32: gl.float32}


def describe(x: Tensor, block: list[int], strides: list[int] | None = None) -> TensorDescriptor:
    """`x` for the copy engine, which moves it in blocks of this shape."""
    layout = gl.NVMMASharedLayout.get_default_for(block, DTYPES[x.dtype])
    return TensorDescriptor(x, list(x.shape), strides or list(x.stride()), block, layout)


@gluon.constexpr_function
def product_layout(columns):
    """How four warps hold the result of a matmul."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def new_product(COLUMNS: gl.constexpr):
    return gl.zeros([64, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.constexpr_function
def _stacked(count, shape):
    return [count, *shape]


@gluon.jit
def new_buffers(x, COUNT: gl.constexpr):
    """For blocks of the descriptor `x`."""
    return gl.allocate_shared_memory(x.dtype, _stacked(COUNT, x.block_shape), x.layout)


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@gluon.jit
def new_ring(buffers, READERS: gl.constexpr):
    return buffers, new_barriers(buffers.shape[0], 1), new_barriers(buffers.shape[0], READERS)


@gluon.jit
def at(buffers, count):
    return buffers.index(count % buffers.shape[0])


@gluon.jit
def wait_empty(ring, count):
    mbarrier.wait(at(ring[2], count), (count // ring[0].shape[0] & 1) ^ 1)
    return at(ring[0], count)


@gluon.jit
def wait_full(ring, count):
    mbarrier.wait(at(ring[1], count), count // ring[0].shape[0] & 1)
    return at(ring[0], count)


@gluon.jit
def fill(ring, count, x, corner, MORE_BYTES: gl.constexpr = 0):
    """Start to load a block of `x`. The buffer is full once that has arrived, and `MORE_BYTES` from `fill_beside`."""
    buffer = wait_empty(ring, count)
    mbarrier.expect(at(ring[1], count), x.block_type.nbytes + MORE_BYTES)
    start_load(x, corner, at(ring[1], count), buffer)


@gluon.jit
def fill_beside(ring, count, buffers, x, corner):
    start_load(x, corner, at(ring[1], count), at(buffers, count))


@gluon.jit
def publish(ring, count):
    """Say that the buffer is full, after these warps have written it."""
    sync_warps()
    mbarrier.arrive(at(ring[1], count))


@gluon.jit
def release(ring, count, pred=True):
    """Say that these warps have read the buffer. One thread says so, hence they first wait for each other."""
    sync_warps()
    mbarrier.arrive(at(ring[2], count), pred=pred)
