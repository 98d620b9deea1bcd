"""Scoring completions with reward functions, which are called as TRL calls them."""

import asyncio
import inspect
import math
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import groupby
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
import torch

from lamella.built_in import find_reward, require_weight_for_each
from lamella.data.prompt_rows import Prompt
from lamella.errors import UserError
from lamella.references import resolve

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class Reply(NamedTuple):
    prompt: Prompt
    text: str
    tokens: list[int]


class Rewards:
    """Each of `specs` is a function, `file.py:name`, a built-in reward's name, or a reward model's id or folder."""

    def __init__(self, specs: Sequence[Any], weights: Sequence[float] = ()) -> None:
        require_weight_for_each(specs, weights)
        self._functions = [_function(spec) for spec in specs]
        self._models = [function for function in self._functions if hasattr(function, "bytes_needed")]
        self.weights = np.array(weights or [1.0] * len(specs))
        self._columns: set[str] = set()
        self.names = _distinct(map(name_of, self._functions))

    def expect_columns(self, columns: Collection[str], complete: bool = True) -> None:
        """A row that lacks one of these gives None. If they are `complete`, a function may need no other."""
        self._columns = set(columns)
        for name, function in zip(self.names, self._functions, strict=True):
            missing = [each for each in _required(function) if each not in (*_ALWAYS_GIVEN, *columns)]
            if missing and complete:
                remedy = "Name the column of answers with --columns output=NAME" if "answer" in missing else "Add it"
                raise UserError(
                    f"The reward {name} needs the column {missing[0]!r}, and the data has "
                    f"{', '.join(sorted(columns)) or 'only prompts'}. {remedy}."
                )

    def bytes_needed(self, dtype: torch.dtype, length: int) -> int:
        """By the reward models, for texts of so many tokens."""
        return sum(model.bytes_needed(dtype, length) for model in self._models)

    def load(self, dtype: torch.dtype, device: torch.device) -> None:
        for model in self._models:
            model.load(dtype, device)

    def score(self, replies: Sequence[Reply], **more: Any) -> np.ndarray:
        """`[replies, functions]`, with NaN where a function gave None. `more` goes to the functions as it is."""
        scores = np.empty((len(replies), len(self._functions)))
        more = {"trainer_state": None, "log_metric": _ignore, "log_extra": _ignore} | more
        for at, (name, function) in enumerate(zip(self.names, self._functions, strict=True)) if replies else ():
            try:
                values = call(function, self._arguments(replies) | more)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise UserError(self._explain(name, function, replies, more, error)) from error
            scores[:, at] = _checked(name, values, replies)
        return scores

    def total(self, scores: np.ndarray) -> np.ndarray:
        """Each reply's weighted sum, which is NaN if no function scored it."""
        return np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * self.weights, axis=1))

    def _arguments(self, replies: Sequence[Reply]) -> dict[str, Any]:
        prompts = [reply.prompt for reply in replies]
        completions = [
            text if isinstance(prompt.content, str) else [{"role": "assistant", "content": text}]
            for prompt, text, _ in replies
        ]
        return as_columns(prompts, self._columns) | {
            "completions": completions,
            "completion_ids": [list(reply.tokens) for reply in replies],
        }

    def _explain(self, name: str, function: Any, replies: Sequence[Reply], more: Any, error: Exception) -> str:
        """A function gets many rows at once, so it is called again for each, to find one that it fails on."""
        where = places_of(reply.prompt for reply in replies)
        for place, group in groupby(replies, lambda reply: reply.prompt.place):
            try:
                call(function, self._arguments(list(group)) | more)
            except Exception as again:
                where, error = place, again
                break
        return f"The reward {name} failed on {where}, with {describe_exception(error)}."


def as_columns(prompts: Sequence[Prompt], expected: Collection[str] = ()) -> dict[str, list[Any]]:
    names = sorted({*expected, *(name for prompt in prompts for name in prompt.columns)})
    columns = {name: [prompt.columns.get(name) for prompt in prompts] for name in names}
    return columns | {"prompts": [prompt.content for prompt in prompts]}


def call(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call a user's function, which may be async, with those of the arguments that it takes."""
    parameters = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    if not inspect.isawaitable(result := function(**arguments)):
        return result
    with ThreadPoolExecutor(1) as pool:  # In a notebook, this thread runs a loop already.
        return pool.submit(_event_loop().run_until_complete, result).result()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client that a function keeps is bound to its loop."""
    return asyncio.new_event_loop()


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # a partial
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def places_of(prompts: Iterable[Prompt]) -> str:
    first, *others = dict.fromkeys(prompt.place for prompt in prompts)
    return first + f" and {len(others)} more" * bool(others)


def describe_exception(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {str(error).rstrip('.'):.500} ({frame.filename}, line {frame.lineno})"


def _function(spec: Any) -> Any:
    if callable(found := resolve(spec)) and not isinstance(found, torch.nn.Module):
        return found
    if not isinstance(found, str) and not hasattr(found, "__fspath__"):
        raise UserError(
            f"A reward is a function, or a reward model's id or folder, not a {type(found).__name__}. "
            "Save a loaded model, and give its folder."
        )
    if place := find_reward(str(found)):
        return resolve_name(place)
    from lamella.tasks.rl.reward_model import RewardModel  # It imports transformers.

    return RewardModel(str(found))


def _distinct(names: Iterable[str]) -> list[str]:
    seen, found = Counter[str](), []
    for name in names:
        seen[name] += 1
        found.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return found


def _required(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return [each.name for each in named if each.default is each.empty]


def _checked(name: str, values: Any, replies: Sequence[Reply]) -> list[float]:
    values = values.tolist() if isinstance(values, torch.Tensor | np.ndarray) else values
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    if not is_list or len(values := list(values)) != len(replies):
        found = f"{len(values)} reward(s)" if is_list else f"{values!r:.60}"
        raise UserError(
            f"The reward {name} returned {found} for the {len(replies)} completion(s) of "
            f"{places_of(reply.prompt for reply in replies)}. It must return a list with one for each."
        )
    for value, reply in zip(values, replies, strict=True):
        if value is not None and not _is_finite(value):
            raise UserError(
                f"The reward {name} returned {value!r:.60} for {reply.prompt.place}, on the completion "
                f"{reply.text!r:.100}. It must return a finite number, or None where it does not apply."
            )
    return [math.nan if value is None else float(value) for value in values]


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


def _ignore(*_: Any, **__: Any) -> None:
    pass
