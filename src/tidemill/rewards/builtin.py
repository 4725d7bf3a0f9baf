"""The rewards that come with Tidemill. They are quick and safe, so they run in the runner itself."""

from collections.abc import Callable
from typing import Any


def exact_match(response: str, answer: str | int | float) -> float:
    """1 if the response is the answer, space at either end aside, and otherwise 0."""
    if isinstance(answer, bool) or not isinstance(answer, str | int | float):
        raise ValueError("exact_match needs the answer as text or a number")
    return float(response.strip() == str(answer).strip())


BUILT_IN: dict[str, Callable[..., Any]] = {"exact_match": exact_match}
