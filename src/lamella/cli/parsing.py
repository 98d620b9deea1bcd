"""Flags and a YAML file to options. The config classes say what the flags are, and judge their values."""

import dataclasses
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import tyro
import yaml
from pydantic.fields import FieldInfo

from lamella.errors import UserError
from lamella.loop.config import Options, flag, read_yaml

T = TypeVar("T", bound=Options)

# On the command line, these take YAML, as in --passes '[{name: clip, max_norm: 1}]'.
_STRUCTURED = ("passes", "groups", "schedule")
_FIRST = ("model", "data", "out")
_METAVARS = {int: "N", float: "X", Path: "PATH"}


def parse(kind: type[T], command: str, arguments: Sequence[str]) -> T:
    """Read `[OPTIONS.yaml] --flag ...`. A flag wins over the file."""
    values: dict[str, Any] = {}
    if arguments and not arguments[0].startswith("-"):
        values, arguments = read_yaml(Path(arguments[0])), arguments[1:]
        if "json" in values:
            values["as_json"] = values.pop("json")  # pydantic has taken the plain name.
    names = sorted(kind.model_fields, key=lambda name: _FIRST.index(name) if name in _FIRST else len(_FIRST))
    flags: Any = dataclasses.make_dataclass("Flags", [_flag(name, kind.model_fields[name]) for name in names])
    given = vars(tyro.cli(flags, args=arguments, prog=f"lamella {command} [OPTIONS.yaml]", description=kind.__doc__))
    if given.get("steps") or given.get("epochs"):  # Either flag replaces the file's length, however that is given.
        values = {name: value for name, value in values.items() if name not in ("steps", "epochs")}
    for name, value in given.items():
        if value is not None:
            values[name] = _structure(name, value) if name in _STRUCTURED else value
    return kind.read(values)


def _flag(name: str, field: FieldInfo) -> tuple[str, Any, Any]:
    """Every flag defaults to None, so that one that was not given cannot override the file."""
    parts = _parts(field.annotation)
    choices = [part for part in parts if isinstance(part, str)]
    metavar = next((shown for kind, shown in _METAVARS.items() if kind in parts), name.upper().split("_")[-1])
    kind: Any = str
    if bool in parts:
        kind = bool
    elif name not in _STRUCTURED and (list in parts or tuple in parts):
        kind, metavar = list[str], f"{metavar}..."
    hint = "(required)" if field.is_required() else f"(default: {field.default})" if field.default else ""
    shown = "{" + ",".join(choices) + "}" if choices else metavar
    spec = tyro.conf.arg(
        name=name.removeprefix("as_"),
        help=field.description,
        help_behavior_hint=hint,
        metavar=None if kind is bool else shown,
    )
    return name, Annotated[kind | None, tyro.conf.DisallowNone, spec], dataclasses.field(default=None)


def _parts(annotation: Any) -> list[Any]:
    """The types and literal values that an annotation is made of."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return list(arguments)
    return [origin or annotation, *(part for argument in arguments for part in _parts(argument))]


def _structure(name: str, text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UserError(f"{flag(name)} takes YAML, and {text!r} is not: {error}") from None
