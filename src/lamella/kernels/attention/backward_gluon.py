# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""Attention's backward pass on Hopper in five matmuls, where `flash_triton.py` takes seven or eight.

A program keeps a tile of keys and values, and one warp streams the queries past it. One group of warps makes the
probabilities and sums the values' gradient. Another takes the probabilities from it, makes the scores' gradient and
sums that of the keys. Each has the tensor cores while the other does its elementwise work. The scores' gradient also
goes to global memory, so that the queries' gradient is one more plain matmul, and nothing is summed atomically.

That gradient grows with the square of the length, so heads take turns with a scratch buffer of bounded size.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from lamella.kernels import rings_gluon as rings, tiles_triton
from lamella.kernels.attention import scratch_triton
from lamella.kernels.attention.scratch_triton import block_index
from lamella.kernels.attention.tiles_gluon import describe_heads, mask, start_product, tile_of, write_tile
from lamella.kernels.attention.tilings import BLOCK_KEYS, BLOCK_QUERIES, Scratch
from lamella.kernels.scores_triton import tanh
from lamella.kernels.sizes import ceil_div

KEYS, QUERIES = gl.constexpr(BLOCK_KEYS), gl.constexpr(BLOCK_QUERIES)


class Tiling(NamedTuple):
    streamed: int
    query_stages: int
    grad_stages: int
    score_stages: int


# By the padded width of the heads. Each fills the shared memory.
TILINGS = {128: Tiling(128, 3, 2, 2), 256: Tiling(64, 2, 2, 3)}


@gluon.jit
def _load(sources, kept, streams, place, span, GROUP: gl.constexpr, HEADS: gl.constexpr):
    k, _, q, grad, statistics = sources
    queries, lses, grads, means = streams
    row, kv_head, start = place
    STREAMED: gl.constexpr = q.block_shape[2]
    for i in gl.static_range(2):
        hopper.mbarrier.expect(kept[1].index(i), k.block_type.nbytes)
        rings.fill_beside(kept, i, kept[0], sources[i], [row, kv_head, start, 0])
    for step in range(span[1]):
        query, head = span[0] + step // GROUP * STREAMED, kv_head * GROUP + step % GROUP
        line = 2 * (row * HEADS + head)
        rings.fill(queries, step, q, [row, head, query, 0], statistics.block_type.nbytes)
        rings.fill_beside(queries, step, lses, statistics, [line, query])
        rings.fill(grads, step, grad, [row, head, query, 0], statistics.block_type.nbytes)
        rings.fill_beside(grads, step, means, statistics, [line + 1, query])


@gluon.jit
def _kept_operand(kept, WHICH: gl.constexpr, layout: gl.constexpr):
    tile = tile_of(rings.wait_full(kept, WHICH))
    if tile.shape[1] < 256:  # the registers have room for it
        tile = tile.load(gl.DotOperandLayout(0, layout, 2))
    return tile


@gluon.jit
def _start_sum(total, weights, ring, step):
    layout: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    weights = gl.convert_layout(weights, layout, True)
    return hopper.warpgroup_mma(weights, tile_of(rings.wait_full(ring, step)), total, is_async=True)


