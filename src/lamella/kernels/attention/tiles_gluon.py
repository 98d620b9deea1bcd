# mypy: allow-untyped-defs
"""Tiles of one head, and their mask, for the attention kernels in Gluon."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from lamella.kernels import rings_gluon as rings
from lamella.kernels.tiles_triton import outer_strides


def describe_heads(x: Tensor, tokens: int, width: int) -> TensorDescriptor:
    """An addressable `[rows, length, heads, dim]`, in blocks whose corner is `[row, head, token, column]`."""
    by_row, by_token, by_head = outer_strides(x)
    return rings.describe(x.transpose(1, 2), [1, 1, tokens, width], [by_row, by_head, by_token, 1])


@gluon.jit
def tile_of(block):
    return block.reshape([block.shape[2], block.shape[3]])


@gluon.jit
def start_product(own, ring, step):
    """`own` times this step's tile, transposed."""
    tile = tile_of(rings.wait_full(ring, step))
    product = rings.new_product(tile.shape[0])
    return hopper.warpgroup_mma(own, tile.permute([1, 0]), product, use_acc=False, is_async=True)


@gluon.jit
def write_tile(x, values, block, place):
    """Start to store `values` at a row, a head and a token of `x`, by way of `block`."""
    tile_of(block).store(values.to(x.dtype))
    hopper.fence_async_shared()
    rings.sync_warps()
    rings.start_store(x, [place[0], place[1], place[2], 0], block)


@gluon.jit
def mask(scores, start, each, shared):
    """As in `flash_triton.py`: a row keeps the tokens from `each[0]` to `each[1]`. All keep those of `shared`."""
    if (start < shared[0]) | (start + scores.shape[1] - 1 > shared[1]):
        column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        distance = ((column & -7) + ((column & 6) - (each[0] - start)[:, None])).to(gl.uint32, bitcast=True)
        scores = gl.where(distance <= (each[1] - each[0])[:, None].to(gl.uint32, bitcast=True), scores, -float("inf"))
    return scores
