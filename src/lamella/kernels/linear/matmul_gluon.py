# mypy: allow-untyped-defs, disable-error-code="assignment"
"""A bf16 matmul for Hopper, whose tiles are finished by warps of their own while the tensor cores go on.

In a program, one warp loads operands, two groups of four warps multiply half of a tile's rows each, and a third group
finishes the tile before: it takes that from shared memory, and reads and writes global memory at its own pace. Half of
a tile's columns wait in registers until the middle of the next tile, which leaves room for one more stage of operands.

A weight is `[experts, ...]`. With `owners` each tile of rows has its own expert, and `ends[-1]` rows are in use. With
only `ends`, the result is each expert's `x.T @ weight` over the rows that it has of both.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from lamella.kernels import backend, rings_gluon as rings
from lamella.kernels.sizes import ceil_div
from lamella.kernels.tiles_triton import corner_in_bands

ROWS, COLUMNS, DEPTH, STAGES = gl.constexpr(128), gl.constexpr(256), gl.constexpr(64), gl.constexpr(4)
# A tile is handed over in four pieces, and a piece is finished in strips of rows, so that the registers hold it.
PIECE_ROWS, PIECE_COLUMNS, STRIP = gl.constexpr(64), gl.constexpr(128), gl.constexpr(8)
STRIPS = gl.constexpr(PIECE_ROWS.value // STRIP.value)

Groups = tuple[Tensor | None, Tensor | None]
"""`ends` and `owners`."""


# In these functions a problem is the result's rows, `ends`, `owners` and the number of tiles. SHAPE is the result's
# width, the depth of the sum, whether the weight is transposed, and the number of results.
@gluon.jit
def _locate(tile, problem, SHAPE: gl.constexpr):
    """A tile's expert, row and column, and the start and the number of steps of its sum."""
    ACROSS: gl.constexpr = (SHAPE[0] + COLUMNS - 1) // COLUMNS
    down, expert, start, steps = gl.cdiv(problem[0], ROWS), 0, 0, (SHAPE[1] + DEPTH - 1) // DEPTH
    if problem[2] is not None:
        row, column = tile // ACROSS, tile % ACROSS
        expert = gl.load(problem[2] + row)
    else:
        if problem[1] is not None:
            expert, tile = tile // (down * ACROSS), tile % (down * ACROSS)
            start = gl.load(problem[1] + expert - 1, expert > 0, 0)
            steps = (gl.load(problem[1] + expert) - start) // DEPTH
        row, column = corner_in_bands(tile, down, ACROSS)
    return expert, row * ROWS, column * COLUMNS, start, steps


