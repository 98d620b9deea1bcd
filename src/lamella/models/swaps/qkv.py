"""The usual way to an attention layer's q, k and v, in one matmul and one kernel: three layers, QK norm and RoPE."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily

from lamella.kernels.attention.rope import SplitRope
from lamella.kernels.backend import wants_triton
from lamella.kernels.linear.format import DENSE
from lamella.kernels.linear.joined import joined_linear
from lamella.kernels.operators import autocast_dtype
from lamella.models.linear import adapter_of, format_of, is_intercepted, is_linear
from lamella.models.swaps.norm import SwappedNorm
from lamella.spmd import is_type_checking

_LAYERS, _NORMS = ("q_proj", "k_proj", "v_proj"), ("q_norm", "k_norm")
_ARGUMENTS = {"self", "hidden_states", "position_embeddings", "attention_mask", "kwargs"}
# transformers is changing from the first name to the second.
CACHE_ARGUMENTS = ("past_key_values", "cache")
# Code that reads further arguments or counts tokens may act only at positions far beyond a trial's.
_UNTRIED_CALLS = {"get", "pop", "arange"}


class UsualForm(NamedTuple):
    table_width: int
    """Of RoPE's cosines and sines. Narrower ones would turn only a part of each head."""
    settings: dict[str, Any]
    """What the layer's code gives the attention kernel, besides sinks."""
    has_sinks: bool


def usual_form(module: Any, forward: Callable[..., Any]) -> UsualForm | None:
    """Found by trying `forward`, the module's own code. The probe could not tell: it never runs the kernels."""
    code, norms = inspect.unwrap(forward), _norms(module)
    arguments = set(inspect.signature(code).parameters).difference(CACHE_ARGUMENTS)
    if arguments != _ARGUMENTS or _UNTRIED_CALLS & set(code.__code__.co_names):
        return None
    if set(module._modules) != {*_LAYERS, *_NORMS[: 2 * bool(norms)], "o_proj", "core"}:
        return None
    if not all(isinstance(norm, SwappedNorm) and len(norm.weight) == module.key_width for norm in norms):
        return None
    if len({norm.norm_eps for norm in norms}) > 1 or len({getattr(module, name).bias is None for name in _LAYERS}) > 1:
        return None
    for width in (module.key_width, module.key_width // 2):
        try:
            with unset_fake_temporarily(), torch.no_grad(), torch.device("cpu"):
                return _try(module, forward, width)
        except Exception:  # It computes something else, or takes tables of the other width.
            continue
    return None


def _try(module: Any, forward: Callable[..., Any], width: int) -> UsualForm:
    generator, size = torch.Generator().manual_seed(0), module.key_width
    given: dict[str, Any] = {}

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    def core(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, **settings: Any) -> Tensor:
        given.update(settings, inputs=[q, k, v, positions])
        return mixed.clone()

    x, cos, sin, positions = noise(1, 3, 1), noise(1, 3, width), noise(1, 3, width), torch.arange(3)[None]
    scales = torch.tensor([1e-3, 1, 1e4])[:, None, None]  # The largest would show a clamp.
    q, k, v, mixed = (
        noise(1, 3, heads, size) * scales for heads in (module.heads, *[module.kv_heads] * 2, module.heads)
    )
    gains = dict(zip(_NORMS, noise(2, size), strict=True))
    stand_in = copy.copy(module)
    stand_in.training = True
    stand_in._modules = {  # They return copies, since OLMo clamps in place.
        **{
            name: lambda seen, out=out: {x: out.flatten(2).clone()}[seen]
            for name, out in zip(_LAYERS, (q, k, v), strict=True)
        },
        **{name: lambda seen, name=name: seen * gains[name] + 1 for name in _NORMS},
        "core": core,
        "o_proj": torch.neg,
    }
    out, _ = forward(stand_in, hidden_states=x, position_embeddings=(cos, sin), attention_mask=positions)

    if _norms(module):
        q, k = stand_in.q_norm(q), stand_in.k_norm(k)
    cos, sin = (table.repeat(1, 1, size // width)[:, :, None] for table in (cos, sin))
    q, k = (each * cos + torch.cat([-each[..., size // 2 :], each[..., : size // 2]], 3) * sin for each in (q, k))
    torch.testing.assert_close([*given.pop("inputs"), out], [q, k, v, positions, -mixed.flatten(2)], rtol=0, atol=0)
    sinks = given.pop("sinks")
    if (sinks is not None and sinks is not module.sinks) or any(map(torch.is_tensor, given.values())):
        raise ValueError("The settings are computed.")
    return UsualForm(width, given, sinks is not None)


def _norms(module: Any) -> list[Any]:
    return [getattr(module, name) for name in _NORMS if name in module._modules]


def layers_join(module: Any) -> bool:
    """Whether the layers and the norms do nothing that the kernels would leave out."""
    layers: list[nn.Module] = [getattr(module, name) for name in _LAYERS]
    plain = all(is_linear(each) and adapter_of(each) is None and format_of(each).name == DENSE.name for each in layers)
    return plain and not any(is_intercepted(each) for each in layers + _norms(module))


def can_join(module: Any, x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Few tokens would not repay the copy of the weights."""
    if x.ndim != 3 or x.shape[0] * x.shape[1] < 2 * x.shape[2] or not wants_triton(x) or is_type_checking():
        return False
    shapes = [(rows, x.shape[1], module.usual_form.table_width) for rows in (1, x.shape[0])]
    if cos.shape != sin.shape or tuple(cos.shape) not in shapes or cos.requires_grad or sin.requires_grad:
        return False
    dtypes = [getattr(module, name).weight.dtype for name in _LAYERS]
    return layers_join(module) and all(dtype == x.dtype for dtype in [*dtypes, autocast_dtype(x)])


def joined_qkv(module: Any, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each as `[rows, length, heads, head_dim]`."""
    layers, norms = [getattr(module, name) for name in _LAYERS], _norms(module)
    biases = [layer.bias for layer in layers if layer.bias is not None]
    qkv = joined_linear(x, [layer.weight for layer in layers], biases, module.kv_heads)
    qkv = qkv.unflatten(2, (module.kv_heads, -1, module.key_width))
    gains = [norm.weight.float() + norm.gain_offset for norm in norms] if norms else [None, None]
    return SplitRope.apply(qkv, cos.contiguous(), sin.contiguous(), *gains, norms[0].norm_eps if norms else 0.0)
