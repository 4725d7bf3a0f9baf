"""A runner's Ray resources. Ray would wait for ever for those that it lacks, so they are checked first."""

import asyncio
import math
import time
from collections.abc import Mapping
from typing import Any

import ray

from tidemill.core.errors import InputError

_UNITS = 10_000  # Ray counts in ten-thousandths, and cuts off the rest
_RELEASE_S = 5.0


def actor_options(resources: Mapping[str, float]) -> dict[str, Any]:
    """With no CPU unless asked: the cores stay on offer to the Ray tasks that workflows start."""
    custom = dict(resources)
    options = {"num_cpus": custom.pop("CPU", 0), "num_gpus": custom.pop("GPU", 0)}
    return options | ({"memory": custom.pop("memory")} if "memory" in custom else {}) | {"resources": custom}


async def require(resources: Mapping[str, float], runners: int) -> None:
    """Raise unless the cluster has room for so many runners."""
    for name, amount in resources.items():
        if amount < 0 or 0 < amount < 1 / _UNITS or (name == "GPU" and amount > 1 and amount % 1):
            rule = "0, or at least 0.0001. More than one GPU must be a whole number"
            raise InputError(f"scheduler.runner_resources: {name} is {amount:g}. It must be {rule}.")
    if not (wanted := {name: amount for name, amount in resources.items() if amount}):
        return

    def refusal(name: str, reason: str) -> InputError:
        need = f"{runners} runners need {wanted[name] * runners:g} of {name}"
        return InputError(f"scheduler.runner_resources: {need}, {reason}.")

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    for name, amount in wanted.items():
        if (fit := sum(_fit(name, amount, node) for node in nodes)) < runners:
            total = sum(node.get(name, 0) for node in nodes)
            raise refusal(name, f"and the cluster has {total:g}" + (f", with room for {fit}" if total else ""))
    if (fit := sum(min(_fit(name, amount, node) for name, amount in wanted.items()) for node in nodes)) < runners:
        together = " and ".join(wanted)
        raise InputError(f"scheduler.runner_resources: nodes that have {together} hold {fit} of {runners} runners.")

    # What has just been released takes a moment to show, and Ray has no event for it.
    deadline = time.monotonic() + _RELEASE_S
    while True:
        free = ray.available_resources()
        lacking = [name for name, each in wanted.items() if round(free.get(name, 0) * _UNITS) < _units(each) * runners]
        if not lacking:
            return
        if time.monotonic() > deadline:
            raise refusal(lacking[0], f"and others hold all but {free.get(lacking[0], 0):g}")
        await asyncio.sleep(0.05)


def _fit(name: str, amount: float, node: Mapping[str, float]) -> int:
    if name == "GPU" and amount < 1:  # a share can't span two of them
        return int(node.get(name, 0)) * (_UNITS // _units(amount))
    return round(node.get(name, 0) * _UNITS) // _units(amount)


def _units(amount: float) -> int:
    return max(1, math.floor(amount * _UNITS))
