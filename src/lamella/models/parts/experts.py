"""Routed experts, and the feed-forward layer that is a mixture of them."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor, nn

from lamella.backward.footprint import Footprint
from lamella.kernels.backend import wants_triton
from lamella.kernels.linear.format import DENSE, WeightFormat
from lamella.kernels.linear.projection import Projection
from lamella.kernels.moe.format import GroupedFormat
from lamella.kernels.moe.grouped import fused_gating, mix_experts
from lamella.kernels.moe.permute import TILE_ROWS, sort_by_expert
from lamella.models.experts_config import ExpertsConfig
from lamella.models.initialise import linear_weight
from lamella.models.linear import Adapter
from lamella.models.parts.base import Part, Row, outermost_parts
from lamella.models.parts.mlp import GatedMLP
from lamella.models.parts.router import Router
from lamella.parallel.experts import on_own_tokens, over_experts, within_experts
from lamella.parallel.layout import Split
from lamella.parallel.plan import Plan, joined


class RoutedExperts(Part):
    """Feed-forward layers side by side, as two weights `[experts, outputs, inputs]`."""

    kind = "experts"
    weights = ("gate_up", "down")
    transposed = False
    """Whether they are `[experts, inputs, outputs]`."""
    formats: Mapping[str, WeightFormat] = {}
    """Of those weights that are not dense. A packed one is never transposed."""
    adapter: Adapter | None = None
    count: int
    hidden_size: int
    up_width: int
    width: int
    top_k: int

    def forward(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """For `x` `[..., hidden]`, the sum of the experts in `choices` `[..., k]` times `weights` `[..., k]`."""
        up, down = self._projection(self.weights[0]), self._projection(self.weights[1])
        routes = sort_by_expert(choices.flatten(0, -2), len(down.weight), tiled=wants_triton(x))
        activation, bias = self._activation()
        return mix_experts(x.flatten(0, -2), up, down, routes.arrange(weights), routes, activation, bias).view(x.shape)

    def _activation(self) -> tuple[Callable[[Tensor], Tensor] | None, Tensor | None]:
        """It, or None for SwiGLU over alternating gates and ups; and the bias that is added before it."""
        return None, None

    def adapt(self, adapter: Adapter) -> None:
        """Give each expert two adapters. As in PEFT, its gate and up share one A, and there is no dropout."""
        for name in self.weights:
            weight = self._projection(name).weight
            for factor, parameter in zip("ab", adapter.new_factors(weight, *weight.shape), strict=True):
                self.register_parameter(f"{name}_lora_{factor}", parameter)
        self.adapter = adapter

    def format_of(self, name: str) -> WeightFormat:
        return self.formats.get(name, DENSE)

    def _projection(self, name: str) -> Projection:
        format = self.format_of(name)
        weight = getattr(self, name).mT if self.transposed and not format.packed else getattr(self, name)
        if self.adapter is None:
            return Projection(weight, None, None, format)
        a, b = getattr(self, f"{name}_lora_a"), getattr(self, f"{name}_lora_b")
        return Projection(weight, a, self.adapter.spread(b), format)

    def _has_fused_gating(self) -> bool:
        up, down = map(self._projection, self.weights)
        return fused_gating(up, down, *self._activation()) is not None

    def flops(self, context: float) -> float:
        return 2 * self.top_k * self.hidden_size * (self.up_width + self.width)

    def footprint(self, row: Row) -> Footprint:
        hidden, width, format = self.hidden_size, self.width, self.format_of(self.weights[0])
        own = format if row.on_gpu and isinstance(format, GroupedFormat) else None
        if own and self.adapter is None and self._has_fused_gating():
            kept, working = (size / row.itemsize for size in own.mixture_bytes(hidden, width, row.itemsize))
            matmuls = kept
        elif row.on_gpu and self.adapter is None and not self.formats:
            kept, matmuls, working = hidden + 3 * width, 3 * width, hidden + 2 * width
        else:  # The activation is kept before and after it is weighted.
            kept, matmuls, working = hidden + 4 * width, 2 * width, 2 * hidden + 2 * width
            if own:  # A gradient's two casts, and the input's.
                working += (hidden + 2 * width + max(hidden, 2 * width)) / row.itemsize
        copies = replace(row, tokens=row.tokens * self.top_k).footprint(kept=kept, matmuls=matmuls, working=working)
        padding = replace(row, tokens=self.count * TILE_ROWS * row.on_gpu)
        scratch = self.count * own.cast_bytes(self.up_width, hidden) + padding.size(working) if own else 0
        return replace(copies, fixed=padding.footprint(kept=kept, matmuls=matmuls).kept, scratch=scratch)


class Experts(RoutedExperts):
    """SwiGLU layers. The rows of each one's `gate_up` alternate between gate and up."""

    def __init__(self, count: int, hidden_size: int, width: int, top_k: int) -> None:
        super().__init__()
        self.count, self.hidden_size, self.up_width, self.width, self.top_k = (
            count,
            hidden_size,
            2 * width,
            width,
            top_k,
        )
        self.gate_up = linear_weight(count, 2 * width, hidden_size)
        self.down = linear_weight(count, hidden_size, width)

    def plan(self) -> Plan:
        return Plan(
            tp={"": within_experts({"gate_up": 1, "down": 2, "gate_up_lora_b": 1, "down_lora_a": 2})},
            cp={"": on_own_tokens()},
            ep={"": over_experts()},
            splits=[Split("experts", self.count, ("ep",)), Split("channels of an expert", self.width, ("tp",))],
        )


class MixtureOfExperts(Part):
    """A feed-forward layer over `[rows, length, hidden]` in which each token takes a few experts. None is dropped."""

    def __init__(self, hidden_size: int, config: ExpertsConfig) -> None:
        super().__init__()
        self.router = Router(hidden_size, config)
        self.experts = Experts(config.count, hidden_size, config.width, config.top_k)
        self.shared = GatedMLP(hidden_size, config.shared_width) if config.shared_width else None
        self.shared_gate = nn.Linear(hidden_size, 1, bias=False) if config.shared_width else None

    def forward(self, x: Tensor, balance: Tensor | None = None) -> Tensor:
        """`balance` `[rows, length]` is each token's weight in the balancing loss. Zero leaves it out of all counts."""
        out = self.experts(x, *self.router(x, balance))
        if self.shared is None or self.shared_gate is None:
            return out
        return out + self.shared_gate(x).sigmoid() * self.shared(x)

    def footprint(self, row: Row) -> Footprint:
        hidden, routed = self.router.weight.shape[1], self.router.footprint(row) + self.experts.footprint(row)
        if self.shared is None:
            return routed + row.footprint(kept=hidden)
        # The gate keeps the shared expert's output.
        return (
            routed
            + replace(self.shared.footprint(row), tileable=0, spared=0)
            + row.footprint(kept=hidden, matmuls=hidden)
        )

    def plan(self) -> Plan:
        return joined(Plan(), ((name, part.plan()) for name, part in outermost_parts(self)))
