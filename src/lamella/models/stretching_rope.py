"""transformers' `dynamic` and `longrope` RoPE, whose frequencies follow from the highest position in a call."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor

from lamella.backward.blocks import tensors_in


def steady_positions(config: Any) -> float:
    """Up to this many positions, the frequencies do not depend on the length."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [math.inf]
    for each in (rope, *(of_layers for of_layers in rope.values() if isinstance(of_layers, dict))):
        if each.get("rope_type") == "longrope":
            limits.append(each["original_max_position_embeddings"])
        elif each.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
    return min(limits)


@contextmanager
def rope_by_document(model: Any, positions: Tensor | None) -> Iterator[None]:
    """Meanwhile each document of these packed rows gets the frequencies that it would get alone."""
    steady = steady_positions(model.config.get_text_config())
    with ExitStack() as stack:
        if positions is not None and not positions.is_meta and positions.shape[1] > steady:
            spans = [span for span in _documents(positions) if span[1].stop - span[1].start > steady]
            for name, rope in model.named_modules() if spans else ():
                # One within a block would be recomputed later, with other tables.
                if hasattr(rope, "rope_type") and not any(map(str.isdigit, name.split("."))):
                    rope.forward = partial(_tables, rope, int(steady), spans)  # type: ignore[method-assign]
                    stack.callback(delattr, rope, "forward")
        yield


def _documents(positions: Tensor) -> Iterator[tuple[slice, slice]]:
    for index, row in enumerate(positions.cpu()):
        starts = (row[1:] == 0).nonzero().flatten() + 1
        for start, end in pairwise([0, *starts.tolist(), len(row)]):
            yield slice(index, index + 1), slice(start, end)


def _tables(
    rope: Any, steady: int, long: list[tuple[slice, slice]], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """One call serves all the short documents, and each long one gets its own."""

    def alone(positions: Tensor) -> Any:
        fresh = copy.copy(rope)  # It remembers the longest call so far.
        fresh._buffers = {name: buffer.clone() for name, buffer in rope._buffers.items()}
        return type(rope).forward(fresh, x, positions, *args, **kwargs)

    tables = alone(position_ids.clamp(max=steady - 1))
    for rows, tokens in long:
        for table, own in zip(tensors_in(tables), tensors_in(alone(position_ids[..., rows, tokens])), strict=True):
            table[rows, tokens] = own
    return tables
