# mypy: allow-untyped-defs, disable-error-code="assignment, annotation-unchecked"
"""Attention's causal forward pass on Hopper, with the softmax of one tile beside the matmuls of its neighbours.

One warp loads, and two groups of warps have 64 queries each. A program stays on its multiprocessor and draws tiles of
queries from a counter, so that the next tile's operands arrive while it finishes this one.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from lamella.kernels import backend, rings_gluon as rings
from lamella.kernels.attention.tiles_gluon import describe_heads, mask, start_product, tile_of, write_tile
from lamella.kernels.attention.tilings import section_size
from lamella.kernels.scores_triton import LOG2_E, tanh
from lamella.kernels.sizes import ceil_div
from lamella.kernels.tiles_triton import padded_width, place_in_sections

QUERIES = gl.constexpr(64)
GROUPS, STAGES = gl.constexpr(2), gl.constexpr(2)
# Tokens in a tile of keys, by the width of the heads.
STREAMED = {128: 128, 256: 64}


@gluon.jit
def _place(job, sizes, HEADS: gl.constexpr, KEPT: gl.constexpr):
    """A job's row, head and first query. In a section of heads, the last queries have most keys and go first."""
    length, pairs, section = sizes
    tiles = gl.cdiv(length, KEPT)
    row, head, turn = place_in_sections(job, pairs, tiles, section, HEADS)
    return row, head, (tiles - 1 - turn) * KEPT


