"""How a model is cut and sharded: its parts' plans, and the styles of what lies around them."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lamella.models.decoder import Decoder
from lamella.models.linear import format_of
from lamella.models.parts.base import SEQUENCE, outermost_parts
from lamella.models.parts.head import LanguageHead, TokenLoss, head_plan
from lamella.parallel.layout import Split
from lamella.parallel.plan import Microbatch, Plan, joined
from lamella.parallel.styles import boundary, replicated
from lamella.parallel.tensor import vocabulary_embedding
from lamella.spmd import I, R, S

# The decoder's arguments that have an entry for each token, and the entry of a token that changes nothing.
PADDING = {"positions": 0, "targets": -100, "token_weights": 0, "balance": 0}


def decoder_plan(model: Decoder) -> Plan:
    """How the decoder is split under each parallelism, from the plans of its parts."""
    language = isinstance(model.head, LanguageHead)
    frame = Plan(
        blocks="blocks",
        first=("embed",),
        last=("norm", "head"),
        tp={
            "embed": vocabulary_embedding(output=SEQUENCE),
            "blocks": replicated(),
            "norm": boundary(output=(SEQUENCE, R if language else I), parameters={"weight": R}),
        },
        cp={
            "embed": boundary({"input": (I, SEQUENCE)}, parameters={"*": R}),
            "rope": boundary({"positions": (I, SEQUENCE)}),
            "blocks": replicated(),
            "norm": boundary(output=None if language else (SEQUENCE, I), parameters={"weight": R}),
        },
    )
    return with_parts(model, frame, "head")


def with_parts(model: nn.Module, frame: Plan, head_name: str) -> Plan:
    """One pattern serves a part's place in all blocks, unless that place holds different things."""
    patterns = {name: re.sub(r"\.\d+", ".*", name) for name, _ in model.named_modules()}
    parts = [(name, part.plan()) for name, part in outermost_parts(model)]
    # Parts of one class differ too, such as attention with and without sinks.
    styled = {name: tuple((key, *style.parameters) for key, style in plan.tp.items()) for name, plan in parts}
    kinds = {(patterns[name], (type(module), styled.get(name))) for name, module in model.named_modules()}
    mixed = {pattern for pattern, count in Counter(pattern for pattern, _ in kinds).items() if count > 1}
    mixed &= {patterns[name] for name, plan in parts if "" in plan.tp}
    parts = [(name if patterns[name] in mixed else patterns[name], plan) for name, plan in parts]
    head = getattr(model, head_name)
    plan = joined(frame, [*parts, (head_name, head_plan(head))])
    pad = _pad_for_language_head if isinstance(head, LanguageHead) else _pad_for_whole_head
    return replace(plan, splits=[*plan.splits, *_format_splits(model, plan)], pad=pad)


def _format_splits(model: nn.Module, plan: Plan) -> Iterator[Split]:
    """A shard, like the whole weight, must be made of its format's whole tiles."""
    formats = {f"{name}.weight": format_of(layer) for name, layer in model.named_modules()}
    if any(format.alignment > 1 for format in formats.values()):
        for name, kind in plan.parameter_types(model, "tp").items():
            if isinstance(kind, S) and name in formats and (tile := formats[name].alignment) > 1:
                width = model.get_parameter(name).shape[kind.dim]
                yield Split(f"{formats[name].name} tiles of {tile} in a layer {width} wide", width // tile, ("tp",))


def _pad(microbatch: Microbatch, multiple: int, names: tuple[str, ...]) -> Microbatch:
    """Add tokens at the end of each row, each a document of its own, which no real token sees."""
    (ids,), kwargs, finish = microbatch
    rows, length = ids.shape
    if kwargs.get("positions") is None:
        # A later pipeline stage sees only its stretch of the row, and could not count the positions itself.
        kwargs = kwargs | {"positions": torch.arange(length, device=ids.device).expand(rows, length), "packed": False}
    if extra := -length % multiple:
        ids = F.pad(ids, (0, extra))
        given = [name for name in names if kwargs.get(name) is not None]
        kwargs = kwargs | {name: F.pad(kwargs[name], (0, extra), value=PADDING[name]) for name in given}
    return Microbatch((ids,), kwargs, finish)


def _pad_for_language_head(microbatch: Microbatch, multiple: int) -> Microbatch:
    length = microbatch.args[0].shape[1]

    def finish(outputs: Tensor | TokenLoss) -> Tensor:
        if isinstance(outputs, TokenLoss):
            return microbatch.finish(TokenLoss(outputs.total, outputs.per_token[:, :length]))
        return microbatch.finish(outputs[:, :length])

    return _pad(microbatch, multiple, tuple(PADDING))._replace(finish=finish)


def _pad_for_whole_head(microbatch: Microbatch, multiple: int) -> Microbatch:
    args, kwargs, finish = _pad(microbatch, multiple, ("positions", "balance"))
    return Microbatch(args, kwargs | {"unpadded_length": microbatch.args[0].shape[1]}, finish)
