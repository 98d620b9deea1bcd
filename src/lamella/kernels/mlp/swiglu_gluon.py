# mypy: allow-untyped-defs
"""The two matmuls of a gated MLP, or of its experts, that compute the activation or its derivative as they finish."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lamella.kernels.linear.matmul_gluon import PIECE_COLUMNS, STRIP, Groups, launch, run, store_strip, strip_layout
from lamella.kernels.mlp.swiglu_triton import swiglu, swiglu_backward, unpack
from lamella.kernels.sizes import ceil_div


@gluon.jit
def _of_rows(x, place, INDEX: gl.constexpr, layout: gl.constexpr):
    return x + place[0] + gl.arange(0, STRIP, gl.SliceLayout(1, layout)) + INDEX * STRIP


@gluon.jit
def _finish_gate_up(strip, words, place, INDEX: gl.constexpr, arguments, WIDTH: gl.constexpr):
    pairs, activation, scales = arguments[0], arguments[1], arguments[2]
    layout: gl.constexpr = strip_layout(PIECE_COLUMNS // 2, 4)
    both = strip.load(strip_layout(PIECE_COLUMNS, 8))
    if pairs is not None:
        store_strip(pairs, both, place, INDEX, WIDTH, WIDTH)
    gate, up = both.to(gl.float32).reshape([STRIP, PIECE_COLUMNS // 2, 2]).split()
    values = gl.convert_layout(swiglu(gate, up, True, arguments[3]), layout, True)
    if scales is not None:
        values *= gl.load(_of_rows(scales, place, INDEX, layout))[:, None]
    store_strip(activation, values, (place[0], place[1] // 2, place[2]), INDEX, WIDTH // 2, WIDTH // 2)


@gluon.jit
def _finish_down(strip, words, place, INDEX: gl.constexpr, arguments, WIDTH: gl.constexpr):
    grad_pairs, activation, scales, grad_scales = arguments[0], arguments[1], arguments[2], arguments[3]
    layout: gl.constexpr = strip_layout(PIECE_COLUMNS, 4)
    grad = strip.load(layout).to(gl.float32)
    gate, up = unpack(words)
    scaled = grad if scales is None else grad * gl.load(_of_rows(scales, place, INDEX, layout))[:, None]
    grad_gate, grad_up, values = swiglu_backward(scaled, gate, up, True, arguments[6])
    if arguments[5]:
        store_strip(grad_pairs, grad_gate, place, INDEX, WIDTH, 2 * WIDTH)
        store_strip(grad_pairs + WIDTH, grad_up, place, INDEX, WIDTH, 2 * WIDTH)
    else:
        both = gl.join(grad_gate, grad_up).reshape([STRIP, 2 * PIECE_COLUMNS])
        both = gl.convert_layout(both, strip_layout(2 * PIECE_COLUMNS, 8), True)
        store_strip(grad_pairs, both, (place[0], 2 * place[1], place[2]), INDEX, 2 * WIDTH, 2 * WIDTH)
    if activation is not None:
        store_strip(activation, values, place, INDEX, WIDTH, WIDTH)
    if scales is not None:
        terms = grad * values
        if WIDTH % PIECE_COLUMNS != 0:
            column = gl.arange(0, PIECE_COLUMNS, gl.SliceLayout(0, layout))[None, :]
            terms = gl.where(column < WIDTH - place[1], terms, 0.0)
        line = grad_scales + place[1] // PIECE_COLUMNS * arguments[4]
        gl.store(_of_rows(line, place, INDEX, layout), gl.sum(terms, 1), place[1] < WIDTH)


@gluon.jit(do_not_specialize=["rows"])
def overlapped_gate_up(
    x, weight, ends, owners, rows, pairs, activation, scales, GELU: gl.constexpr, SHAPE: gl.constexpr
):
    run(x, weight, ends, owners, rows, _finish_gate_up, None, (pairs, activation, scales, GELU), SHAPE)


@gluon.jit(do_not_specialize=["rows"])
def overlapped_down_gradient(
    grad, weight, ends, owners, rows, pairs, grad_pairs, activation, scales, grad_scales,
    HALVES: gl.constexpr, GELU: gl.constexpr, SHAPE: gl.constexpr,
):  # fmt: skip
    run(
        grad, weight, ends, owners, rows, _finish_down, pairs,
        (grad_pairs, activation, scales, grad_scales, rows, HALVES, GELU), SHAPE,
    )  # fmt: skip


def gate_up(
    x: Tensor, weight: Tensor, pairs: Tensor | None, activation: Tensor, *,
    groups: Groups = (None, None), scales: Tensor | None = None, halves: bool = False, gelu: bool = False,
) -> None:  # fmt: skip
    """Fill `pairs` with `x @ weight.T`, each gate beside its up, and `activation` with their SwiGLU times `scales`."""
    launch(overlapped_gate_up, x, weight, groups, True, pairs, activation, scales, gelu, halves=halves)


def down_gradient(
    grad: Tensor, weight: Tensor, pairs: Tensor, grad_pairs: Tensor, activation: Tensor | None, *,
    groups: Groups = (None, None), scales: Tensor | None = None, halves: bool = False, gelu: bool = False,
) -> Tensor | None:  # fmt: skip
    """Fill `activation`, and `grad_pairs`, where the scaled activation's gradient is `grad @ weight`.

    Return the gradient of `scales`. `grad_pairs` may be `pairs`; with `halves` its gates come before its ups.
    """
    parts = None if scales is None else scales.new_empty(ceil_div(weight.shape[2], PIECE_COLUMNS.value), len(grad))
    rest = pairs.view(torch.int32), grad_pairs, activation, scales, parts, halves, gelu
    launch(overlapped_down_gradient, grad, weight, groups, False, *rest)
    return None if parts is None else parts.sum(0)
