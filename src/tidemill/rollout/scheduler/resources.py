"""A runner's Ray resources. Ray would wait for ever for those that it lacks, so they are checked first."""

import asyncio
from collections.abc import Mapping
from typing import Any

import ray

from tidemill.cluster.state import autoscaling_limit, live_nodes
from tidemill.core.errors import InputError
from tidemill.core.process import clock
from tidemill.rollout.scheduler.amounts import UNITS, check_amounts, fit_on, units

_RELEASE_S = 5.0


def actor_options(resources: Mapping[str, float]) -> dict[str, Any]:
    """A runner holds no CPU unless asked to, so that the cores stay free for the Ray tasks that workflows start."""
    custom = dict(resources)
    options = {"num_cpus": custom.pop("CPU", 0), "num_gpus": custom.pop("GPU", 0)}
    return options | ({"memory": custom.pop("memory")} if "memory" in custom else {}) | {"resources": custom}


async def require(resources: Mapping[str, float], runners: int) -> None:
    """Raise unless so many runners fit on the cluster, or it can grow until they do."""
    check_amounts(resources)
    if not runners or not (wanted := {name: amount for name, amount in resources.items() if amount}):
        return
    present, most = ray.cluster_resources(), autoscaling_limit() or {}
    beyond = [name for name, amount in wanted.items() if present.get(name, 0) < amount * runners]
    if beyond and all(most.get(name, 0) >= wanted[name] * runners for name in beyond):
        return

    def shortage(name: str, reason: str) -> InputError:
        need = f"{runners} runners need {wanted[name] * runners:g} of {name}"
        return InputError(f"scheduler.runner_resources: {need}, {reason}.")

    nodes = [node.total for node in live_nodes() if not node.draining]
    for name, amount in wanted.items():
        if (fit := sum(fit_on(name, amount, node) for node in nodes)) < runners:
            total = sum(node.get(name, 0) for node in nodes)
            raise shortage(name, f"and the cluster has {total:g}" + (f", with room for {fit}" if total else ""))
    if (fit := sum(min(fit_on(name, amount, node) for name, amount in wanted.items()) for node in nodes)) < runners:
        together = " and ".join(wanted)
        raise InputError(f"scheduler.runner_resources: nodes that have {together} hold {fit} of {runners} runners.")

    # What has just been released takes a moment to show, and Ray has no event for it.
    deadline = clock.now() + _RELEASE_S
    while True:
        free = ray.available_resources()
        lacking = [name for name, each in wanted.items() if round(free.get(name, 0) * UNITS) < units(each) * runners]
        if not lacking:
            return
        if clock.now() > deadline:
            raise shortage(lacking[0], f"and others hold all but {free.get(lacking[0], 0):g}")
        await asyncio.sleep(0.05)
