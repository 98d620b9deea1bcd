"""Flags and a YAML file to options. The config classes say what the flags are, and judge their values."""

import dataclasses
import typing
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import tyro
from pydantic.fields import FieldInfo

from lamella.cli.early_checks import check_early
from lamella.errors import UserError
from lamella.options import KNOWN_ELSEWHERE_AS, ModelConfig, RunConfig, flag, read_yaml, sections
from lamella.plain_yaml import load_yaml
from lamella.ranges import bounds, describe_range
from lamella.state.run_signs import is_run

T = TypeVar("T", bound=ModelConfig)
F = TypeVar("F")

# On the command line, these take YAML, as in --passes '[{name: clip, max_norm: 1}]'.
_STRUCTURED = ("passes", "groups", "schedule")
_METAVARS = {int: "N", float: "X", Path: "PATH"}


@dataclasses.dataclass(frozen=True)
class Invocation:
    """A command, what it does, and the arguments that it was given."""

    command: str
    summary: str
    arguments: Sequence[str]

    def options(self, kind: type[T], about_training: Collection[str] = ()) -> T:
        """Read `[OPTIONS.yaml] --flag ...`. A flag wins over the file.

        A command that answers a question about a training run names the options that bear on the answer in
        `about_training`. It takes all others of `train` as well, so that it can stand in the same line in its place.
        """
        values: dict[str, Any] = {}
        arguments = self.arguments
        if arguments and not arguments[0].startswith("-"):
            values, arguments = _read_file(Path(arguments[0])), arguments[1:]
        fields = (RunConfig.model_fields if about_training else {}) | kind.model_fields
        fields = {name: field for name, field in fields.items() if name not in getattr(kind, "unused", ())}
        idle = fields.keys() - about_training if about_training else set()
        if {"-h", "--help"} & {*arguments}:
            fields = {name: field for name, field in fields.items() if name not in idle}
        given = self._given(fields, arguments)
        if given.get("steps") or given.get("epochs"):  # Either flag replaces the file's length, however that is given.
            values = {name: value for name, value in values.items() if name not in ("steps", "epochs")}
        values |= given | {name: load_yaml(given[name], flag(name)) for name in _STRUCTURED if name in given}
        _refuse_booleans(values, fields)
        options = kind.read({name: value for name, value in values.items() if name not in idle})
        check_early(options, self.command)
        return options

    def flags(self, kind: type[F]) -> F:
        """For a command without an options file: fill a dataclass."""
        return tyro.cli(kind, args=self.arguments, prog=f"lamella {self.command}", description=self.summary)

    def _given(self, fields: Mapping[str, FieldInfo], arguments: Sequence[str]) -> dict[str, Any]:
        """The values of the flags that were given."""
        written = [each[2:].partition("=")[0].replace("-", "_") for each in arguments if each.startswith("--")]
        for name in written:
            if (ours := KNOWN_ELSEWHERE_AS.get(name, "")) in fields:
                raise UserError(f"There is no option {flag(name)}. Did you mean {flag(ours)}?")
            # Of a repeated flag the last one wins, which would lose a part of a list.
            if written.count(name) > 1 and name in fields and _is_list(name, fields[name]):
                raise UserError(f"{flag(name)} is given twice. Give it once, with all its values.")
        groups = [
            (title, dataclasses.make_dataclass("Flags", [_flag(name, fields[name]) for name in names]))
            for title, names in sections(fields).items()
        ]
        flags: Any = dataclasses.make_dataclass("Flags", groups)
        program = f"lamella {self.command} [OPTIONS.yaml]"
        config = (tyro.conf.OmitArgPrefixes, tyro.conf.HelptextFromCommentsOff)  # Searching for comments is slow.
        found = tyro.cli(flags, args=arguments, prog=program, description=self.summary, config=config)
        values = (item for group in vars(found).values() for item in vars(group).items())
        return {name: value for name, value in values if value is not None}


def _read_file(path: Path) -> dict[str, Any]:
    values = read_yaml(path)
    if "json" in values:
        values["as_json"] = values.pop("json")  # pydantic has taken the plain name.
    # The record of a run that was copied or moved stands for the folder that it is in, not for the original.
    if path.name == "config.yaml" and "out" in values and is_run(path.parent):
        values["out"] = path.parent
    return values


def _flag(name: str, field: FieldInfo) -> tuple[str, Any, Any]:
    """Every flag defaults to None, so that one that was not given cannot override the file."""
    parts = _parts(field.annotation)
    choices = [part for part in parts if isinstance(part, str)]
    metavar = next((shown for kind, shown in _METAVARS.items() if kind in parts), name.upper().split("_")[-1])
    kind: Any = str
    if bool in parts:
        kind = bool
    elif _is_list(name, field):
        kind, metavar = list[str], f"{metavar}..."
    default = "required" if field.is_required() else f"default: {field.default}" if field.default else ""
    hint = "; ".join(filter(None, [default, describe_range(field)]))
    shown = "{" + ",".join(choices) + "}" if choices else metavar
    spec = tyro.conf.arg(
        name=name.removeprefix("as_"),
        help=field.description,
        help_behavior_hint=hint and f"({hint})",
        metavar=None if kind is bool else shown,
    )
    return name, Annotated[kind | None, tyro.conf.DisallowNone, spec], dataclasses.field(default=None)


def _is_list(name: str, field: FieldInfo) -> bool:
    return name not in _STRUCTURED and any(part in (list, tuple) for part in _parts(field.annotation))


def _parts(annotation: Any) -> list[Any]:
    """The types and literal values that an annotation is made of."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return list(arguments)
    return [origin or annotation, *(part for argument in arguments for part in _parts(argument))]


def _refuse_booleans(values: Mapping[str, Any], fields: Mapping[str, FieldInfo]) -> None:
    """YAML reads yes, no, on and off as booleans, which would pass for 1 and 0."""

    def has_boolean(value: Any) -> bool:
        if isinstance(value, dict):
            return any(has_boolean(item) for key, item in value.items() if key != "orthogonalize")
        return any(map(has_boolean, value)) if isinstance(value, list) else isinstance(value, bool)

    for name in values.keys() & fields.keys():
        if (bounds(fields[name]) or name in ("groups", "schedule")) and has_boolean(values[name]):
            raise UserError(f"{flag(name)} takes numbers, not yes, no, true, false, on or off.")
