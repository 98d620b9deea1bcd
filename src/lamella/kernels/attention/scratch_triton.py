# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""The scratch buffer of `backward_gluon.py`, and the plain kernels that run before and after the one that fills it."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lamella.kernels.attention.tilings import BLOCK_KEYS, BLOCK_QUERIES
from lamella.kernels.sizes import ceil_div
from lamella.kernels.tiles_triton import describe, load, padded_width, store

KEYS, QUERIES = tl.constexpr(BLOCK_KEYS), tl.constexpr(BLOCK_QUERIES)


@triton.jit
def block_index(query_tile, key_tile, band):
    """Among a head's blocks. A tile of queries has the `band` that end at its own keys, or fewer at a row's start."""
    RATIO: tl.constexpr = QUERIES // KEYS
    short = tl.minimum(query_tile + 1, band // RATIO)
    end = short * (short + 1) // 2 * RATIO + (query_tile + 1 - short) * band
    return end - (query_tile + 1) * RATIO + key_tile


@triton.jit(do_not_specialize=["length", "stride"])
def attention_statistics(
    out, grad, lse, statistics, length, stride, HEADS: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr
):
    tiles, head = tl.cdiv(length, TOKENS), tl.program_id(0) % HEADS
    row, start = tl.program_id(0) // HEADS // tiles, tl.program_id(0) // HEADS % tiles * TOKENS
    pair, query = row.to(tl.int64) * HEADS + head, start + tl.arange(0, TOKENS)
    products = load(out, row, head, start, 0, length, TOKENS, WIDTH).to(tl.float32)
    products *= load(grad, row, head, start, 0, length, TOKENS, WIDTH).to(tl.float32)
    line, inside = statistics + 2 * pair * stride + query, query < length
    tl.store(line, tl.load(lse + pair * length + query, inside), inside)
    tl.store(line + stride, tl.sum(products, 1), inside)


@triton.jit(do_not_specialize=["length", "first_pair", "blocks", "band"])
def attention_queries_from_scores(
    dq, k, scratch, bounds, scale, length, first_pair, blocks, band, HEADS: tl.constexpr, GROUP: tl.constexpr
):
    WIDTH: tl.constexpr = k.block_shape[3]
    query_tile, pair = tl.num_programs(1) - 1 - tl.program_id(1), first_pair + tl.program_id(0)
    row, head, start = pair // HEADS, pair % HEADS, query_tile * QUERIES
    first = tl.load(bounds + 2 * row.to(tl.int64) * length + start)
    block = tl.program_id(0) * blocks + block_index(query_tile, 0, band)
    total = tl.zeros((QUERIES, WIDTH), tl.float32)
    for key_tile in range(first // KEYS, tl.cdiv(tl.minimum(start + QUERIES, length), KEYS)):
        keys = load(k, row, head // GROUP, key_tile * KEYS, 0, length, KEYS, WIDTH)
        total = tl.dot(scratch.load([(block + key_tile) * KEYS, 0]).T, keys, total)
    store(dq, total * scale, row, head, start, 0, length)


def fill_statistics(out: Tensor, grad: Tensor, lse: Tensor, statistics: Tensor) -> None:
    """Two lines a head: the queries' lse, and their weighted means of the gradient of their probabilities."""
    (rows, length, heads, _), width = out.shape, padded_width(out.shape[3])
    tokens = 4096 // width
    attention_statistics[(rows * heads * ceil_div(length, tokens),)](
        *(describe(x, tokens, width, False) for x in (out, grad)),
        lse, statistics, length, statistics.stride(0), heads, width, tokens,
    )  # fmt: skip


def query_gradients(
    dq: Tensor, k: Tensor, scratch: Tensor, bounds: Tensor, scale: float, pairs: range, blocks: int, band: int
) -> None:
    """Fill those heads of `dq` that `scratch` holds. `pairs` counts through the heads of each row."""
    (_, length, heads, _), width = dq.shape, padded_width(dq.shape[3])
    attention_queries_from_scores[(len(pairs), ceil_div(length, QUERIES.value))](
        describe(dq, QUERIES.value, width, True),
        describe(k, KEYS.value, width, True),
        TensorDescriptor.from_tensor(scratch, [KEYS.value, QUERIES.value]),
        bounds, scale, length, pairs.start, blocks, band, heads, heads // k.shape[2],
        num_warps=8, num_stages=3,
    )  # fmt: skip
