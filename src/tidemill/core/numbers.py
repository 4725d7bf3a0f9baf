"""Arithmetic on a user's numbers, which may be as large as a float can be. None of it raises or overflows on those."""

import math
import statistics
import sys
from collections.abc import Iterable
from typing import Any

FLOAT32_MAX = (2 - 2**-23) * 2.0**127


def mean(values: Iterable[float]) -> float:
    """As `statistics.fmean`, whose sum can overflow."""
    values = list(values)
    if not all(map(math.isfinite, values)):
        return sum(values)
    try:
        return statistics.fmean(values)
    except OverflowError:
        return statistics.mean(values)  # which is exact, and slow


def as_float(value: Any) -> float:
    """As `float`, but an integer or a fraction beyond its range is infinite, as a `Decimal` is."""
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def bounded(value: float, limit: float = sys.float_info.max) -> float:
    return max(-limit, min(value, limit)) if abs(value) > limit else value


def decimal_text(value: float, places: int) -> str:
    """With an exponent, if it would otherwise have too many digits to read."""
    return f"{value:.{places}{'f' if abs(value) < 1e9 else 'e'}}"
