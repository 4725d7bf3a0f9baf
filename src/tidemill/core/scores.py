"""What a reward is given, and what the result of a user's reward function or agent means."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tidemill.core.errors import InputError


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

    @property
    def parsed(self) -> dict[str, Any]:
        """The `message`. A reply that was not parsed is all content."""
        return self.message or {"role": "assistant", "content": self.text, "reasoning_content": "", "tool_calls": []}


class Score(NamedTuple):
    reward: float | None
    """It is None where the function chose not to judge the answer."""
    parts: dict[str, float]


def read_score(result: Any, who: str = "The reward function") -> Score:
    def number(value: Any) -> float | None:
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise InputError(
                f"{who} returned {value!r:.80}. It must return a finite number, a dict of them, "
                "or None to leave the answer out."
            )
        return None if value is None else float(value)

    if not isinstance(result, Mapping):
        return Score(number(result), {})
    parts = {str(name): known for name, value in result.items() if (known := number(value)) is not None}
    if "reward" in result:
        return Score(parts.pop("reward", None), parts)
    return Score(math.fsum(parts.values()) if parts else None, parts)
