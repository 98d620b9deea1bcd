# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Flash attention over packed documents, in Triton.

Documents and the window come down to two bounds, both of which only grow along a row: token i is within reach of the
tokens `first[i] <= j < end[i]`. In causal attention, a query also sees no key after itself. A program keeps one tile,
streams past it only the tiles within its bounds, and masks only those that a bound crosses. The backward pass is one
such kernel for the queries and one for the keys and values, so that it needs no atomic sums and is deterministic.
On Hopper, causal heads of 65 to 256 go on to `forward_gluon.py` and `backward_gluon.py`.

The sum over a head wider than `MAX_WIDTH` would not fit in the registers. Such a head is cut into pieces: each has a
program of its own, which needs the other pieces only for the scores.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lamella.kernels.attention.reference import Settings
from lamella.kernels.attention.tilings import Tiling, plan_scratch, section_size, suits_gluon, tilings_for
from lamella.kernels.scores_triton import LOG2_E, tanh
from lamella.kernels.sizes import ceil_div
from lamella.kernels.tiles_triton import (
    addressable,
    describe,
    dot,
    has_copy_engine,
    load,
    padded_width,
    place_in_sections,
    store,
)

MAX_WIDTH = 256


@triton.jit
def _maximum(a, b):
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=["length", "window"])
def attention_bounds(positions, bounds, length, window, BLOCK: tl.constexpr):
    """Fill `bounds[row]`, which is `first` and then `end`. One program scans a row forwards, another backwards."""
    row, backwards = tl.program_id(0).to(tl.int64), tl.program_id(1)
    carry = 0
    for start in range(0, length, BLOCK):
        # Read backwards, the ends of documents are starts, and `length - end` is a `first`.
        step = start + tl.arange(0, BLOCK)
        first = tl.maximum(step - window + 1, carry)
        if positions is not None:
            edge = tl.where(backwards == 1, length - step, step)
            restarts = tl.load(positions + row * length + edge, (step > 0) & (step < length), 1) == 0
            first = tl.associative_scan(tl.where(restarts, step, first), 0, _maximum)
            carry = tl.max(first)
        index, bound = (
            tl.where(backwards == 1, length - 1 - step, step),
            tl.where(backwards == 1, length - first, first),
        )
        tl.store(bounds + (2 * row + backwards) * length + index, bound, step < length)