@gluon.jit
def _load(sources, counter, bounds, tiles, sizes, HEADS: gl.constexpr, GROUP: gl.constexpr):
    q, k, v = sources
    jobs, queries, keys, values = tiles
    KEYS: gl.constexpr = k.block_shape[2]
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    length = sizes[0]
    job, turn, count = gl.program_id(0), 0, 0
    while job < sizes[1] * gl.cdiv(length, GROUPS * QUERIES):
        row, head, start = _place(job, sizes, HEADS, GROUPS * QUERIES)
        first = gl.load(bounds + 2 * row.to(gl.int64) * length + start) // KEYS
        last = (gl.minimum(start + GROUPS * QUERIES, length) - 1) // KEYS
        _post(jobs, turn, (row, head, start, first, last), layout)
        rings.fill(keys, count, k, [row, head // GROUP, first * KEYS, 0])
        for i in gl.static_range(GROUPS):
            rings.fill(queries, turn * GROUPS + i, q, [row, head, start + i * QUERIES, 0])
        for tile in range(first, last):
            rings.fill(keys, count + 1, k, [row, head // GROUP, (tile + 1) * KEYS, 0])
            rings.fill(values, count, v, [row, head // GROUP, tile * KEYS, 0])
            count += 1
        rings.fill(values, count, v, [row, head // GROUP, last * KEYS, 0])
        count += 1
        turn += 1
        job = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
    _post(jobs, turn, (-1, 0, 0, 0, 0), layout)


@gluon.jit
def _new_jobs():
    numbers = ()
    for _ in gl.static_range(5):
        numbers += (gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),)
    return rings.new_ring(numbers[0], GROUPS), numbers


@gluon.jit
def _post(jobs, turn, numbers, layout: gl.constexpr):
    """Tell the other warps a job's row, head, first query, and first and last tile of keys. Row -1 ends them."""
    rings.wait_empty(jobs[0], turn)
    for i in gl.static_range(len(numbers)):
        rings.at(jobs[1][i], turn).store(gl.full([1], numbers[i], gl.int32, layout))
    rings.publish(jobs[0], turn)


@gluon.jit
def _take(jobs, turn):
    rings.wait_full(jobs[0], turn)
    numbers = ()
    for i in gl.static_range(5):
        numbers += (gl.max(rings.at(jobs[1][i], turn).load(gl.BlockedLayout([1], [32], [4], [0])), 0),)
    rings.release(jobs[0], turn)
    return numbers


@gluon.jit
def _softmax(scores, top, mass, key, each, shared, factors):
    to_log2, to_tanh = factors[0], factors[1]
    if to_tanh is not None:
        scores = tanh(scores * to_tanh)
    scores = mask(scores, key, each, shared)
    new_top = gl.maximum(top, gl.max(scores, 1) * to_log2)
    p, decay = gl.exp2(scores * to_log2 - new_top[:, None]), gl.exp2(top - new_top)
    return p, new_top, mass * decay + gl.sum(p, 1), decay


@gluon.jit
def _by_row(x, like):
    layout: gl.constexpr = gl.SliceLayout(1, like.type.layout)
    return gl.convert_layout(x, layout, True)[:, None]


@gluon.jit
def _attend(out, lse, sinks, bounds, staging, tiles, length, factors, HEADS: gl.constexpr, OWN: gl.constexpr):
    jobs, queries, keys, values = tiles
    KEYS: gl.constexpr = keys[0].shape[3]
    WIDTH: gl.constexpr = values[0].shape[4]
    layout: gl.constexpr = rings.product_layout(KEYS)
    operand: gl.constexpr = gl.DotOperandLayout(0, rings.product_layout(WIDTH), 2)
    turn, count = 0, 0
    row, head, start, first, last = _take(jobs, turn)
    while row >= 0:
        start += OWN * QUERIES
        firsts = bounds + 2 * row.to(gl.int64) * length
        query = start + gl.arange(0, QUERIES, gl.SliceLayout(1, layout))
        each = (gl.load(firsts + gl.minimum(query, length - 1)), query)
        shared = (gl.load(firsts + gl.minimum(start + QUERIES, length) - 1), start)
        # Finite, because a query may see no key of the first tiles.
        top = gl.full([QUERIES], -1e30, gl.float32, gl.SliceLayout(1, layout))
        mass = gl.zeros_like(top)
        if sinks is not None:
            sink = gl.load(sinks + head).to(gl.float32) * LOG2_E
            top = gl.maximum(top, sink)
            mass = gl.exp2(sink - top)

        q_tile = tile_of(rings.wait_full(queries, turn * GROUPS + OWN))
        scores = hopper.warpgroup_mma_wait(0, [start_product(q_tile, keys, count)])
        rings.release(keys, count)
        p, top, mass, decay = _softmax(scores, top, mass, first * KEYS, each, shared, factors)
        weights = gl.convert_layout(p.to(out.dtype), operand, True)
        total = rings.new_product(WIDTH)
        rings.wait_full(values, count)
        for tile in range(first + 1, last + 1):
            v_tile = tile_of(rings.at(values[0], count))
            pending = start_product(q_tile, keys, count + 1)
            summing = hopper.warpgroup_mma(weights, v_tile, total, is_async=True)
            scores = hopper.warpgroup_mma_wait(1, [pending])
            rings.release(keys, count + 1)
            p, top, mass, decay = _softmax(scores, top, mass, tile * KEYS, each, shared, factors)
            # This wait is a branch, and stops the assembler from moving the next one ahead of the softmax.
            rings.wait_full(values, count + 1)
            total, p = hopper.warpgroup_mma_wait(0, [summing, p])
            rings.release(values, count)
            total *= _by_row(decay, total)
            weights = gl.convert_layout(p.to(out.dtype), operand, True)
            count += 1
        summing = hopper.warpgroup_mma(weights, tile_of(rings.at(values[0], count)), total, is_async=True)
        if WIDTH < 256:
            rings.release(queries, turn * GROUPS + OWN)
        gl.store(lse + (row.to(gl.int64) * HEADS + head) * length + query, top + gl.log2(mass), query < length)
        total = hopper.warpgroup_mma_wait(0, [summing])
        rings.release(values, count)
        total *= _by_row(1 / mass, total)
        if WIDTH < 256:
            hopper.tma.store_wait(0)
            rings.sync_warps()
            write_tile(out, total, staging.index(OWN), (row, head, start))
        else:
            write_tile(out, total, staging.index(OWN), (row, head, start))
            hopper.tma.store_wait(0)
            rings.release(queries, turn * GROUPS + OWN)
        count += 1
        turn += 1
        row, head, start, first, last = _take(jobs, turn)
    hopper.tma.store_wait(0)


@gluon.jit(do_not_specialize=["length", "pairs", "section"])
def attention_forward_overlapped(
    q, out, k, v, sinks, lse, bounds, counter, to_log2, to_tanh, length, pairs, section,
    HEADS: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    queries = rings.new_ring(rings.new_buffers(q, GROUPS), 1)
    keys = rings.new_ring(rings.new_buffers(k, STAGES), GROUPS)
    values = rings.new_ring(rings.new_buffers(v, STAGES), GROUPS)
    # The widest heads leave no room, and their results go out through the queries' buffers.
    staging = rings.new_buffers(out, GROUPS) if q.block_shape[3] < 256 else queries[0]
    tiles = (_new_jobs(), queries, keys, values)
    gl.warp_specialize(
        [
            (_attend, (out, lse, sinks, bounds, staging, tiles, length, (to_log2, to_tanh), HEADS, gl.constexpr(0))),
            (_attend, (out, lse, sinks, bounds, staging, tiles, length, (to_log2, to_tanh), HEADS, gl.constexpr(1))),
            (_load, ((q, k, v), counter, bounds, tiles, (length, pairs, section), HEADS, GROUP)),
        ],
        [4, 1],
        [232, 40],
    )


def forward(
    qkv: tuple[Tensor, ...], sinks: Tensor | None, outputs: tuple[Tensor, ...], constants: dict[str, Any]
) -> None:
    (q, k, v), (out, lse, bounds) = qkv, outputs
    (rows, length, heads, _), width = q.shape, padded_width(q.shape[3])
    jobs = rows * heads * ceil_div(length, GROUPS.value * QUERIES.value)
    attention_forward_overlapped[(min(jobs, backend.multiprocessors(q.device)),)](
        *(describe_heads(x, QUERIES.value, width) for x in (q, out)),
        *(describe_heads(x, STREAMED[width], width) for x in (k, v)),
        sinks, lse, bounds, bounds.new_zeros(1), constants["to_log2"], constants["to_tanh"],
        length, rows * heads, section_size(rows * heads, jobs, k.nbytes + v.nbytes), heads, constants["GROUP"],
        num_warps=4, maxnreg=168,
    )  # fmt: skip
