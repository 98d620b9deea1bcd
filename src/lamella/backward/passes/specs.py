"""Passes from plain data, as a configuration file gives them."""

import inspect
from collections.abc import Mapping
from functools import partial, update_wrapper
from pkgutil import resolve_name
from typing import Any

from lamella.backward.passes.builtin import Pass
from lamella.built_in import PASS_CLASSES, unknown_pass
from lamella.errors import UserError
from lamella.references import resolve

_PASSES = {name: resolve_name(place) for name, place in PASS_CLASSES.items()}


def pass_from_spec(spec: Any, seed: int = 0) -> Pass:
    """Build a pass from its `name` and options, as in `{"name": "clip", "max_norm": 1.0, "at": ["blocks.3"]}`.

    The name may also be a `Pass` subclass or a function, or `package.module:attribute` of one. `seed` goes to a pass
    that takes one and is given none.
    """
    if isinstance(spec, Pass):
        return spec
    options: dict[str, Any] = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    given = options.pop("name", None)
    target, name = _PASSES.get(str(given)) or resolve(given), getattr(given, "__name__", given)
    if isinstance(target, str | None):
        raise unknown_pass(name)
    if not callable(target) or (inspect.isclass(target) and not issubclass(target, Pass)):
        raise UserError(f"{name!r} is neither a function nor a subclass of lamella.backward.Pass.")
    # YAML reads 1e-3 as text.
    annotations = {key: parameter.annotation for key, parameter in inspect.signature(target).parameters.items()}
    try:
        options = {key: float(value) if annotations.get(key) is float else value for key, value in options.items()}
        if inspect.isclass(target) and issubclass(target, Pass):
            options = ({"seed": seed} if "seed" in annotations else {}) | options
            return target(**options)
        at = options.pop("at", None)
        inspect.signature(target).bind(None, **options)
        return Pass(update_wrapper(partial(target, **options), target), at=at)
    except UserError:
        raise
    except (TypeError, ValueError) as error:
        raise UserError(f"Bad options for the pass {name!r}: {error}. It takes: {', '.join(annotations)}.") from error