@gluon.jit
def _sum_values(dv, kept, streams, scores_ring, ends, place, span, factors, length, GROUP: gl.constexpr):
    queries, lses, grads, _ = streams
    to_log2, to_tanh = factors[1], factors[2]
    STREAMED: gl.constexpr = queries[0].shape[3]
    layout: gl.constexpr = rings.product_layout(STREAMED)
    key = place[2] + gl.arange(0, KEYS, gl.SliceLayout(1, layout))
    # A key beyond the row gets the range of its own position alone, since `mask` hides nothing for an empty range.
    each = (key, gl.maximum(key, gl.load(ends + gl.minimum(key, length - 1)) - 1))
    shared = (place[2] + KEYS - 1, gl.load(ends + place[2]) - 1)
    own = _kept_operand(kept, 0, layout)
    total = rings.new_product(kept[0].shape[4])
    for step in range(span[1]):
        scores = start_product(own, queries, step)
        log_mass = rings.at(lses, step).load(layout)
        scores = hopper.warpgroup_mma_wait(0, [scores])
        rings.release(queries, step)
        if to_tanh is not None:
            scores = tanh(scores * to_tanh)
        p = gl.exp2(mask(scores, span[0] + step // GROUP * STREAMED, each, shared) * to_log2 - log_mass)
        rounded = p.to(dv.dtype)
        slopes = rounded if to_tanh is None else (p * (1 - scores * scores)).to(dv.dtype)
        rings.wait_empty(scores_ring, step).store(slopes)
        rings.publish(scores_ring, step)
        total = hopper.warpgroup_mma_wait(0, [_start_sum(total, rounded, grads, step)])
        rings.release(grads, step)
    write_tile(dv, total, kept[0].index(0), place)
    hopper.tma.store_wait(0)


@gluon.jit
def _sum_keys(dk, scratch, kept, streams, scores_ring, place, span, scale, slot, GROUP: gl.constexpr):
    queries, _, grads, means = streams
    STREAMED: gl.constexpr = queries[0].shape[3]
    layout: gl.constexpr = rings.product_layout(STREAMED)
    own = _kept_operand(kept, 1, layout)
    total = rings.new_product(kept[0].shape[4])
    unit, blocks, band = slot
    for step in range(span[1]):
        dp = start_product(own, grads, step)
        mean = rings.at(means, step).load(layout)
        hopper.tma.store_wait(0)
        rings.release(scores_ring, gl.maximum(step - 1, 0), step > 0)
        dp = hopper.warpgroup_mma_wait(0, [dp])
        rings.release(grads, step)
        buffer = rings.wait_full(scores_ring, step)
        ds = ((dp - mean) * buffer.load(layout).to(gl.float32)).to(dk.dtype)
        summing = _start_sum(total, ds, queries, step)
        buffer.store(ds)  # in place of the probabilities, on its way to the scratch buffer
        hopper.fence_async_shared()
        rings.sync_warps()
        query = span[0] + step // GROUP * STREAMED
        block = (unit * GROUP + step % GROUP) * blocks + block_index(query // QUERIES, place[2] // KEYS, band)
        rings.start_store(scratch, [block * KEYS, query % QUERIES], buffer)
        total = hopper.warpgroup_mma_wait(0, [summing])
        rings.release(queries, step)
    write_tile(dk, total * scale, kept[0].index(1), place)
    hopper.tma.store_wait(0)


@gluon.jit(do_not_specialize=["length", "first_unit", "blocks", "band"])
def attention_backward_scores(
    k, dk, v, dv, q, grad, statistics, scratch, bounds, scale, to_log2, to_tanh, length, first_unit, blocks, band,
    HEADS: gl.constexpr, GROUP: gl.constexpr, TILING: gl.constexpr,
):  # fmt: skip
    """A unit is one head of keys in one row. The first keys have the most queries, and start first."""
    unit, start = gl.program_id(0), gl.program_id(1) * KEYS
    row, kv_head = (first_unit + unit) // (HEADS // GROUP), (first_unit + unit) % (HEADS // GROUP)
    ends = bounds + (2 * row.to(gl.int64) + 1) * length
    first, end = start // QUERIES * QUERIES, gl.load(ends + gl.minimum(start + KEYS, length) - 1)
    # The span is the first query and the number of steps, in whole blocks of the scratch buffer.
    place, span = (row, kv_head, start), (first, gl.cdiv(end - first, QUERIES) * (QUERIES // TILING[0] * GROUP))

    kept = (rings.new_buffers(k, 2), rings.new_barriers(2, 1))
    streams = (
        rings.new_ring(rings.new_buffers(q, TILING[1]), 2),
        rings.new_buffers(statistics, TILING[1]),
        rings.new_ring(rings.new_buffers(grad, TILING[2]), 2),
        rings.new_buffers(statistics, TILING[2]),
    )
    scores = rings.new_ring(rings.new_buffers(scratch, TILING[3]), 1)
    gl.warp_specialize(
        [
            (_sum_values, (dv, kept, streams, scores, ends, place, span, (scale, to_log2, to_tanh), length, GROUP)),
            (_sum_keys, (dk, scratch, kept, streams, scores, place, span, scale, (unit, blocks, band), GROUP)),
            (_load, ((k, v, q, grad, statistics), kept, streams, place, span, GROUP, HEADS)),
        ],
        [4, 1],
        [232, 32],
    )


def backward(
    grad: Tensor, qkv: tuple[Tensor, ...], outputs: tuple[Tensor, ...], gradients: tuple[Tensor, ...],
    statistics: Tensor, plan: Scratch, constants: dict[str, Any],
) -> None:  # fmt: skip
    (q, k, v), (out, lse, bounds), (dq, dk, dv) = qkv, outputs, gradients
    rows, length, heads, _ = q.shape
    width, group, keys, queries = tiles_triton.padded_width(q.shape[3]), constants["GROUP"], KEYS.value, QUERIES.value
    tiling, (blocks, band, together) = TILINGS[width], plan
    scratch_triton.fill_statistics(out, grad, lse, statistics)
    units = rows * k.shape[2]
    scratch = q.new_empty(together * group * blocks * keys, queries)
    operands = (
        *(describe_heads(x, keys, width) for x in (k, dk, v, dv)),
        *(describe_heads(x, tiling.streamed, width) for x in (q, grad)),
        rings.describe(statistics, [1, tiling.streamed]),
        rings.describe(scratch, [keys, tiling.streamed]),
    )
    factors = [constants[name] for name in ("scale", "to_log2", "to_tanh")]
    for first in range(0, units, together):
        count = min(together, units - first)
        attention_backward_scores[(count, ceil_div(length, keys))](
            *operands, bounds, *factors, length, first, blocks, band, heads, group, tuple(map(gl.constexpr, tiling)),
            num_warps=4, maxnreg=168,
        )  # fmt: skip
        pairs = range(first * group, (first + count) * group)
        scratch_triton.query_gradients(dq, k, scratch, bounds, factors[0], pairs, blocks, band)
