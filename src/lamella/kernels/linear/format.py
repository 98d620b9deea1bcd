"""Weight formats: how a linear layer's matmuls are computed. The base class is the dense format."""

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from lamella.kernels import backend
from lamella.kernels.linear.waves import linear_in_waves, multiply_in_waves
from lamella.kernels.operators import operator

LowRank = tuple[Tensor, Tensor]
"""`[tokens, rank]` and `[rank, features]`: an adapter's term, whose matmul is added to the weight's."""


class WeightFormat:
    """A format that only stores its weight differently overrides `dequantize`. One with its own matmuls overrides more.

    The methods take `[tokens, features]`, and run inside autograd Functions. `kept` is what a forward step returns
    after its output.
    """

    name = "dense"
    alignment = 1
    """Both sides of a weight, and of each shard of it, must be multiples of this."""
    rounds_inputs = False
    """If so, a matmul is not linear, and cannot take a sum that is still spread over ranks."""
    packed = False
    """If so, the weight is frozen and stored as bytes, `[..., outputs, bytes]`. See `kernels/quant/packed.py`."""
    input_itemsize: int | None = None
    """Of the input as `forward` keeps it, if that is not in its own dtype."""
    kept_if_frozen = 0
    """How many tensors `forward` keeps for a weight that does not train."""
    recomputes_mlp = True
    """Whether `mlp_forward` can keep nothing, and leave it to `mlp_backward` to make the first matmul again."""
    mlp_working = 3.0
    """What `mlp_backward` allocates for a token, in widths of the MLP."""

    def check(self, weight: Tensor, x: Tensor | None = None) -> None:
        """Raise a `UserError` if this weight, or the device of `x`, cannot take the format."""

    def shape(self, weight: Tensor) -> tuple[int, ...]:
        """Of the weight as floats."""
        return tuple(weight.shape)

    def dequantize(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """The weight as floats. It is made again for the backward pass, and never kept."""
        return weight

    def forward(self, x: Tensor, weight: Tensor, trains: bool, low_rank: LowRank | None = None) -> list[Tensor]:
        """`x @ weight.T`, then what `backward` needs."""
        return [_matmul(x, self.dequantize(weight, x.dtype), low_rank), *[x] * trains]

    def backward(
        self, grad: Tensor, weight: Tensor, kept: list[Tensor], for_x: bool, low_rank: LowRank | None = None
    ) -> tuple[Any, Any]:
        """The gradients of `x` and of the weight, or None for one that is not needed."""
        grad_x = _matmul(grad, self.dequantize(weight, grad.dtype).T, low_rank) if for_x else None
        return grad_x, grad.T @ kept[0] if kept else None

    def fuses_mlp(self, x: Tensor, gate_up: Tensor, down: Tensor) -> bool:
        """Whether the two methods below can take these, without adapters."""
        return True

    def mlp_forward(self, x: Tensor, gate_up: Tensor, down: Tensor, trains: bool, keep: bool) -> list[Tensor]:
        """A whole SwiGLU layer, then what `mlp_backward` needs. That is never the activation."""
        outputs = gated_linears(x, self.dequantize(gate_up, x.dtype), self.dequantize(down, x.dtype), keep)
        return [*outputs, *[x] * (trains and keep)]

    def mlp_backward(
        self, grad: Tensor, gate_up: Tensor, down: Tensor, kept: list[Any], wanted: list[bool]
    ) -> list[Tensor]:
        """The `wanted` ones of the gradients of `x` and of the two weights. After `keep=False`, give `[None, x]`."""
        gate_up, down = self.dequantize(gate_up, grad.dtype), self.dequantize(down, grad.dtype)
        return gated_linears_backward(grad, gate_up, down, kept[0], kept[1] if len(kept) > 1 else None, wanted)


DENSE = WeightFormat()


def _matmul(x: Tensor, weight: Tensor, low_rank: LowRank | None) -> Tensor:
    return linear_in_waves(x, weight) if low_rank is None else _sum_of_linears(x, weight.T, *low_rank)


@operator(lambda x, weight, narrow, factor: x.new_empty(x.shape[0], weight.shape[1]))
def _sum_of_linears(x: Tensor, weight: Tensor, narrow: Tensor, factor: Tensor) -> Tensor:
    """The thin matmul goes first: the large one is bound by arithmetic, and reads what it adds to almost for free.

    As an operator it stays in place under the compiler, which would otherwise copy the thin matmul's result.
    """
    return torch.mm(narrow, factor, out=x.new_empty(x.shape[0], weight.shape[1])).addmm_(x, weight)


def _overlaps(x: Tensor, *others: Tensor) -> bool:
    """Whether the activation is made inside the matmul. For as few rows as a decoding step has, cuBLAS is faster."""
    return len(x) > 128 and backend.suits_hopper_matmul(x, *others) and backend.has_gluon(x.device)


def _new_outputs(x: Tensor, gate_up_weight: Tensor, down_weight: Tensor, keep: bool, *_: Any) -> list[Tensor]:
    weights = [down_weight, gate_up_weight] if keep else [down_weight]
    return [x.new_empty(x.shape[0], weight.shape[0]) for weight in weights]


@operator(_new_outputs)
def gated_linears(
    x: Tensor, gate_up_weight: Tensor, down_weight: Tensor, keep: bool, gelu: bool = False
) -> list[Tensor]:
    """The layer's output and, with `keep`, its first matmul. `gelu` puts GELU's tanh form in place of SiLU."""
    from lamella.kernels.mlp import gated_triton

    outputs = _new_outputs(x, gate_up_weight, down_weight, keep)
    activation = x.new_empty(len(x), down_weight.shape[1])
    if _overlaps(x, gate_up_weight, activation):
        from lamella.kernels.mlp import swiglu_gluon

        swiglu_gluon.gate_up(x, gate_up_weight[None], outputs[1] if keep else None, activation, gelu=gelu)
    else:
        gate_up = outputs[1] if keep else x.new_empty(len(x), len(gate_up_weight))
        gated_triton.forward(torch.mm(x, gate_up_weight.T, out=gate_up), None, activation, gelu)
    torch.mm(activation, down_weight.T, out=outputs[0])
    return outputs


def _through_down(
    grad: Tensor, down_weight: Tensor, gate_up: Tensor, out: Tensor, for_down: bool, gelu: bool
) -> list[Tensor]:
    """Fill `out`, which may be `gate_up`, with the gradient of `gate_up`. Return that of `down_weight` if wanted."""
    from lamella.kernels.mlp import gated_triton

    def new_activation() -> Tensor:
        return grad.new_empty(len(grad), down_weight.shape[1])

    if _overlaps(grad, down_weight, gate_up):
        from lamella.kernels.mlp import swiglu_gluon

        activation = new_activation() if for_down else None
        swiglu_gluon.down_gradient(grad, down_weight[None], gate_up, out, activation, gelu=gelu)
        return [] if activation is None else [multiply_in_waves(grad.T, activation.T)]
    scratch, gradients = new_activation(), []
    if for_down:
        gated_triton.forward(gate_up, None, scratch, gelu)
        gradients.append(multiply_in_waves(grad.T, scratch.T))
    gated_triton.backward(torch.mm(grad, down_weight, out=scratch), gate_up, None, out, gelu=gelu)
    return gradients


def _new_gradients(grad: Tensor, gate_up_weight: Tensor, down_weight: Tensor, *rest: Any) -> list[Tensor]:
    shapes = [(grad.shape[0], gate_up_weight.shape[1]), gate_up_weight.shape, down_weight.shape]
    return [grad.new_empty(shape) for shape in compress(shapes, rest[2])]


@operator(_new_gradients)
def gated_linears_backward(
    grad: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    gate_up: Tensor | None,
    x: Tensor | None,
    wanted: list[bool],
    gelu: bool = False,
) -> list[Tensor]:
    """The `wanted` ones of the gradients of `x` and of the two weights."""
    for_x, for_gate_up, for_down = wanted
    if gate_up is None:
        assert x is not None
        # No one else sees this result, so its gradient can take its place.
        gate_up = grad_gate_up = multiply_in_waves(x, gate_up_weight)
    else:
        grad_gate_up = gate_up.new_empty(gate_up.shape)
    gradients = _through_down(grad, down_weight, gate_up, grad_gate_up, for_down, gelu)
    if for_gate_up and x is not None:
        gradients.insert(0, multiply_in_waves(grad_gate_up.T, x.T))
    if for_x:
        gradients.insert(0, multiply_in_waves(grad_gate_up, gate_up_weight.T))
    return gradients
