"""The tiles of the attention kernels, for each kind of card and width of head."""

from typing import NamedTuple

import torch
from torch import Tensor

from lamella.kernels import backend
from lamella.kernels.sizes import ceil_div


class Tiling(NamedTuple):
    kept: int
    streamed: int
    """Tokens in the tile that a program keeps, and in those that it streams."""
    warps: int
    stages: int
    registers: int | None = None
    """A cap that lets one more program share a multiprocessor."""


class Tilings(NamedTuple):
    forward: Tiling
    queries: Tiling
    keys: Tiling
    apart: bool = False
    """Whether the gradients of keys and values have separate programs, since both sums do not fit in the registers."""


# Each table is by the padded width of the wider of the keys and the values.
HOPPER = {
    64: Tilings(Tiling(64, 64, 4, 2, 96), Tiling(64, 64, 4, 2, 128), Tiling(64, 64, 4, 3)),
    128: Tilings(Tiling(128, 64, 8, 2, 128), Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 2)),
    256: Tilings(Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 3), apart=True),
    512: Tilings(Tiling(128, 32, 8, 2), Tiling(64, 16, 4, 2), Tiling(64, 16, 4, 2), apart=True),
}
# These fit in 64 KiB of shared memory.
PORTABLE = {
    64: Tilings(Tiling(128, 64, 4, 2), Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2)),
    128: Tilings(Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2)),
    256: Tilings(Tiling(32, 32, 4, 1), Tiling(32, 16, 4, 1), Tiling(32, 16, 4, 1), apart=True),
    512: Tilings(Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), Tiling(16, 16, 4, 1), apart=True),
}
# Without tensor cores, tiles are held in float32: for exact float32 matmuls, and on cards before Ampere.
SCALAR = {
    64: Tilings(Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1)),
    128: Tilings(Tiling(32, 16, 4, 1), Tiling(32, 16, 4, 1), Tiling(32, 16, 4, 1)),
    256: Tilings(Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1), apart=True),
}


def _table(q: Tensor) -> dict[int, Tilings]:
    if q.dtype == torch.float32 or not backend.has_tensor_cores(q.device):
        return SCALAR
    return HOPPER if backend.is_hopper(q.device) else PORTABLE


def has_tilings(q: Tensor, v: Tensor) -> bool:
    """False if the heads are too wide for the card's shared memory."""
    return max(q.shape[3], v.shape[3]) <= max(_table(q))


def tilings_for(q: Tensor, v: Tensor) -> Tilings:
    return next(tilings for width, tilings in _table(q).items() if max(q.shape[3], v.shape[3]) <= width)


# Heads are worked through in sections whose streamed tensors are about this large, so that they stay in the L2 cache.
SECTION_BYTES = 32 << 20
# But a section has at least this many programs, or the longest of the last one would run alone at the end.
SECTION_PROGRAMS = 256


def section_size(heads: int, programs: int, streamed_bytes: int) -> int:
    return ceil_div(heads, min(ceil_div(streamed_bytes, SECTION_BYTES), ceil_div(programs, SECTION_PROGRAMS)))


def suits_gluon(q: Tensor, v: Tensor) -> bool:
    """Whether the kernels in Gluon take these heads. At a width of 64, exponentials bind and they are no faster."""
    keys, values = q.shape[3], v.shape[3]
    alike = (64 < keys <= 128 and 64 < values <= 128) or (128 < keys <= 256 and 128 < values <= 256)
    return alike and q.itemsize == 2 and keys % 8 == values % 8 == 0 and backend.has_gluon(q.device)


# The scratch buffer of `backward_gluon.py` holds the scores' gradient in blocks of this many keys by this many queries.
BLOCK_KEYS, BLOCK_QUERIES = 64, 128
# Between these bounds it is 9 times the queries' size, which fits in what the block's MLP has just given back.
SCRATCH_BYTES = (32 << 20, 576 << 20)
# With fewer programs in a turn, the longest would run alone for most of it.
TURN_PROGRAMS = 192


class Scratch(NamedTuple):
    blocks: int
    """For one head of queries."""
    band: int
    """The most blocks that one tile of queries needs."""
    units: int
    """How many heads of keys, counted through the rows, share a turn."""


def plan_scratch(q: Tensor, k: Tensor, window: int | None) -> Scratch | None:
    """None if the rows are too long for the buffer."""
    (rows, length, heads, _), ratio = q.shape, BLOCK_QUERIES // BLOCK_KEYS
    tiles, units = ceil_div(length, BLOCK_QUERIES), rows * k.shape[2]
    reach = min(tiles, ceil_div((window or length) - 1, BLOCK_QUERIES) + 1)
    blocks = (reach * (reach + 1) // 2 + (tiles - reach) * reach) * ratio
    room = min(max(SCRATCH_BYTES[0], 9 * q.numel() * q.itemsize), SCRATCH_BYTES[1])
    most = room // (heads // k.shape[2] * blocks * BLOCK_KEYS * BLOCK_QUERIES * q.itemsize)
    if most < units and most * tiles * ratio < TURN_PROGRAMS:
        return None
    return Scratch(blocks, reach * ratio, ceil_div(units, ceil_div(units, most)))
