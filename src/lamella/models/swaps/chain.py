"""A transformers model with swapped parts, run as a chain of blocks that can be cut and sharded like the decoder."""

import copy
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor, nn

from lamella import spmd
from lamella.models.linear import is_linear
from lamella.models.parts.base import outside_parts
from lamella.models.parts.head import Head, LogitSettings, fused_head
from lamella.models.stretching_rope import rope_by_document
from lamella.models.swaps.base import Swap
from lamella.models.swaps.router import SwappedRouter
from lamella.models.swaps.table import swap_parts
from lamella.models.transformers_model import refuse_documents

ADDED = "added"
"""Among a block's keyword arguments: what is added to its output, such as Qwen3-VL's deep-stack features."""
_SHARED_KEYS = "shared_kv_states"
_POSITIONAL = ("position_embeddings", "position_ids")


class Carried(NamedTuple):
    """What passes from block to block, and so from one pipeline stage to the next."""

    hidden: Tensor
    calls: dict[str, tuple[tuple[Any, ...], dict[str, Any]]]
    """The further arguments of each block that has yet to run."""
    shared_keys: dict[str, Any]


class ChainedModel(nn.Module):
    """Holds `inner`'s modules under their own names, and is called as the decoder is.

    transformers' forward pass runs with stand-ins for the blocks, which note what each would be given: the embeddings,
    RoPE's tables and whatever else the family has. The real blocks then run here, followed by the norm and the head.
    """

    inner: Any

    def __init__(self, inner: Any, swaps: Collection[str], head: Head, logits: LogitSettings, packs: bool) -> None:
        super().__init__()
        self.packs = packs
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(inner)[name] for name in shared}, inner=inner)
        self.text_config = inner.config.get_text_config()
        self.body = next(name for name, module in inner.named_modules() if _is_body(module, self.text_config))
        body = inner.get_submodule(self.body)
        swap_parts(body.layers, swaps)
        self.blocks = f"{self.body}.layers"
        self.final_norm = f"{self.body}.{_final_norm(body)}"
        self.head_name = {"language": "lm_head", "classifier": "score", "none": "no_head"}[head.kind]
        if head.kind == "language":
            self.lm_head = fused_head(inner.lm_head, logits)
        # The styles of tp and cp cut the sequence at these, and join it again for a head that is not sharded.
        self.cut_tokens, self.cut_weights, self.cut_positions, self.no_head = (nn.Identity() for _ in range(4))

        # A pipeline stage lacks the other stages' blocks, but transformers' loop asks each one for its kind.
        self._traits = [{key: value for key, value in vars(block).items() if _is_trait(value)} for block in body.layers]
        self._takes_positions = [any(_mixes_tokens(each) for each in block.modules()) for block in body.layers]
        for block in body.layers:
            if getattr(self.text_config, "num_kv_shared_layers", 0):
                block.__class__ = _returning_keys(block.__class__)

    @property
    def is_all_parts(self) -> bool:
        """Whether all that its blocks have besides parts is norms and linear layers, which treat each token alone."""
        others = (module for block in self.named_blocks().values() for module in outside_parts(block))
        known = all(is_linear(each) or all(p.ndim == 1 for p in each.parameters(recurse=False)) for each in others)
        return known and self.packs and self.text_config._attn_implementation == "lamella"

    @property
    def axes(self) -> set[str]:
        """Those of tp and cp under which it can run."""
        swaps = [module for module in self.modules() if isinstance(module, Swap)]
        return {"tp", "cp"}.intersection(*(swap.axes for swap in swaps)) if self.is_all_parts else set()

    def named_blocks(self) -> dict[str, nn.Module]:
        return {f"{self.blocks}.{name}": block for name, block in self.get_submodule(self.blocks).named_children()}

    def forward(
        self,
        inputs: Tensor | Carried,
        *,
        positions: Tensor | None = None,
        packed: bool = True,
        balance: Tensor | None = None,
        **head_inputs: Any,
    ) -> Any:
        # transformers' code flattens rows and tokens together, which the type checker can follow only locally.
        with spmd.local():
            hidden, calls, keys = inputs if isinstance(inputs, Carried) else self._begin(inputs, positions, packed)
            balance = self.cut_weights(balance)
            for name, block in self.get_submodule(self.blocks).named_children():
                args, kwargs = calls[name][0], dict(calls[name][1])
                added = kwargs.pop(ADDED, None)
                for router in block.modules():
                    if isinstance(router, SwappedRouter):
                        router.balance = balance
                if _SHARED_KEYS in kwargs:
                    hidden, keys = _run_sharing_keys(block, hidden, args, kwargs, keys)
                else:
                    hidden = block(hidden, *args, **kwargs)
                hidden = hidden if added is None else hidden + added
                calls = {later: call for later, call in calls.items() if later != name}
            if calls:
                return Carried(hidden, calls, keys)
            head = self.get_submodule(self.head_name)
            return head(self.get_submodule(self.final_norm)(hidden), **head_inputs)

    def _begin(
        self, ids: Tensor, positions: Tensor | None, packed: bool, rotary: Tensor | None = None, **modules: Any
    ) -> Carried:
        """`rotary` takes the place of `positions` in RoPE, and `modules` that of the body's own."""
        if packed and not self.packs:
            refuse_documents(positions, type(self.inner).__name__)
            packed = False
        noted: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        body: Any = copy.copy(self.get_submodule(self.body))
        stand_ins = {"layers": [_StandIn(traits, noted) for traits in self._traits]}
        body._modules = (
            body._modules | stand_ins | modules | {self.final_norm.rpartition(".")[2]: lambda hidden: hidden}
        )
        rotary = positions if rotary is None else rotary
        with rope_by_document(self.get_submodule(self.body), positions if packed else None):
            hidden = type(body).forward(body, input_ids=ids, position_ids=rotary, use_cache=False, return_dict=True)[0]

        cut = cache(self.cut_positions)  # Blocks share their tables, and must go on sharing them.
        calls = {}
        for index, (args, kwargs) in enumerate(noted):
            kwargs |= {name: cut(kwargs[name]) for name in _POSITIONAL if name in kwargs}
            kwargs |= {"attention_mask": positions if packed else None} if self._takes_positions[index] else {}
            kwargs |= {_SHARED_KEYS: None} if _SHARED_KEYS in kwargs else {}
            calls[str(index)] = self.cut_tokens(args), kwargs
        return Carried(self.cut_tokens(hidden), calls, {})


