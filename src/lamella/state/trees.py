"""Nested state as JSON plus named tensors, so that nothing needs a pickle."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

import numpy as np
from torch import Tensor

from lamella.errors import UserError


def flatten(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """The JSON form of `value`, whose tensors are put in `tensors` under names that start with `path`."""

    def child(key: Any, item: Any) -> Any:
        return flatten(item, f"{path}/{quote(key if isinstance(key, str) else f'[{key!r}]', safe='[]')}", tensors)

    match value:
        case np.generic():
            return flatten(value.item(), path, tensors)
        case None | bool() | int() | float() | str():
            return value
        case Tensor():
            tensors[path] = value
            return {"tensor": path}
        case bytes():
            return {"bytes": value.hex()}
        case list():
            return [child(index, item) for index, item in enumerate(value)]
        case tuple():
            return {"tuple": flatten(list(value), path, tensors)}
        case Mapping():
            return {"dict": [[flatten(key, path, tensors), child(key, item)] for key, item in value.items()]}
    raise UserError(
        f"A checkpoint cannot hold {path}, a {type(value).__name__}. "
        "Use tensors, numbers, strings, bytes, and lists, tuples and dicts of them."
    )


def unflatten(node: Any, tensor: Callable[[str], Tensor]) -> Any:
    match node:
        case {"tensor": path}:
            return tensor(path)
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case list():
            return [unflatten(item, tensor) for item in node]
        case {"tuple": items}:
            return tuple(unflatten(items, tensor))
        case {"dict": pairs}:
            return dict(unflatten(pairs, tensor))
    return node
