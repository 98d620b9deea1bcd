"""How many ranks each kind of parallelism gets, and which choices can work."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from typing import NamedTuple

from lamella.errors import UserError


@dataclass(frozen=True)
class Layout:
    """The degree of each parallelism. The world is dp × fsdp × tp × cp × pp ranks; `ep` reuses data-parallel ones."""

    dp: int = 1
    fsdp: int = 1
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1

    def __post_init__(self) -> None:
        for name, degree in vars(self).items():
            if type(degree) is not int or degree < 1:
                raise UserError(f"{name}={degree!r} is not a degree of parallelism: give a whole number from 1.")

    @classmethod
    def parse(cls, text: str) -> "Layout":
        """Read `"fsdp=2,tp=2"`. What is left out is 1, so the empty string is one process."""
        names = [field.name for field in fields(cls)]
        degrees: dict[str, int] = {}
        for item in filter(None, text.replace(" ", "").split(",")):
            name, _, degree = item.partition("=")
            if name not in names or not degree.isdecimal():
                raise UserError(
                    f"Cannot read {item!r} in the layout {text!r}. Write name=degree pairs such as fsdp=2,tp=2; "
                    f"the names are {', '.join(names)}."
                )
            if name in degrees:
                raise UserError(f"The layout {text!r} gives {name} twice. Keep one.")
            degrees[name] = int(degree)
        return cls(**degrees)

    def __str__(self) -> str:
        return ",".join(f"{name}={degree}" for name, degree in asdict(self).items() if degree > 1) or "dp=1"

    @property
    def data_size(self) -> int:
        """The number of ranks that read different rows."""
        return self.dp * self.fsdp

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self.data_size * self.tp * self.cp * self.pp


def axes_beyond(layout: Layout, allowed: Collection[str] | None) -> list[str]:
    """Those of the layout's axes that are not among `allowed`. None allows all."""
    return [axis for axis, size in vars(layout).items() if size > 1 and allowed and axis not in allowed]


class Split(NamedTuple):
    """A size of the model that some axes must divide: `Split("attention heads", 32, ("tp", "cp"))`."""

    what: str
    size: int
    axes: tuple[str, ...]


Problems = Callable[[Layout], Iterable[str]]
"""Gives the reasons why a layout does not suit a model."""


def workable_layouts(world_size: int, problems: Problems = lambda layout: ()) -> Iterator[Layout]:
    """Every layout of so many ranks that has no problems."""
    # A further axis mends no problem. So the axes that a model limits come first, and rule out most layouts early.
    layouts = [Layout()]
    for axis in ("tp", "cp", "pp", "ep", "fsdp"):
        wider = (replace(at, **{axis: degree}) for at in layouts for degree in _divisors(world_size // at.world_size))
        layouts = [layout for layout in wider if not any(problems(layout))]
    whole = (replace(layout, dp=world_size // layout.world_size) for layout in layouts)
    return iter(sorted((layout for layout in whole if not any(problems(layout))), key=_degrees))


def require_workable(layout: Layout, world_size: int, problems: Problems = lambda layout: ()) -> None:
    """Refuse a layout that cannot run on `world_size` ranks, naming the nearest ones that can."""
    reasons = list(problems(layout))
    if layout.data_size % layout.ep:
        reasons.append(f"ep reuses the data-parallel ranks, so it must divide dp × fsdp = {layout.data_size}")
    if layout.world_size != world_size:
        reasons.append(f"it needs {layout.world_size} ranks (dp × fsdp × tp × cp × pp), but the job has {world_size}")
    if reasons:
        nearest = sorted(workable_layouts(world_size, problems), key=lambda other: _distance(layout, other))[:3]
        raise UserError(
            f"The layout {layout} cannot work: {'; '.join(reasons)}. "
            f"The nearest that do: {' or '.join(map(str, nearest))}."
        )


def _distance(wanted: Layout, other: Layout) -> tuple[float, int, int, int]:
    """Doublings and halvings between two layouts. Ties go to fewer kinds of parallelism, then to data parallelism."""
    steps = sum(abs(math.log2(a / b)) for a, b in zip(_degrees(wanted), _degrees(other), strict=True))
    return round(steps, 6), sum(degree > 1 for degree in _degrees(other)), -other.fsdp, -other.dp


@cache
def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _degrees(layout: Layout) -> tuple[int, ...]:
    return tuple(vars(layout).values())