class _StandIn:
    def __init__(self, traits: Mapping[str, Any], noted: list[Any]) -> None:
        vars(self).update(traits, noted=noted)

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        vars(self)["noted"].append((args, kwargs))
        return hidden


def _is_body(module: nn.Module, text_config: Any) -> bool:
    return getattr(module, "config", None) is text_config and isinstance(getattr(module, "layers", None), nn.ModuleList)


def _final_norm(body: nn.Module) -> str:
    return next(name for name in ("norm", "norm_f", "final_layernorm", "embedding_norm") if hasattr(body, name))


def _is_trait(value: Any) -> bool:
    return isinstance(value, str | int)


def _mixes_tokens(module: nn.Module) -> bool:
    return isinstance(module, Swap) and module.mixes_tokens


def _run_sharing_keys(block: Any, hidden: Tensor, args: Any, kwargs: Any, keys: dict[str, Any]) -> tuple[Tensor, Any]:
    """Gemma 4's later blocks attend to an earlier one's keys and values."""
    attention = block.self_attn
    given = {attention.layer_type: keys[attention.layer_type]} if attention.is_kv_shared_layer else {}
    result = block(hidden, *args, **kwargs | {_SHARED_KEYS: given}, returns_keys=True)
    return (result, keys) if isinstance(result, Tensor) else (result[0], keys | result[1])


@cache
def _returning_keys(original: Any) -> type:
    """A block that returns the keys that it shares. FSDP and the compiler do not see a write to an argument."""

    def forward(self: nn.Module, *args: Any, shared_kv_states: Any, returns_keys: bool = False, **kwargs: Any) -> Any:
        if not returns_keys:  # transformers' own loop calls it, to generate.
            return original.forward(self, *args, shared_kv_states=shared_kv_states, **kwargs)
        own = dict(shared_kv_states)
        hidden = original.forward(self, *args, shared_kv_states=own, **kwargs)
        return hidden if shared_kv_states else (hidden, own)

    return type(original.__name__, (original,), {"forward": forward})
