"""The layers of a decoder block.

Fused weights are interleaved, so that any even split of their rows is a smaller layer of the same kind. The layers
take their sizes from the tensors that they are given, and so run unchanged on a tensor-parallel shard.
"""

from torch import Tensor, nn

from lamella import kernels
from lamella.kernels.residual_norm import ResidualNorm, can_fuse
from lamella.models.config import DecoderConfig


class CausalAttention(nn.Module):
    """Attention itself, over `[rows, length, heads, head_dim]`: the only place where tokens meet."""

    def __init__(self, window: int | None = None) -> None:
        super().__init__()
        self.window = window

    def forward(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None) -> Tensor:
        return kernels.attention(q, k, v, positions, self.window)


class Attention(nn.Module):
    """Grouped-query self-attention. For each key/value head, `qkv` holds its queries, then its key, then its value."""

    def __init__(self, config: DecoderConfig, *, window: int | None = None) -> None:
        super().__init__()
        self._fused_shape = (-1, config.heads // config.kv_heads + 2, config.head_dim)
        self._norm_eps = config.norm_eps
        fused_size = (config.heads + 2 * config.kv_heads) * config.head_dim
        self.qkv = nn.Linear(config.hidden_size, fused_size, bias=config.qkv_bias)
        self.q_norm = nn.RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else None
        self.k_norm = nn.RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else None
        self.core = CausalAttention(window)
        self.out = nn.Linear(config.heads * config.head_dim, config.hidden_size, bias=config.out_bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, self._fused_shape)
        q_weight, k_weight = (None if norm is None else norm.weight for norm in (self.q_norm, self.k_norm))
        q, k, v = kernels.split_rope(qkv, cos, sin, q_weight, k_weight, self._norm_eps)
        return self.out(self.core(q, k, v, positions).flatten(-2))


class GatedMLP(nn.Module):
    """The SwiGLU feed-forward layer. The rows of `gate_up` alternate between gate and up."""

    recompute = False
    """Passed to `gated_mlp`. At the end of a block that is recomputed anyway, it saves both time and memory."""

    def __init__(self, hidden_size: int, intermediate_size: int, *, bias: bool = False) -> None:
        super().__init__()
        self.gate_up = nn.Linear(hidden_size, 2 * intermediate_size, bias=bias)
        self.down = nn.Linear(intermediate_size, hidden_size, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        if is_bare(self.gate_up) and is_bare(self.down):
            return kernels.gated_mlp(x, self.gate_up.weight, self.down.weight, recompute=self.recompute)
        return self.down(kernels.swiglu(self.gate_up(x)))


def branch_off(x: Tensor, norm: nn.RMSNorm) -> tuple[Tensor, Tensor]:
    """`x` for the residual stream, and `norm(x)` for a branch."""
    plain = type(norm) is nn.RMSNorm and norm.weight is not None and norm.eps is not None and not is_intercepted(norm)
    return ResidualNorm.apply(x, norm.weight, norm.eps) if plain and can_fuse(x, norm.weight) else (x, norm(x))


def is_bare(layer: nn.Linear, kind: type = nn.Linear) -> bool:
    """Whether calling it is only a product with its weight: no bias, adapter, collective or hook."""
    return type(layer) is kind and layer.bias is None and not is_intercepted(layer)


def is_intercepted(layer: nn.Module) -> bool:
    """Whether a call runs more than the class's forward, which a kernel that takes the weights would leave out."""
    hooks = (layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks)
    return "forward" in layer.__dict__ or any(hooks)
