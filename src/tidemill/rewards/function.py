"""Calling a reward function: which columns it gets, and what its result means."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tidemill.core.errors import InputError, listing, quote
from tidemill.core.user_code import load_object
from tidemill.rewards.builtin import BUILT_IN

Reference = str | Callable[..., Any]


class Score(NamedTuple):
    reward: float | None
    """None where the function chose not to judge the answer."""
    parts: dict[str, float]


class RewardFunction:
    """`score(response, **row)`. It gets the columns that it names, or all of them if it takes `**row`."""

    def __init__(self, reference: Reference) -> None:
        self._function = _resolve(reference)
        self.is_async = any(map(inspect.iscoroutinefunction, [self._function, type(self._function).__call__]))
        parameters = list(inspect.signature(self._function).parameters.values())
        if not parameters or parameters[0].kind in (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD):
            raise InputError("reward.name: the function must take the response first, as in score(response, **row).")
        if "completions" in (parameter.name for parameter in parameters[:2]):
            raise InputError("reward.name: the function must score one answer at a time, as score(response, **row).")
        self._first = parameters[0].name
        named = [each for each in parameters[1:] if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self._accepted = None if parameters[-1].kind is parameters[-1].VAR_KEYWORD else {each.name for each in named}
        self.required_columns = [each.name for each in named if each.default is each.empty]

    async def __call__(self, response: str, row: Mapping[str, Any]) -> Score:
        names = (row.keys() if self._accepted is None else self._accepted & row.keys()) - {self._first}
        result = self._function(response, **{name: row[name] for name in names})
        if inspect.isawaitable(result):
            result = await result
        if not isinstance(result, Mapping):
            return Score(_number(result), {})
        parts = {str(name): number for name, value in result.items() if (number := _number(value)) is not None}
        if "reward" in result:
            return Score(parts.pop("reward", None), parts)
        return Score(math.fsum(parts.values()) if parts else None, parts)


def _resolve(reference: Reference) -> Callable[..., Any]:
    if not isinstance(reference, str):
        return reference
    if reference in BUILT_IN:
        return BUILT_IN[reference]
    if ":" not in reference:
        raise InputError(
            f"reward.name: no reward {quote(reference)}. Built in: {listing(BUILT_IN)}. "
            'Name your own as "file.py:function".'
        )
    if not callable(function := load_object(reference)):
        raise InputError(f"reward.name: {reference} is not a function.")
    return function


def _number(value: Any) -> float | None:
    if value is None:
        return None
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise InputError(
            f"The reward function returned {value!r:.80}. It must return a finite number, a dict of them, "
            "or None to leave the answer out."
        )
    return float(value)
