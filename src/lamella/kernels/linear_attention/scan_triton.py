# mypy: allow-untyped-defs
"""Gated DeltaNet's and Mamba-2's recurrences in Triton, a chunk of tokens at a time.

With S the state before a chunk, D[i, j] the decay from its token j to its token i, and `old` and `new` the decays from
the chunk's start to a token and from a token to the chunk's end:

    U = T @ (beta * (V - old * (K @ S)))      where T inverts I + beta * (K @ K.T * D below the diagonal)
    O = old * (Q @ S) + P @ U                 where P = Q @ K.T * D
    S = old[-1] * S + K.T @ (new * U)

Without the delta rule, U is `beta * V`. Every decay across the start of a document is exactly 0, so packing changes no
shape. `scan_prepare` makes T and P for all chunks at once. Only `scan_forward` and `scan_backward` go from chunk to
chunk, and `scan_gradients` is parallel again. The L2 norms of q and k are factors of each token, so that the matmuls
read q and k as they are.

The scans hold the state transposed, `[values, keys]`. Each of their matmuls then has its left operand in registers and
its right one as it lies in memory.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamella.kernels.linear_attention.tilings import FACTOR_LINES, Tiling, tilings_for
from lamella.kernels.sizes import ceil_div
from lamella.kernels.tiles_triton import addressable, describe, dot, has_copy_engine, load, padded_width, store

# The lines of `factors`, each with a number for each token of a chunk. READ is `old` times the query's inverse norm.
# ERASE is `beta * old`, and WRITE is `new`, times the key's. LOG_DECAY is summed from the start of the document or the
# chunk, and DOCUMENT counts the chunk's restarts.
BETA, READ, ERASE, WRITE, LOG_DECAY, DOCUMENT, Q_NORM, K_NORM = map(tl.constexpr, range(FACTOR_LINES))
LINES = tl.constexpr(FACTOR_LINES)
# Nothing of a state survives this, and larger terms would cost the sums of the log decays their digits.
LEAST_LOG_DECAY = tl.constexpr(-80.0)


@triton.jit
def _locate(heads, count):
    """This program's row, its head, and its index among `count`. Neighbours are heads, whose tokens share memory."""
    program = tl.program_id(0)
    return program // (heads * count), program % heads, program // heads % count


@triton.jit
def _line(factors, row, head, chunk, LINE: tl.constexpr, CHUNK: tl.constexpr):
    if isinstance(factors, tl.tensor):
        line = tl.load(factors + (chunk * LINES + LINE) * CHUNK + tl.arange(0, CHUNK))
    else:
        line = load(factors, row, head, chunk * LINES + LINE, 0, (chunk + 1) * LINES, 1, CHUNK).reshape(CHUNK)
    return line


@triton.jit
def _decays(log_decay, document):
    """D, with ones on its diagonal and zeros above."""
    token = tl.arange(0, log_decay.shape[0])
    linked = (token[:, None] >= token[None, :]) & (document[:, None] == document[None, :])
    return tl.exp(tl.where(linked, log_decay[:, None] - log_decay[None, :], -float("inf")))


@triton.jit
def _row_dots(a, b):
    return tl.sum(a.to(tl.float32) * b.to(tl.float32), 1)


@triton.jit
def _invert(lower, DTYPE: tl.constexpr):
    """The inverse of `I + lower`, by doubling the blocks on its diagonal: that is substitution, and as stable."""
    i, j = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    negated = (-lower).to(DTYPE)
    for level in tl.static_range(1, 8):
        if 1 << level < lower.shape[0]:
            blocks = inverse.to(DTYPE)
            inverse = dot(tl.where((i ^ j) >> level == 1, dot(blocks, negated), 0.0), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["length", "heads", "group"])