@triton.jit
def _schedule(length, section, HEADS: tl.constexpr, KEPT: tl.constexpr, JOBS: tl.constexpr = 1):
    """This program's row and head, the index of its tile, and the number of tiles. Low indices start first."""
    tiles, program = tl.cdiv(length, KEPT), tl.program_id(0) // JOBS
    row, head, turn = place_in_sections(program, tl.num_programs(0) // JOBS // tiles, tiles, section, HEADS)
    return row, head, turn, tiles


@triton.jit
def _own_column(SHAPE: tl.constexpr):
    """Where this program's piece starts, in a head of `SHAPE[1]` pieces that are `SHAPE[0]` wide."""
    return 0 if SHAPE[1] == 1 else tl.program_id(1) * SHAPE[0]


@triton.jit
def _load_pieces(x, row, head, start, length, TOKENS: tl.constexpr, SHAPE: tl.constexpr):
    """A tuple of tiles that starts with this program's own."""
    pieces = ()
    for i in tl.static_range(SHAPE[1]):
        column = (_own_column(SHAPE) + i * SHAPE[0]) % (SHAPE[0] * SHAPE[1])
        pieces += (load(x, row, head, start, column, length, TOKENS, SHAPE[0]),)
    return pieces


@triton.jit
def _dot_pieces(a, b):
    """`a @ b.T`"""
    total = dot(a[0], b[0].T)
    for i in tl.static_range(1, len(a)):
        total = dot(a[i], b[i].T, total)
    return total


@triton.jit
def _padded(length):
    return tl.cdiv(length, 4) * 4  # descriptors need rows of whole 16 bytes


@triton.jit
def _load_statistic(x, line, start, length, TOKENS: tl.constexpr):
    if isinstance(x, tl.tensor):
        token = start + tl.arange(0, TOKENS)
        values = tl.load(x + line.to(tl.int64) * _padded(length) + token, token < length, 0.0)
    else:
        values = x.load([line, start]).reshape(TOKENS)
    return values


@triton.jit
def _reach(bounds, row, start, length, KEPT: tl.constexpr, BACK: tl.constexpr, AHEAD: tl.constexpr):
    """Three pairs of a first and a last token: what each kept token reaches, what all do, and what any does."""
    firsts = bounds + 2 * row.to(tl.int64) * length
    own, stop = start + tl.arange(0, KEPT), tl.minimum(start + KEPT, length) - 1
    first, all_first, any_first = own, start + KEPT - 1, start
    last, all_last, any_last = own, start, stop
    if BACK:
        first = tl.load(firsts + tl.minimum(own, length - 1))
        all_first, any_first = tl.load(firsts + stop), tl.load(firsts + start)
    if AHEAD:
        ends = firsts + length
        last = tl.load(ends + tl.minimum(own, length - 1)) - 1
        all_last, any_last = tl.load(ends + start) - 1, tl.load(ends + stop) - 1
    return (first, last), (all_first, all_last), (any_first, any_last)


@triton.jit
def _keep_between(x, low, high):
    """Of each row of `x`, keep the columns from `low` to `high`; the others become -inf."""
    # Unsigned, so that one comparison checks both ends. Only bits 1 and 2 of a column differ between threads: taken
    # apart, the rest is a constant and needs no register.
    column = tl.arange(0, x.shape[1])[None, :]
    distance = ((column & -7) + ((column & 6) - low[:, None])).to(tl.uint32, bitcast=True)
    return tl.where(distance <= (high - low)[:, None].to(tl.uint32, bitcast=True), x, -float("inf"))


@triton.jit
def _mask(scores, start, each, shared):
    """Mask the streamed tile at `start`, unless all the kept tokens reach all of it."""
    if (start < shared[0]) | (start + scores.shape[1] - 1 > shared[1]):
        scores = _keep_between(scores, each[0] - start, each[1] - start)
    return scores


@triton.jit
def _cap(scores, to_tanh):
    return scores if to_tanh is None else tanh(scores * to_tanh)


@triton.jit
def _through_cap(grad, capped, to_tanh):
    return grad if to_tanh is None else grad * (1 - capped * capped)


# In these kernels the softmax is that of `_cap(q @ k.T, to_tanh) * to_log2`, in base 2. QK and V are a width and a
# number of pieces.
@triton.jit(do_not_specialize=["length", "section"])
def attention_forward(
    q, out, k, v, sinks, lse, bounds, scale, to_log2, to_tanh, length, section,
    HEADS: tl.constexpr, GROUP: tl.constexpr, QK: tl.constexpr, V: tl.constexpr, CAUSAL: tl.constexpr,
    KEPT: tl.constexpr, STREAMED: tl.constexpr,
):  # fmt: skip
    row, head, turn, tiles = _schedule(length, section, HEADS, KEPT)
    start = (tiles - 1 - turn) * KEPT  # the last queries have the most keys
    each, shared, span = _reach(bounds, row, start, length, KEPT, True, not CAUSAL)
    q_tiles = _load_pieces(q, row, head, start, length, KEPT, QK)

    # Finite, because a query may see no key of the first tiles.
    top = tl.full((KEPT,), -1e30, tl.float32)
    mass = tl.zeros((KEPT,), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
        top = tl.maximum(top, sink)
        mass = tl.exp2(sink - top)
    total = tl.zeros((KEPT, V[0]), tl.float32)
    for key in range(span[0] // STREAMED * STREAMED, span[1] + 1, STREAMED):
        k_tiles = _load_pieces(k, row, head // GROUP, key, length, STREAMED, QK)
        v_tile = load(v, row, head // GROUP, key, _own_column(V), length, STREAMED, V[0])
        scores = _mask(_cap(_dot_pieces(q_tiles, k_tiles), to_tanh), key, each, shared)
        new_top = tl.maximum(top, tl.max(scores, 1) * to_log2)
        p = tl.exp2(scores * to_log2 - new_top[:, None])
        decay = tl.exp2(top - new_top)
        mass = mass * decay + tl.sum(p, 1)
        total = dot(p, v_tile, total * decay[:, None])
        top = new_top

    store(out, total * (1 / mass)[:, None], row, head, start, _own_column(V), length)
    query = start + tl.arange(0, KEPT)
    mine = (query < length) & (_own_column(V) == 0)
    tl.store(lse + (row.to(tl.int64) * HEADS + head) * length + query, top + tl.log2(mass), mine)


@triton.jit(do_not_specialize=["length", "section"])
def attention_backward_queries(
    q, dq, out, grad, k, v, lse, statistics, bounds, scale, to_log2, to_tanh, length, section,
    HEADS: tl.constexpr, GROUP: tl.constexpr, QK: tl.constexpr, V: tl.constexpr, CAUSAL: tl.constexpr,
    KEPT: tl.constexpr, STREAMED: tl.constexpr,
):  # fmt: skip
    row, head, turn, tiles = _schedule(length, section, HEADS, KEPT)
    start = (tiles - 1 - turn) * KEPT
    query = start + tl.arange(0, KEPT)
    each, shared, span = _reach(bounds, row, start, length, KEPT, True, not CAUSAL)
    pair = row.to(tl.int64) * HEADS + head
    log_mass = tl.load(lse + pair * length + query, query < length, 0.0)
    q_tiles = _load_pieces(q, row, head, start, length, KEPT, QK)
    grad_tiles = _load_pieces(grad, row, head, start, length, KEPT, V)
    out_tiles = _load_pieces(out, row, head, start, length, KEPT, V)
    mean = tl.zeros((KEPT,), tl.float32)
    for i in tl.static_range(V[1]):
        mean += tl.sum(grad_tiles[i].to(tl.float32) * out_tiles[i].to(tl.float32), 1)
    mine = (query < length) & (_own_column(QK) == 0)
    tl.store(statistics + 2 * pair * _padded(length) + query, log_mass, mine)
    tl.store(statistics + (2 * pair + 1) * _padded(length) + query, mean, mine)

    total = tl.zeros((KEPT, QK[0]), tl.float32)
    for key in range(span[0] // STREAMED * STREAMED, span[1] + 1, STREAMED):
        k_tiles = _load_pieces(k, row, head // GROUP, key, length, STREAMED, QK)
        v_tiles = _load_pieces(v, row, head // GROUP, key, length, STREAMED, V)
        scores = _dot_pieces(q_tiles, k_tiles)
        dp = _dot_pieces(grad_tiles, v_tiles)
        scores = _cap(scores, to_tanh)
        p = tl.exp2(_mask(scores, key, each, shared) * to_log2 - log_mass[:, None])
        total = dot(_through_cap(p * (dp - mean[:, None]), scores, to_tanh), k_tiles[0], total)

    store(dq, total * scale, row, head, start, _own_column(QK), length)


@triton.jit
def _key_gradients(
    dk, dv, operands, factors, place, length,
    HEADS: tl.constexpr, GROUP: tl.constexpr, QK: tl.constexpr, V: tl.constexpr, CAUSAL: tl.constexpr,
    KEPT: tl.constexpr, STREAMED: tl.constexpr,
):  # fmt: skip
    """Either of `dk` and `dv` may be None."""
    k, v, q, grad, statistics, bounds = operands
    scale, to_log2, to_tanh = factors
    row, kv_head, start = place
    each, shared, span = _reach(bounds, row, start, length, KEPT, not CAUSAL, True)
    k_tiles = _load_pieces(k, row, kv_head, start, length, KEPT, QK)
    if dk is not None:
        v_tiles = _load_pieces(v, row, kv_head, start, length, KEPT, V)

    # The scores are transposed here, [keys, queries]. One loop covers the tiles of all the group's query heads.
    k_total = tl.zeros((KEPT, QK[0]), tl.float32)
    v_total = tl.zeros((KEPT, V[0]), tl.float32)
    for step in range(span[0] // STREAMED * GROUP, (span[1] // STREAMED + 1) * GROUP):
        query, head = step // GROUP * STREAMED, kv_head * GROUP + step % GROUP
        q_tiles = _load_pieces(q, row, head, query, length, STREAMED, QK)
        grad_tiles = _load_pieces(grad, row, head, query, length, STREAMED, V)
        log_mass = _load_statistic(statistics, 2 * (row * HEADS + head), query, length, STREAMED)
        if dk is not None:
            mean = _load_statistic(statistics, 2 * (row * HEADS + head) + 1, query, length, STREAMED)
        scores = _cap(_dot_pieces(k_tiles, q_tiles), to_tanh)
        p = tl.exp2(_mask(scores, query, each, shared) * to_log2 - log_mass[None, :])
        if dk is not None:
            dp = _dot_pieces(v_tiles, grad_tiles)
        if dv is not None:
            v_total = dot(p, grad_tiles[0], v_total)
        if dk is not None:
            k_total = dot(_through_cap(p * (dp - mean[None, :]), scores, to_tanh), q_tiles[0], k_total)

    if dk is not None:
        store(dk, k_total * scale, row, kv_head, start, _own_column(QK), length)
    if dv is not None:
        store(dv, v_total, row, kv_head, start, _own_column(V), length)


@triton.jit(do_not_specialize=["length", "section"])
def attention_backward_keys(
    k, dk, v, dv, q, grad, statistics, bounds, scale, to_log2, to_tanh, length, section,
    HEADS: tl.constexpr, GROUP: tl.constexpr, QK: tl.constexpr, V: tl.constexpr, CAUSAL: tl.constexpr,
    KEPT: tl.constexpr, STREAMED: tl.constexpr, JOBS: tl.constexpr,
):  # fmt: skip
    """With two JOBS, the gradients of a tile's keys and values have a program each."""
    row, kv_head, turn, _ = _schedule(length, section, HEADS // GROUP, KEPT, JOBS)
    place = (row, kv_head, turn * KEPT)  # the first keys have the most queries
    operands, factors = (k, v, q, grad, statistics, bounds), (scale, to_log2, to_tanh)
    if JOBS == 1:
        _key_gradients(dk, dv, operands, factors, place, length, HEADS, GROUP, QK, V, CAUSAL, KEPT, STREAMED)
    elif tl.program_id(0) % 2 == 0:
        if tl.program_id(1) < QK[1]:
            _key_gradients(dk, None, operands, factors, place, length, HEADS, GROUP, QK, V, CAUSAL, KEPT, STREAMED)
    elif tl.program_id(1) < V[1]:
        _key_gradients(None, dv, operands, factors, place, length, HEADS, GROUP, QK, V, CAUSAL, KEPT, STREAMED)


def _pieces(x: Tensor) -> tuple[int, int]:
    """Their width, and their number in a head."""
    width = min(padded_width(x.shape[3]), MAX_WIDTH)
    return width, ceil_div(x.shape[3], width)


def _constants(q: Tensor, v: Tensor, settings: Settings) -> dict[str, Any]:
    scale, cap = q.shape[3] ** -0.5 if settings.scale is None else settings.scale, settings.soft_cap
    return {
        "scale": scale,
        "to_log2": (scale if cap is None else cap) * LOG2_E.value,
        "to_tanh": None if cap is None else scale / cap,
        "length": q.shape[1],
        "HEADS": q.shape[2],
        "GROUP": q.shape[2] // v.shape[2],
        "QK": tuple(map(tl.constexpr, _pieces(q))),
        "V": tuple(map(tl.constexpr, _pieces(v))),
        "CAUSAL": settings.causal,
    }


def _launch(
    kernel: Any,
    tiling: Tiling,
    results: list[Tensor],
    kept: list[Tensor],
    streamed: list[Tensor],
    *rest: Any,
    **constants: Any,
) -> None:
    """A program for each tile of each of the `results`."""
    rows, length, heads, _ = results[0].shape
    programs = rows * heads * ceil_div(length, tiling.kept) * len(results)
    copy_engine = has_copy_engine(results[0])
    kernel[(programs, max(_pieces(x)[1] for x in results))](
        *(describe(x, tiling.kept, _pieces(x)[0], copy_engine) for x in kept),
        *(describe(x, tiling.streamed, _pieces(x)[0], copy_engine) for x in streamed),
        *rest,
        **constants,
        section=section_size(rows * heads, programs, sum(x.nbytes for x in streamed)),
        KEPT=tiling.kept,
        STREAMED=tiling.streamed,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **({"maxnreg": tiling.registers} if tiling.registers else {}),
    )


def forward(
    qkv: tuple[Tensor, ...],
    positions: Tensor | None,
    sinks: Tensor | None,
    outputs: tuple[Tensor, ...],
    settings: Settings,
) -> None:
    """Fill `outputs`: the result, the log-sum-exp in base 2, and the bounds."""
    (q, k, v), (out, lse, bounds) = map(addressable, qkv), outputs
    rows, length = q.shape[:2]
    tilings = tilings_for(q, v)
    attention_bounds[(rows, 2)](positions, bounds, length, settings.window or length, BLOCK=2048, num_warps=8)
    if settings.causal and suits_gluon(q, v):
        from lamella.kernels.attention import forward_gluon

        forward_gluon.forward((q, k, v), sinks, outputs, _constants(q, v, settings))
        return
    _launch(
        attention_forward, tilings.forward, [out], [q, out], [k, v], sinks, lse, bounds, **_constants(q, v, settings)
    )


def backward(
    grad: Tensor,
    qkv: tuple[Tensor, ...],
    outputs: tuple[Tensor, ...],
    gradients: tuple[Tensor, ...],
    settings: Settings,
) -> Tensor:
    """Fill `gradients`, and return each query's weighted mean of the gradient of its probabilities."""
    (grad, q, k, v), (out, lse, bounds), (dq, dk, dv) = map(addressable, (grad, *qkv)), outputs, gradients
    rows, heads, length = lse.shape
    tilings, constants = tilings_for(q, v), _constants(q, v, settings)
    # The first kernel leaves two lines a head for the second: the queries' lse, and those means.
    statistics = lse.new_empty(2 * rows * heads, ceil_div(length, 4) * 4)[:, :length]
    if settings.causal and suits_gluon(q, v) and (plan := plan_scratch(q, k, settings.window)):
        from lamella.kernels.attention import backward_gluon

        backward_gluon.backward(grad, (q, k, v), outputs, gradients, statistics, plan, constants)
        return statistics[1::2].unflatten(0, (rows, heads))
    kept = [q, dq, out, grad]
    _launch(attention_backward_queries, tilings.queries, [dq], kept, [k, v], lse, statistics, bounds, **constants)
    lines = statistics
    # The copy engine needs buffers that are multiples of 128 bytes.
    if has_copy_engine(q) and tilings.keys.streamed >= 32:
        lines = TensorDescriptor.from_tensor(statistics, [1, tilings.keys.streamed])
    results, kept = [dk, dv] if tilings.apart else [dk], [k, dk, v, dv]
    constants["JOBS"] = len(results)
    _launch(attention_backward_keys, tilings.keys, results, kept, [q, grad], lines, bounds, **constants)
    return statistics[1::2].unflatten(0, (rows, heads))
