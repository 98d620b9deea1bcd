"""transformers' attention layers on Lamella's kernel, through its attention interface.

The projections, norms, RoPE and gates around the kernel stay transformers' code, unless they have `qkv.py`'s form.
"""

import copy
import inspect
import re
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import AttentionInterface

from lamella import kernels
from lamella.backward.footprint import Footprint
from lamella.errors import UserError
from lamella.kernels.attention.reference import attention_with_spans
from lamella.models.linear import bare_projection
from lamella.models.parts.base import SEQUENCE, Row
from lamella.models.parts.state import KVCache, LatentCache, Slots, State, ring_size
from lamella.models.swaps.base import Swap, gather_tokens, present, weighted_children
from lamella.models.swaps.qkv import CACHE_ARGUMENTS, can_join, joined_qkv, layers_join, usual_form
from lamella.parallel.context import over_heads
from lamella.parallel.layout import Split
from lamella.parallel.plan import Forward, Plan, Style
from lamella.parallel.styles import boundary
from lamella.parallel.tensor import columnwise, columnwise_segments, rowwise
from lamella.spmd import R, S

_BY_QUERY_HEAD = ("q_proj", "q_b_proj", "kv_b_proj")
_BY_KEY_HEAD = ("k_proj", "v_proj")
_LATENT = ("q_a_proj", "kv_a_proj_with_mqa")
_OUT = ("o_proj", "out_proj")
_LINEARS = ("qkv_proj", *_BY_QUERY_HEAD, *_BY_KEY_HEAD, *_LATENT, *_OUT)
# Other limits on what a token sees are in the mask alone, and may lie beyond the probe's few tokens.
_MASK_SETTINGS = re.compile(r"(?!(use_|max_|_)?(sliding_window|window_layers)).*(window|attention_chunk)")


class _Core(nn.Module):
    """The only place where tokens meet, and so where context parallelism goes."""

    state: KVCache | None = None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None, **settings: Any) -> Tensor:
        if (spans := settings.pop("spans", None)) is not None:  # Gemma's images
            if self.state is not None:
                self.state.fill(settings["window"], keys=k[0], values=v[0])
            return attention_with_spans(q, k, v, positions, spans, settings["window"], settings["scale"])
        attend = kernels.attention if self.state is None else self.state.attend
        return attend(q, k, v, positions, **settings)


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None, **given: Any) -> Any:
    if q.shape[-1] != module.key_width:
        raise UserError(f"{type(module).__name__} counts on having all of its heads. Leave tp out of --parallel.")
    names = {"window": "sliding_window", "scale": "scaling", "soft_cap": "softcap", "sinks": "s_aux"}
    settings = {ours: given.get(theirs) for ours, theirs in names.items()}
    if "image_spans" in given:
        settings["spans"] = given["image_spans"]
    return module.core(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), positions, **settings), None


AttentionInterface.register("lamella", _attend)