def scan_prepare(
    q, k, g, beta, positions, scores, inverses, factors, survivals, scale, eps, length, heads, group,
    CHUNK: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Fill `scores` with P, `inverses` with T, `factors`, and `survivals` with each chunk's `old[-1]`."""
    chunks = tl.cdiv(length, CHUNK)
    row, head, chunk = _locate(heads, chunks)
    start, token = chunk * CHUNK, tl.arange(0, CHUNK)
    q_tile = load(q, row, head // group, start, 0, length, CHUNK, KEYS)
    k_tile = load(k, row, head // group, start, 0, length, CHUNK, KEYS)
    index, inside = row.to(tl.int64) * length + start + token, start + token < length
    rate = tl.load(beta + index * heads + head, inside, 0.0).to(tl.float32)
    step = tl.load(g + index * heads + head, inside, 0.0).to(tl.float32)
    step = tl.where(step < LEAST_LOG_DECAY, LEAST_LOG_DECAY, step)
    document = tl.zeros((CHUNK,), tl.int32)
    if positions is not None:
        restarts = tl.load(positions + index, inside, 1) == 0
        step, document = tl.where(restarts, 0.0, step), tl.cumsum(restarts.to(tl.int32), 0)
    linked = (token[:, None] >= token[None, :]) & (document[:, None] == document[None, :])
    log_decay = tl.sum(tl.where(linked, step[None, :], 0.0), 1)
    old = tl.where(document == 0, tl.exp(log_decay), 0.0)
    at_end = tl.sum(tl.where(token == CHUNK - 1, log_decay, 0.0))
    new = tl.where(document == tl.max(document), tl.exp(at_end - log_decay), 0.0)

    q_norm, k_norm = tl.full((CHUNK,), 1.0, tl.float32), tl.full((CHUNK,), 1.0, tl.float32)
    if inverses is not None:
        q_norm, k_norm = tl.rsqrt(_row_dots(q_tile, q_tile) + eps), tl.rsqrt(_row_dots(k_tile, k_tile) + eps)
    q_norm *= scale
    flat = (row.to(tl.int64) * heads + head) * chunks + chunk
    lines = (rate, old * q_norm, rate * old * k_norm, new * k_norm, log_decay, document.to(tl.float32), q_norm, k_norm)
    for line in tl.static_range(LINES):
        tl.store(factors + (flat * LINES + line) * CHUNK + token, lines[line])
    tl.store(survivals + flat + 0 * token, old, token == CHUNK - 1)

    decays = _decays(log_decay, document) * k_norm[None, :]
    store(scores, dot(q_tile, k_tile.T) * decays * q_norm[:, None], row, head, start, 0, length)
    if inverses is not None:
        lower = dot(k_tile, k_tile.T) * decays * (rate * k_norm)[:, None]
        # With unit keys the entries of T are at most `beta`, so float16 has the range, and three more bits.
        DTYPE: tl.constexpr = tl.float32 if k_tile.dtype == tl.float32 else tl.float16
        store(
            inverses, _invert(tl.where(token[:, None] > token[None, :], lower, 0.0), DTYPE), row, head, start, 0, length
        )


@triton.jit(do_not_specialize=["length", "heads", "group", "slices"])
def scan_forward(
    q, k, v, scores, inverses, factors, survivals, states, updates, out, length, heads, group, slices,
    CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """For a slice of the values: fill `out`, or else each chunk's S and U, which the gradients need."""
    row, head, piece = _locate(heads, slices)
    chunks, column = tl.cdiv(length, CHUNK), piece * VALUES
    survivals += (row.to(tl.int64) * heads + head) * chunks
    state = tl.zeros((VALUES, KEYS), tl.float32)
    for chunk in tl.range(chunks, num_stages=STAGES):
        start = chunk * CHUNK
        survival = tl.load(survivals + chunk)
        k_tile = load(k, row, head // group, start, 0, length, CHUNK, KEYS)
        rounded = state.to(k_tile.dtype)
        update = load(v, row, head, start, column, length, CHUNK, VALUES).T.to(tl.float32)
        update *= _line(factors, row, head, chunk, BETA, CHUNK)[None, :]
        if inverses is not None:
            update -= dot(rounded, k_tile.T) * _line(factors, row, head, chunk, ERASE, CHUNK)[None, :]
            update = dot(update, load(inverses, row, head, start, 0, length, CHUNK, CHUNK).T)
        if out is None:
            first = (chunk * slices + piece) * VALUES
            store(states, rounded, row, head, first, 0, first + VALUES)
            store(updates, update.to(k_tile.dtype).T, row, head, start, column, length)
        else:
            read = dot(rounded, load(q, row, head // group, start, 0, length, CHUNK, KEYS).T)
            read *= _line(factors, row, head, chunk, READ, CHUNK)[None, :]
            read = dot(update, load(scores, row, head, start, 0, length, CHUNK, CHUNK).T, read)
            store(out, read.to(k_tile.dtype).T, row, head, start, column, length)
        state = dot(update * _line(factors, row, head, chunk, WRITE, CHUNK)[None, :], k_tile, state * survival)


@triton.jit(do_not_specialize=["length", "heads", "group", "slices"])
def scan_backward(
    q, k, grad, scores, inverses, factors, survivals, grad_states, errors, length, heads, group, slices,
    CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Fill `grad_states` with the gradient of the state after each chunk, and `errors` with that of `beta * V`."""
    row, head, piece = _locate(heads, slices)
    chunks, column = tl.cdiv(length, CHUNK), piece * VALUES
    survivals += (row.to(tl.int64) * heads + head) * chunks
    state = tl.zeros((VALUES, KEYS), tl.float32)
    for step in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - step
        start, first = chunk * CHUNK, (chunk * slices + piece) * VALUES
        survival = tl.load(survivals + chunk)
        k_tile = load(k, row, head // group, start, 0, length, CHUNK, KEYS)
        grad_tile = load(grad, row, head, start, column, length, CHUNK, VALUES).T
        rounded = state.to(k_tile.dtype)
        store(grad_states, rounded, row, head, first, 0, first + VALUES)
        error = dot(rounded, k_tile.T) * _line(factors, row, head, chunk, WRITE, CHUNK)[None, :]
        error = dot(grad_tile, load(scores, row, head, start, 0, length, CHUNK, CHUNK), error)
        if inverses is not None:
            error = dot(error, load(inverses, row, head, start, 0, length, CHUNK, CHUNK))
        store(errors, error.to(k_tile.dtype).T, row, head, start, column, length)
        read = grad_tile.to(tl.float32) * _line(factors, row, head, chunk, READ, CHUNK)[None, :]
        state = dot(read, load(q, row, head // group, start, 0, length, CHUNK, KEYS), state * survival)
        if inverses is not None:
            state = dot(error * -_line(factors, row, head, chunk, ERASE, CHUNK)[None, :], k_tile, state)


@triton.jit(do_not_specialize=["length", "heads", "group", "slices", "padded"])
def scan_gradients(
    q, k, v, grad, updates, errors, states, grad_states, factors, survivals, positions, dq, dk, dv, dg, dbeta,
    scale, length, heads, group, slices, padded,
    CHUNK: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    """All gradients of one chunk and head. Three passes over the values keep the sums within the registers."""
    chunks = tl.cdiv(length, CHUNK)
    row, head, chunk = _locate(heads, chunks)
    start, token, first = chunk * CHUNK, tl.arange(0, CHUNK), chunk * padded
    pair = row.to(tl.int64) * heads + head
    factors += pair * chunks * (LINES * CHUNK)
    rate = _line(factors, row, head, chunk, BETA, CHUNK)

    # The keys' terms through the states before and after the chunk.
    written, erased = tl.zeros((CHUNK, KEYS), tl.float32), tl.zeros((CHUNK, KEYS), tl.float32)
    carried, d_rate = tl.zeros((VALUES,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for column in range(0, slices * VALUES, VALUES):
        state = load(states, row, head, first + column, 0, first + padded, VALUES, KEYS)
        grad_state = load(grad_states, row, head, first + column, 0, first + padded, VALUES, KEYS)
        error = load(errors, row, head, start, column, length, CHUNK, VALUES)
        written = dot(load(updates, row, head, start, column, length, CHUNK, VALUES), grad_state, written)
        if DELTA:
            erased = dot(error, state, erased)
        carried += _row_dots(state, grad_state)
        d_rate += _row_dots(error, load(v, row, head, start, column, length, CHUNK, VALUES))
        store(dv, error.to(tl.float32) * rate[:, None], row, head, start, column, length)
    k_tile = load(k, row, head // group, start, 0, length, CHUNK, KEYS)
    log_decay = _line(factors, row, head, chunk, LOG_DECAY, CHUNK)
    document = _line(factors, row, head, chunk, DOCUMENT, CHUNK)
    k_norm = _line(factors, row, head, chunk, K_NORM, CHUNK)
    d_keys = written * _line(factors, row, head, chunk, WRITE, CHUNK)[:, None]
    # A log decay counts for `d_earlier` of the tokens before it, and for `d_later` of itself and those after.
    d_earlier, d_later = _row_dots(d_keys, k_tile), tl.zeros((CHUNK,), tl.float32)
    if DELTA:
        erased *= tl.where(document == 0, tl.exp(log_decay) * k_norm, 0.0)[:, None]
        along = _row_dots(erased, k_tile)
        d_keys -= erased * rate[:, None]
        d_rate -= along
        d_later -= along * rate

    # The terms within the chunk: the gradients of Q @ K.T and K @ K.T.
    d_qk, d_kk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for column in range(0, slices * VALUES, VALUES):
        update = load(updates, row, head, start, column, length, CHUNK, VALUES)
        d_qk = dot(load(grad, row, head, start, column, length, CHUNK, VALUES), update.T, d_qk)
        if DELTA:
            d_kk = dot(load(errors, row, head, start, column, length, CHUNK, VALUES), update.T, d_kk)
    q_tile = load(q, row, head // group, start, 0, length, CHUNK, KEYS)
    q_norm = _line(factors, row, head, chunk, Q_NORM, CHUNK)
    decays, below = _decays(log_decay, document) * k_norm[None, :], token[:, None] > token[None, :]
    d_qk *= decays * q_norm[:, None]
    if DELTA:
        d_kk = tl.where(below, d_kk * decays * -k_norm[:, None], 0.0)
        d_decays = d_kk * dot(k_tile, k_tile.T)
        d_rate += tl.sum(d_decays, 1)
        d_decays *= rate[:, None]
        d_kk = (d_kk * rate[:, None]).to(k_tile.dtype)
        d_decays += tl.where(below, d_qk * dot(q_tile, k_tile.T), 0.0)
    else:
        d_decays = tl.where(below, d_qk * dot(q_tile, k_tile.T), 0.0)
    d_later += tl.sum(d_decays, 1) - tl.sum(d_decays, 0)
    d_qk = d_qk.to(k_tile.dtype)
    d_keys = dot(d_qk.T, q_tile, d_keys)
    if DELTA:
        d_keys = dot(d_kk.T, k_tile, dot(d_kk, k_tile, d_keys))
        d_keys -= k_tile.to(tl.float32) * (_row_dots(d_keys, k_tile) * k_norm * k_norm)[:, None]
    store(dk, d_keys, row, head, start, 0, length)

    # The queries.
    d_queries = tl.zeros((CHUNK, KEYS), tl.float32)
    for column in range(0, slices * VALUES, VALUES):
        state = load(states, row, head, first + column, 0, first + padded, VALUES, KEYS)
        d_queries = dot(load(grad, row, head, start, column, length, CHUNK, VALUES), state, d_queries)
    d_queries *= _line(factors, row, head, chunk, READ, CHUNK)[:, None]
    d_later += _row_dots(d_queries, q_tile)
    d_queries = dot(d_qk, k_tile, d_queries)
    if DELTA:
        q_norm /= scale
        d_queries -= q_tile.to(tl.float32) * (_row_dots(d_queries, q_tile) * q_norm * q_norm)[:, None]
    store(dq, d_queries, row, head, start, 0, length)

    terms = tl.where(below, d_earlier[None, :], d_later[None, :])
    d_step = tl.sum(tl.where(document[:, None] == document[None, :], terms, 0.0), 1)
    d_step += tl.sum(carried) * tl.load(survivals + pair * chunks + chunk)
    index, inside = row.to(tl.int64) * length + start + token, start + token < length
    if positions is not None:
        d_step = tl.where(tl.load(positions + index, inside, 1) == 0, 0.0, d_step)
    tl.store(dg + index * heads + head, d_step, inside)
    tl.store(dbeta + index * heads + head, d_rate, inside)


class Prepared(NamedTuple):
    """What `scan_prepare` makes."""

    scores: Tensor
    factors: Tensor
    survivals: Tensor
    inverses: Tensor | None = None


def _launch(kernel: Any, tiling: Tiling, programs: int, k: Tensor, v: Tensor, *arguments: Any, **named: Any) -> None:
    """`programs` for each row and head."""
    rows, length, heads, _ = v.shape
    kernel[(rows * heads * programs,)](
        *arguments,
        **named,
        length=length,
        heads=heads,
        group=heads // k.shape[2],
        CHUNK=tilings_for(k, v).chunk,
        KEYS=padded_width(k.shape[3]),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def _describe(tokens: int, width: int, *tensors: Tensor | None) -> list[Any]:
    return [None if x is None else describe(x, tokens, width, has_copy_engine(x)) for x in tensors]


def _slice_width(tiling: Tiling, v: Tensor) -> int:
    return min(tiling.values, padded_width(v.shape[3]))


def _scan(
    kernel: Any,
    tiling: Tiling,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    prepared: Prepared,
    states: Tensor | None,
    *results: Tensor | None,
) -> None:
    """`results` are shaped like `v`."""
    chunk, keys, values = prepared.scores.shape[3], padded_width(k.shape[3]), _slice_width(tiling, v)
    slices = ceil_div(v.shape[3], values)
    _launch(
        kernel, tiling, slices, k, v,
        *_describe(chunk, keys, q, k),
        *_describe(chunk, values, v),
        *_describe(chunk, chunk, prepared.scores, prepared.inverses),
        describe(prepared.factors.transpose(1, 2), 1, chunk, has_copy_engine(k)),
        prepared.survivals,
        *_describe(values, keys, states),
        *_describe(chunk, values, *results),
        slices=slices, VALUES=values, STAGES=tiling.stages,
    )  # fmt: skip


def forward(
    qkv: tuple[Tensor, ...],
    g: Tensor,
    beta: Tensor,
    positions: Tensor | None,
    scale: float,
    eps: float,
    out: Tensor,
    prepared: Prepared,
) -> None:
    """Fill `out` and `prepared`."""
    q, k, v = map(addressable, qkv)
    tilings = tilings_for(k, v)
    _launch(
        scan_prepare, tilings.prepare, prepared.survivals.shape[2], k, v,
        *_describe(tilings.chunk, padded_width(k.shape[3]), q, k),
        g, beta, positions,
        *_describe(tilings.chunk, tilings.chunk, prepared.scores, prepared.inverses),
        prepared.factors, prepared.survivals, scale, eps,
    )  # fmt: skip
    _scan(scan_forward, tilings.forward, q, k, v, prepared, None, None, out)


def backward(
    grad: Tensor,
    qkv: tuple[Tensor, ...],
    positions: Tensor | None,
    scale: float,
    prepared: Prepared,
    gradients: list[Tensor],
) -> None:
    """Fill the gradients of q, k, v, g and beta. The states are recomputed, since they are larger than v."""
    grad, q, k, v = map(addressable, (grad, *qkv))
    (rows, length, heads, dim), (key_heads, key_dim) = v.shape, k.shape[2:]
    tilings, chunks = tilings_for(k, v), prepared.survivals.shape[2]
    chunk, keys, values = tilings.chunk, padded_width(key_dim), _slice_width(tilings.gradients, v)
    padded = ceil_div(dim, _slice_width(tilings.forward, v)) * _slice_width(tilings.forward, v)
    states, grad_states = (v.new_empty(rows, heads, chunks * padded, keys).transpose(1, 2) for _ in range(2))
    updates, errors = v.new_empty(v.shape), v.new_empty(v.shape)
    _scan(scan_forward, tilings.forward, q, k, v, prepared, states, updates, None)
    _scan(scan_backward, tilings.backward, q, k, grad, prepared, grad_states, errors)

    dq, dk, dv, dg, dbeta = gradients
    by_head = [x if heads == key_heads else x.new_empty(rows, length, heads, key_dim) for x in (dq, dk)]
    _launch(
        scan_gradients, tilings.gradients, chunks, k, v,
        *_describe(chunk, keys, q, k),
        *_describe(chunk, values, v, grad, updates, errors),
        *_describe(values, keys, states, grad_states),
        prepared.factors, prepared.survivals, positions,
        *_describe(chunk, keys, *by_head),
        *_describe(chunk, values, dv),
        dg, dbeta, scale,
        slices=ceil_div(dim, values), padded=padded, VALUES=values, DELTA=prepared.inverses is not None,
    )  # fmt: skip
    if heads != key_heads:
        for parts, total in zip(by_head, (dq, dk), strict=True):
            torch.sum(parts.unflatten(2, (key_heads, -1)), 3, out=total)
