"""Weight formats that have grouped matmuls of their own. The experts dequantize any other format."""

from typing import NamedTuple

from torch import Tensor

from lamella.kernels.linear.format import WeightFormat
from lamella.kernels.moe.permute import Routes


class Gating(NamedTuple):
    """An activation that the kernels know."""

    halves: bool
    """Whether all gates come before all ups. Otherwise they alternate."""
    clamp: tuple[float, ...]
    """The `alpha` and the `limit` of a `ClampedSwiglu`. It is empty for SwiGLU."""


class GroupedFormat(WeightFormat):
    """A weight comes as it is stored: `[experts, outputs, inputs]` if `by_output`, else `[experts, inputs, outputs]`.

    With tiled routes it is contiguous, and its sides are multiples of 8 and at least `alignment`.
    """

    def grouped_linear(self, x: Tensor, weight: Tensor, routes: Routes, by_output: bool) -> Tensor:
        raise NotImplementedError

    def mixture(
        self,
        x: Tensor,
        gate_up: Tensor,
        down: Tensor,
        biases: Tensor | None,
        scales: Tensor,
        routes: Routes,
        gating: Gating,
        by_output: bool,
    ) -> Tensor:
        """The whole layer over tiled routes, from `[tokens, hidden]` to the same. `biases` has a row for each tile."""
        raise NotImplementedError

    def mixture_bytes(self, hidden: int, width: int, itemsize: int) -> tuple[int, int]:
        """What `mixture` keeps for each row, and what its backward pass adds."""
        raise NotImplementedError

    def cast_bytes(self, outputs: int, inputs: int) -> int:
        """Of the copy of one expert's weight that exists during a matmul."""
        raise NotImplementedError