class SwappedAttention(Swap):
    kind = "attention"
    mixes_tokens = True

    @classmethod
    def matches(cls, module: Any) -> bool:
        layers = {name for name in weighted_children(module) if "norm" not in name}
        if not (layers <= set(_LINEARS) and layers & set(_OUT) and getattr(module, "is_causal", False)):
            return False
        if not all(isinstance(getattr(module, name), nn.Linear) for name in layers):  # Moshi wraps them.
            return False
        masked = any(value and _MASK_SETTINGS.match(name) for name, value in vars(module.config).items())
        return not masked and not getattr(module.config, "attention_dropout", 0)

    def set_up(self) -> None:
        module: Any = self
        self.config._attn_implementation = "lamella"
        self.core, self.matmuls = _Core(), present(self, _LINEARS)
        self.key_width = getattr(self, "qk_head_dim", None) or module.head_dim
        self.heads, self.expands_latent = self.config.num_attention_heads, hasattr(super(), "expand_kv")
        self.kv_heads = self.heads // getattr(self, "num_key_value_groups", 1)
        self.window = getattr(self, "sliding_window", getattr(self.config, "sliding_window", None))
        self.usual_form = usual_form(self, type(self).__bases__[1].forward)  # type: ignore[attr-defined]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        form, tables = self.usual_form, kwargs.get("position_embeddings")
        cached = any(kwargs.get(name) is not None for name in CACHE_ARGUMENTS)
        if form is None or tables is None or cached or "image_spans" in kwargs:
            return super().forward(*args, **kwargs)
        x = args[0] if args else kwargs["hidden_states"]
        if len(args) > 1 or not can_join(self, x, *tables):  # A further argument could be the mask.
            return super().forward(*args, **kwargs)
        q, k, v = joined_qkv(self, x, *tables)
        sinks = self.sinks if form.has_sinks else None
        return self.o_proj(
            self.core(q, k, v, kwargs.get("attention_mask"), sinks=sinks, **form.settings).flatten(2)
        ), None

    @property
    def _out(self) -> Any:
        return getattr(self, self.matmuls[-1])

    def _bare_expansion(self: Any) -> Tensor | None:
        """The weight that makes latent attention's keys and values, if its layer does nothing but multiply by it."""
        layer = bare_projection(self.kv_b_proj) if self.expands_latent else None
        return layer.weight if layer is not None and layer.is_plain else None

    def expand_kv(self: Any, latent: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values each come whole from a matmul, in which an identity hands every head the shared key.

        Cutting them from one result and joining the shared key to them would take three passes through memory.
        """
        if (weight := self._bare_expansion()) is None or not latent.dtype == shared.dtype == weight.dtype:
            return super().expand_kv(latent, shared)  # type: ignore[misc]
        by_head = weight.unflatten(0, (-1, self.qk_nope_head_dim + self.v_head_dim))
        to_keys, to_values = by_head.split([self.qk_nope_head_dim, self.v_head_dim], 1)
        width = shared.shape[-1]
        identity = F.pad(torch.eye(width, dtype=weight.dtype, device=weight.device), (weight.shape[1], 0))
        to_keys = torch.cat([F.pad(to_keys, (0, width)), identity.expand(len(by_head), -1, -1)], 1)
        k, v = (
            F.linear(x[:, 0], matrix.flatten(0, 1)).unflatten(2, matrix.shape[:2]).transpose(1, 2)
            for x, matrix in ((torch.cat([latent, shared], 3), to_keys), (latent, to_values))
        )
        return k, v

    def _norms(self) -> dict[str, Any]:
        return {name: child for name, child in self.named_children() if "norm" in name}

    def flops(self, context: float) -> float:
        widths = self.heads * self.key_width + self._out.in_features
        return super().flops(context) + 2 * widths * min(context, self.window or context)

    def footprint(self, row: Row) -> Footprint:
        layers: dict[str, Any] = {name: getattr(self, name) for name in self.matmuls[:-1]}
        queries, keys, out = self.heads * self.key_width, self.kv_heads * self.key_width, self._out.in_features
        values = out * self.kv_heads // self.heads
        shared = not layers.keys() & {"qkv_proj", "k_proj", "kv_b_proj"}
        gated = "q_proj" in layers and layers["q_proj"].out_features == 2 * queries
        latent = sum(layers[name].out_features for name in _LATENT if name in layers)
        # A norm keeps its input. A latent one's output is kept too, as are a gate and what has passed it.
        normed = 2 * latent or sum({"q": queries, "k": keys, "v": values}.get(name[0], 0) for name in self._norms())
        if normed and row.on_gpu and self.usual_form and layers_join(self):  # The values lie among the norms' inputs.
            normed += values
        if latent and self._bare_expansion() is None:  # The values are a view of all of `kv_b_proj`'s output.
            values = layers["kv_b_proj"].out_features
        own = row.footprint(
            kept=queries + (keys + values) * (not shared) + out + normed + 2 * out * gated,
            matmuls=sum(layer.out_features for layer in layers.values()) + out + self._out.out_features,
            working=2 * (queries + keys + values) + out,
        )
        return own + row.linear_input(next(iter(layers.values()))) + row.linear_input(self._out, kept_anyway=True)

    def decoding(self: Any, slots: Slots, states: dict[object, State]) -> AbstractContextManager[None]:
        if "kv_b_proj" in self.matmuls:
            return LatentCache(slots, self.kv_b_proj).lent_to(self.core, states)
        # Gemma 4's later layers are handed an earlier one's keys and values, and store them in the same place again.
        shares = getattr(self, "is_kv_shared_layer", False) or getattr(self, "store_full_length_kv", False)
        return KVCache(slots).lent_to(self.core, states, self.layer_type if shares else None)

    def state_bytes(self: Any, length: int, itemsize: int) -> int:
        width = self.kv_heads * (self.key_width + self._out.in_features // self.heads)
        width = self.kv_a_proj_with_mqa.out_features if "kv_b_proj" in self.matmuls else width
        return ring_size(self.window, length) * width * itemsize * (not getattr(self, "is_kv_shared_layer", False))

    def plan(self) -> Plan:
        queries, keys = self.heads * self.key_width, self.kv_heads * self.key_width
        # A single key/value head serves every rank's queries, so each rank computes it.
        whole_keys = self.kv_heads == 1 and "qkv_proj" not in self.matmuls
        tp = {"": Style({"sinks": S(0)} if present(self, ["sinks"]) else {}, wrap=_on_whole_rows)}
        tp |= dict.fromkeys(present(self, _BY_QUERY_HEAD + _BY_KEY_HEAD * (not whole_keys)), columnwise(input=R))
        tp |= dict.fromkeys(present(self, ["qkv_proj"]), columnwise_segments([queries, keys, keys], input=R))
        tp[self.matmuls[-1]] = rowwise(output=SEQUENCE)
        for name, norm in self._norms().items():
            is_over_heads = name in ("q_norm", "k_norm") and any(len(p) > self.key_width for p in norm.parameters())
            if is_over_heads:  # OLMo's
                argument = next(iter(inspect.signature(norm.forward).parameters))
                tp[name] = boundary({argument: (S(2), R)}, output=(R, S(2)))
        splits = [] if whole_keys else [Split("key/value heads", self.kv_heads, ("tp",))]
        return Plan(
            tp=tp,
            cp={"core": over_heads(inputs=3, per_head=["sinks"])},
            splits=[*splits, Split("attention heads", self.heads, ("tp", "cp"))],
        )


def _on_whole_rows(attention: Any, axis: ProcessGroup) -> Forward:
    if "qkv_proj" in attention.matmuls:  # It cuts that layer's output by these counts.
        attention.config = copy.copy(attention.config)
        attention.config.num_attention_heads //= axis.size()
        attention.num_key_value_heads //= axis.size()
    return gather_tokens(attention, axis)
