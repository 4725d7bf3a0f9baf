"""Warnings that arise in a runner. Metrics are all that reaches the driver, so each is a metric with the value 0."""

from collections.abc import Iterable

IGNORED_FIELD = "warnings/ignored_field/"


def ignored_fields(names: Iterable[str]) -> dict[str, float]:
    """For what a request has asked of the prompt, to no effect."""
    return {IGNORED_FIELD + name[:60]: 0.0 for name in names}
