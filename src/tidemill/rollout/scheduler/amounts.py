"""Amounts of resources, as Ray counts them. Checking a config needs these, so Ray is not imported here."""

import math
from collections.abc import Mapping

from tidemill.core.errors import InputError

UNITS = 10_000  # Ray counts in ten-thousandths, and cuts off the rest


def check_amounts(resources: Mapping[str, float]) -> None:
    for name, amount in resources.items():
        if amount < 0 or 0 < amount < 1 / UNITS or (name == "GPU" and amount > 1 and amount % 1):
            rule = "0, or at least 0.0001. More than one GPU must be a whole number"
            raise InputError(f"scheduler.runner_resources: {name} is {amount:g}. It must be {rule}.")


def fit_on(name: str, amount: float, node: Mapping[str, float]) -> int:
    """How many runners fit on the node, counting only one resource."""
    if name == "GPU" and amount < 1:  # a fraction can't span two GPUs
        return int(node.get(name, 0)) * (UNITS // units(amount))
    return round(node.get(name, 0) * UNITS) // units(amount)


def units(amount: float) -> int:
    return max(1, math.floor(amount * UNITS))