@gluon.jit
def _load(x, weight, operands, weights, problem, SHAPE: gl.constexpr):
    count = 0
    for tile in range(gl.program_id(0), problem[3], gl.num_programs(0)):
        expert, row, column, start, steps = _locate(tile, problem, SHAPE)
        for k in range(start, start + steps * DEPTH, DEPTH):
            if len(weight.block_shape) == 2:
                rings.fill(operands, count, x, [k, row], weight.block_type.nbytes)
                rings.fill_beside(operands, count, weights, weight, [k, column])
            else:
                rings.fill(operands, count, x, [row, k], weight.block_type.nbytes)
                if len(weight.block_shape) == 4:
                    rings.fill_beside(operands, count, weights, weight, [expert, column // 2, 0, k])
                elif SHAPE[2]:
                    rings.fill_beside(operands, count, weights, weight, [expert, column, k])
                else:
                    rings.fill_beside(operands, count, weights, weight, [expert, k, column])
            count += 1


@gluon.jit
def _accumulate(total, operands, weights, first, start, stop, HALF: gl.constexpr, TRANSPOSED: gl.constexpr):
    """The steps from `start` to `stop` of a sum that began at `first`. The last is still running at the end."""
    for count in range(start, stop):
        if operands[0].shape[1] == ROWS:
            left = rings.wait_full(operands, count).slice(HALF * PIECE_ROWS, PIECE_ROWS)
        else:
            left = rings.wait_full(operands, count).slice(HALF * PIECE_ROWS, PIECE_ROWS, 1).permute([1, 0])
        if TRANSPOSED:
            right = rings.at(weights, count).reshape([COLUMNS, DEPTH]).permute([1, 0])
        else:
            right = rings.at(weights, count).reshape([DEPTH, COLUMNS])
        total = hopper.warpgroup_mma_wait(1, [hopper.warpgroup_mma(left, right, total, is_async=True)])
        rings.release(operands, gl.maximum(count - 1, 0), count > first)
    return total


@gluon.jit
def _hand_over(pieces, count, piece):
    rings.wait_empty(pieces, count).store(piece)
    rings.publish(pieces, count)


@gluon.jit
def _multiply(operands, weights, pieces, problem, HALF: gl.constexpr, SHAPE: gl.constexpr):
    # Instructions of 256 columns need more registers than a program of 512 threads may start with.
    layout: gl.constexpr = rings.product_layout(PIECE_COLUMNS)
    held, first, handed = gl.zeros([PIECE_ROWS, PIECE_COLUMNS], gl.bfloat16, layout), 0, 0
    for tile in range(gl.program_id(0), problem[3], gl.num_programs(0)):
        steps = _locate(tile, problem, SHAPE)[4]
        total = gl.zeros([PIECE_ROWS, COLUMNS], gl.float32, layout)
        total = _accumulate(total, operands, weights, first, first, first + steps // 2, HALF, SHAPE[2])
        if handed > 0:
            _hand_over(pieces, handed - 2 + HALF, held)
        total = _accumulate(total, operands, weights, first, first + steps // 2, first + steps, HALF, SHAPE[2])
        total = hopper.warpgroup_mma_wait(0, [total])
        first += steps
        rings.release(operands, gl.maximum(first - 1, 0), steps > 0)
        left, right = total.reshape([PIECE_ROWS, 2, PIECE_COLUMNS]).permute([0, 2, 1]).split()
        held = gl.convert_layout(right, layout, True).to(gl.bfloat16)
        _hand_over(pieces, handed + HALF, gl.convert_layout(left, layout, True).to(gl.bfloat16))
        handed += 4
    if handed > 0:
        _hand_over(pieces, handed - 2 + HALF, held)


@gluon.jit
def _piece(count, problem, SHAPE: gl.constexpr):
    """Where this program's piece lies: its row and column, and the number of rows that the result has from there on."""
    tile = gl.program_id(0) + count // 4 * gl.num_programs(0)
    expert, row, column, _, _ = _locate(gl.minimum(tile, gl.maximum(problem[3] - 1, 0)), problem, SHAPE)
    row += count % 2 * PIECE_ROWS
    rows = gl.where(tile < problem[3], problem[0] - row, 0)
    if problem[2] is None:
        row += expert * problem[0]
    return row, column + count // 2 % 2 * PIECE_COLUMNS, rows


@gluon.jit
def _fetch(words, place, INDEX: gl.constexpr, WIDTH: gl.constexpr):
    pointers, inside = _strip(words, place, INDEX, WIDTH, WIDTH, PIECE_COLUMNS, strip_layout(PIECE_COLUMNS, 4))
    return gl.load(pointers, inside)


@gluon.jit
def _finish_all(finish: gl.constexpr, words, arguments, pieces, problem, SHAPE: gl.constexpr):
    place, fetched = _piece(0, problem, SHAPE), ()
    if words is not None:
        for i in gl.static_range(STRIPS):
            fetched += (_fetch(words, place, i, SHAPE[0]),)
    for count in range(4 * gl.cdiv(problem[3] - gl.program_id(0), gl.num_programs(0))):
        ahead, piece, following = _piece(count + 1, problem, SHAPE), rings.wait_full(pieces, count), ()
        for i in gl.static_range(STRIPS):
            if words is None:
                finish(piece.slice(i * STRIP, STRIP), None, place, i, arguments, SHAPE[0])
            else:
                finish(piece.slice(i * STRIP, STRIP), fetched[i], place, i, arguments, SHAPE[0])
                following += (_fetch(words, ahead, i, SHAPE[0]),)
        rings.release(pieces, count)
        place, fetched = ahead, following


@gluon.jit
def run(x, weight, ends, owners, rows, finish: gl.constexpr, words, arguments, SHAPE: gl.constexpr):
    """Call `finish(strip, its words, place, index, arguments, width)` on each strip of the result, in shared memory.

    `words` is None, or has an int32 for each element of the result. Those are read a piece ahead.
    """
    if owners is not None:
        rows = gl.load(ends + weight.shape[0] - 1)
    tiles = gl.cdiv(rows, ROWS) * ((SHAPE[0] + COLUMNS - 1) // COLUMNS) * SHAPE[3]
    operands, weights = rings.new_ring(rings.new_buffers(x, STAGES), 2), rings.new_buffers(weight, STAGES)
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    pieces = rings.new_ring(gl.allocate_shared_memory(gl.bfloat16, [2, PIECE_ROWS, PIECE_COLUMNS], layout), 1)
    gl.warp_specialize(
        [
            (_finish_all, (finish, words, arguments, pieces, (rows, ends, owners, tiles), SHAPE)),
            (_multiply, (operands, weights, pieces, (rows, ends, owners, tiles), gl.constexpr(0), SHAPE)),
            (_multiply, (operands, weights, pieces, (rows, ends, owners, tiles), gl.constexpr(1), SHAPE)),
            (_load, (x, weight, operands, weights, (rows, ends, owners, tiles), SHAPE)),
        ],
        [4, 4, 1],
        [184, 184, 24],
    )


@gluon.constexpr_function
def strip_layout(columns, each):
    """A thread has `each` neighbouring columns."""
    return gl.BlockedLayout([1, each], [32 * each // columns, columns // each], [4, 1], [1, 0])


@gluon.jit
def _strip(
    x, place, INDEX: gl.constexpr, WIDTH: gl.constexpr, STRIDE: gl.constexpr, SPAN: gl.constexpr, layout: gl.constexpr
):
    """Pointers to a strip, and their mask. Strips differ only by constants, which costs no registers."""
    row = gl.arange(0, STRIP, gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, SPAN, gl.SliceLayout(0, layout))[None, :]
    pointers = x + (place[0].to(gl.int64) * STRIDE + place[1]) + (row.to(gl.int64) * STRIDE + column)
    below = gl.where(column < WIDTH - place[1], place[2] - row, 0)
    return pointers + INDEX * STRIP * STRIDE, below > INDEX * STRIP


@gluon.jit
def store_strip(x, values, place, INDEX: gl.constexpr, WIDTH: gl.constexpr, STRIDE: gl.constexpr):
    layout: gl.constexpr = values.type.layout
    pointers, inside = _strip(x, place, INDEX, WIDTH, STRIDE, values.shape[1], layout)
    gl.store(pointers, values, inside)


@gluon.jit
def _finish_copy(strip, words, place, INDEX: gl.constexpr, out, WIDTH: gl.constexpr):
    store_strip(out, strip.load(strip_layout(PIECE_COLUMNS, 8)), place, INDEX, WIDTH, WIDTH)


@gluon.jit(do_not_specialize=["rows"])
def overlapped_matmul(x, weight, ends, owners, rows, out, SHAPE: gl.constexpr):
    run(x, weight, ends, owners, rows, _finish_copy, None, out, SHAPE)


def _launch(
    kernel: Any, operands: tuple[Any, ...], rows: int, rest: tuple[Any, ...], shape: tuple[int, ...], results: int
) -> None:
    processors = backend.multiprocessors(operands[0].base.device)
    tiles = results * ceil_div(rows, ROWS.value) * ceil_div(shape[0], COLUMNS.value)
    constants = tuple(map(gl.constexpr, (*shape, results)))
    kernel[(min(tiles, processors),)](*operands, rows, *rest, constants, num_warps=4, maxnreg=128)


def launch(
    kernel: Any, x: Tensor, weight: Tensor, groups: Groups, transposed: bool, *rest: Any, halves: bool = False
) -> None:
    """Start a kernel that calls `run`. With `halves`, the two halves of the weight's outputs are interleaved."""
    columns, depth = COLUMNS.value, DEPTH.value
    if halves:
        right = rings.describe(weight.unflatten(1, (2, -1)).transpose(1, 2), [1, columns // 2, 2, depth])
    else:
        right = rings.describe(weight, [1, columns, depth] if transposed else [1, depth, columns])
    shape = (weight.shape[1 if transposed else 2], x.shape[1], transposed)
    _launch(kernel, (rings.describe(x, [ROWS.value, depth]), right, *groups), len(x), rest, shape, 1)


def matmul(x: Tensor, weight: Tensor, ends: Tensor, owners: Tensor, transposed: bool) -> Tensor:
    out = x.new_empty(len(x), weight.shape[1 if transposed else 2])
    launch(overlapped_matmul, x, weight, (ends, owners), transposed, out)
    return out


def outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    out = left.new_empty(len(ends), left.shape[1], right.shape[1])
    operands = rings.describe(left, [DEPTH.value, ROWS.value]), rings.describe(right, [DEPTH.value, COLUMNS.value])
    _launch(overlapped_matmul, (*operands, ends, None), left.shape[1], (out,), (right.shape[1], 0, False), len(ends))
    return out
