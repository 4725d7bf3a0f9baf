"""What a reward is given, and what the result of a user's reward function or agent means."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple, Self

from tidemill.core.errors import InputError, quote, shown
from tidemill.core.warnings import SCORE_IN_SUM

TIMED_OUT = "reward_timed_out"
"""With `reward.timeout_s`, the part that is 1 for an answer that has reached it, and otherwise 0."""


class Completion(NamedTuple):
    """One rollout, as a reward sees it."""

    text: str
    """The whole of the last reply, with its thinking and special tokens, and without its end token."""
    tokens: list[int] | None = None
    """The ids after the first prompt."""
    message: dict[str, Any] | None = None
    """The last reply, parsed into `content`, `reasoning_content` and `tool_calls`."""
    transcript: list[dict[str, Any]] | None = None
    """Every message after the prompt, if tools were offered."""
    folder: str | None = None
    """The folder in which a command has worked."""
    environment: Any = None
    """A copy of the attributes of an environment with TRL's interface, as the episode has left them."""


class Conversation(NamedTuple):
    """One rollout, as a judge sees it."""

    opening: list[dict[str, Any]]
    rest: list[dict[str, Any]]


class _Numbers(NamedTuple):
    reward: float | None
    """It is None where the function chose not to judge the answer."""
    parts: dict[str, float]


class Score(_Numbers):
    """It unpacks as a pair, without its `feedback`: what the reward has to say of the answer, for a teacher."""

    feedback = ""

    def __new__(cls, reward: float | None, parts: dict[str, float], feedback: str = "") -> Self:
        score = super().__new__(cls, reward, parts)
        score.feedback = feedback
        return score


def feedback_in(result: Any) -> str:
    feedback = result.get("feedback") if isinstance(result, Mapping) else None
    return feedback if isinstance(feedback, str) else ""


def finite_number(value: Any) -> float | None:
    """The value as a float, if it is a finite number or a bool, of Python or of a library. Text is none."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # arrays and tensors raise all of these
        if not isinstance(value, str | bytes) and math.isfinite(value):
            return float(value)
    return None


def sum_of_parts(parts: Iterable[float]) -> float:
    try:
        return float(sum(map(Fraction, parts := list(parts))))  # `math.fsum` can overflow halfway
    except OverflowError:
        raise InputError(
            f"A reward's parts, {shown(parts)}, add up to more than a float holds. Scale them down."
        ) from None


def read_score(result: Any, who: str = "The reward function") -> Score:
    def number(value: Any, name: object = None) -> float | None:
        if (known := finite_number(value)) is None and value is not None:
            raise InputError(
                f"{who} returned {shown(value)}{'' if name is None else f' as {quote(name)}'}. It must return a finite "
                "number within a float's range, a dict of them, or None to leave the answer out."
            )
        return known

    if not isinstance(result, Mapping):
        return Score(number(result), {})
    numbers = {name: value for name, value in result.items() if not (name == "feedback" and isinstance(value, str))}
    parts = {str(name): known for name, value in numbers.items() if (known := number(value, name)) is not None}
    if "reward" in result:
        return Score(parts.pop("reward", None), parts, feedback_in(result))
    warning = {SCORE_IN_SUM: 0.0} if "score" in result else {}
    return Score(sum_of_parts(parts.values()) if parts else None, parts | warning, feedback_in(result))
