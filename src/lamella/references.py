"""Users' own objects, named in a flag or a YAML file as `package.module:name` or `path/to/file.py:name`."""

import importlib
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from lamella.errors import UserError

_REFERENCE = re.compile(r"(.+\.py|[A-Za-z_]\w+(\.\w+)*):[A-Za-z_]\w*")
_loaded: set[str] = set()


def resolve(value: Any) -> Any:
    """The object that `value` refers to; anything that is no reference comes back as it is."""
    if not is_reference(value):
        return value
    require_file(value)
    source, _, name = value.rpartition(":")
    _loaded.add(source)
    module = _load_file(Path(source)) if source.endswith(".py") else _import(source)
    if not hasattr(module, name):
        raise UserError(f"{source} defines nothing called {name!r}.")
    return getattr(module, name)


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and bool(_REFERENCE.fullmatch(value)) and not Path(value).exists()


def require_file(reference: str) -> None:
    source = reference.rpartition(":")[0]
    if source.endswith(".py") and not Path(source).is_file():
        raise UserError(f"There is no Python file {Path(source)}.")


def any_resolved() -> bool:
    """Whether a reference has brought a user's code into this process."""
    return bool(_loaded)


def describe(value: Any) -> str:
    """A name for an object in `config.yaml` and in messages, the same in every process."""
    if isinstance(value, str | Path):
        return str(value)
    return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"


def names_code(recorded: str) -> bool:
    """Whether a value in `config.yaml` stands for a user's object: as a reference, or as `describe` wrote it."""
    return recorded.startswith("<") or is_reference(recorded)


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"Cannot import {name}: {error}. Install it, or name its file: path/file.py:name.") from None


def _load_file(path: Path) -> ModuleType:
    name = f"lamella_user:{path.resolve()}".replace(".", "_")
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        # As for a script, the file may import its neighbours.
        sys.path.append(str(path.resolve().parent))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
