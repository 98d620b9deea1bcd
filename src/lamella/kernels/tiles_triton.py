# mypy: allow-untyped-defs
"""Tiles of a matmul, and of one head of `[rows, length, heads, dim]`: through Hopper's copy engine, or by pointers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lamella.kernels import backend
from lamella.kernels.sizes import next_power_of_2

# Triton keeps loads wide if their strides are multiples of this.
ALIGNMENT = 16
BAND = tl.constexpr(12)


def outer_strides(x: Tensor) -> list[int]:
    """All but the last. That of a dimension of size 1 is arbitrary, and must not make Triton compile another kernel."""
    return [stride if size > 1 else ALIGNMENT for size, stride in zip(x.shape[:-1], x.stride()[:-1], strict=True)]


def addressable(x: Tensor) -> Tensor:
    """`x`, or a copy of it if a kernel could not read its strides at full speed."""
    if x.data_ptr() % 16:  # `contiguous` would leave a slice of a flat buffer where it is.
        return x.clone(memory_format=torch.contiguous_format)
    aligned = all(stride > 0 and stride % ALIGNMENT == 0 for stride in outer_strides(x))
    # Offsets within a tile have 32 bits.
    return x if aligned and x.stride(-1) == 1 and x.stride(1) < 2**23 else x.contiguous()


def padded_width(dim: int) -> int:
    return max(16, next_power_of_2(dim))


def has_copy_engine(x: Tensor) -> bool:
    """Whether a kernel that multiplies tiles of `x` should move its tiles with the copy engine."""
    return backend.is_hopper(x.device) and x.itemsize == 2


def describe(x: Tensor, tokens: int, width: int, copy_engine: bool) -> Any:
    """What `load` and `store` take for an addressable `x`, in tiles of `[tokens, width]`."""
    (rows, length, heads, dim), (by_row, by_token, by_head) = x.shape, outer_strides(x)
    if copy_engine and dim % 8 == 0 and x.data_ptr() % 16 == 0:
        return TensorDescriptor(x, [rows, heads, length, dim], [by_row, by_head, by_token, 1], [1, 1, tokens, width])
    return x, by_row, by_head, by_token, dim


@triton.jit
def _pointers(x, row, head, start, column, length, TOKENS: tl.constexpr, WIDTH: tl.constexpr):
    base, by_row, by_head, by_token, dim = x
    token, columns = tl.arange(0, TOKENS)[:, None], column + tl.arange(0, WIDTH)[None, :]
    corner = base + tl.cast(row, tl.int64) * by_row + tl.cast(head, tl.int64) * by_head
    corner += tl.cast(start, tl.int64) * by_token
    return corner + (token * by_token + columns), (token < length - start) & (columns < dim)


@triton.jit
def load(x, row, head, start, column, length, TOKENS: tl.constexpr, WIDTH: tl.constexpr):
    """The tile whose corner is token `start` and `column`, padded with zeros."""
    if isinstance(x, tl.tensor_descriptor):
        tile = x.load([row, head, start, column]).reshape(TOKENS, WIDTH)
    else:
        pointers, inside = _pointers(x, row, head, start, column, length, TOKENS, WIDTH)
        tile = tl.load(pointers, inside, 0.0)
    return tile


@triton.jit
def store(x, tile, row, head, start, column, length):
    if isinstance(x, tl.tensor_descriptor):
        x.store([row, head, start, column], tile.to(x.dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))
    else:
        pointers, inside = _pointers(x, row, head, start, column, length, tile.shape[0], tile.shape[1])
        tl.store(pointers, tile.to(pointers.dtype.element_ty), inside)


@triton.jit
def place_in_sections(job, pairs, tiles, section, HEADS: tl.constexpr):
    """A job's row, head and turn. The heads of a `section` take their turns together, before the next section's."""
    done = job // (section * tiles) * section
    size, within = tl.minimum(section, pairs - done), job - done * tiles
    pair = done + within % size
    return pair // HEADS, pair % HEADS, within // size


@triton.jit
def dot(a, b, total=None):
    """`total + a @ b`, with `a` rounded to the dtype of `b`."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def cut_columns(x, PIECES: tl.constexpr):
    """A tuple of equal runs of columns."""
    if PIECES == 1:
        pieces = (x,)
    else:
        left, right = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
        pieces = cut_columns(left, PIECES // 2) + cut_columns(right, PIECES // 2)
    return pieces


@triton.jit
def corner_in_bands(tile, down, across):
    """A matmul's tiles go down a band of rows before they go across, so that those that run together share operands."""
    above = tile // (BAND * across) * BAND
    height, within = tl.minimum(BAND, down - above), tile - above * across
    return above + within % height, within // height
