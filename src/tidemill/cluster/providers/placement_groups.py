"""Blocks on a Ray that scales itself, as on KubeRay. Each is a placement group, with a bundle for each node.

A group that waits is demand to Ray's autoscaler, and one that is removed leaves its nodes idle for that to take back.
The nodes are not ours: we neither start nor drain them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tidemill.cluster.provider import Job, JobStatus
from tidemill.cluster.state import live_nodes, room_to_grow
from tidemill.cluster.strategy import BlockState
from tidemill.core.errors import InputError


class Reservations:
    def __init__(self, resources: Mapping[str, float], nodes: int) -> None:
        self._bundles = [dict(resources) for _ in range(nodes)]
        self._groups: dict[str, Any] = {}
        self.places: dict[str, list[tuple[str, Any]]] = {}
        """Of the jobs that run: each bundle's node, and the scheduling strategy that puts an actor into it."""
        if (most := room_to_grow()) is not None:
            for name, amount in resources.items():
                present = sum(node.total.get(name, 0) for node in live_nodes())
                if (reach := max(most.get(name, 0), present)) < amount * nodes:
                    limit = f"this cluster can grow to no more than {reach:g}"
                    raise InputError(f"fleet: a block needs {amount * nodes:g} of {name}, and {limit}.")

    def submit(self, job: Job) -> str:
        group = ray.util.placement_group(self._bundles, strategy="STRICT_SPREAD")
        self._groups[name := group.id.hex()[:12]] = group
        return name

    def status(self, ids: Sequence[str]) -> Mapping[str, JobStatus]:
        statuses, places, reason = {}, {}, None
        for name in filter(self._groups.__contains__, ids):
            row = ray.util.placement_group_table(group := self._groups[name])
            if row["state"] == "CREATED":
                statuses[name] = JobStatus(BlockState.RUNNING)
                nodes = row["bundles_to_node_id"]
                places[name] = [(nodes[each], PlacementGroupSchedulingStrategy(group, each)) for each in sorted(nodes)]
            elif row["state"] in ("PENDING", "PREPARED"):
                statuses[name] = JobStatus(BlockState.PENDING, reason := reason or self._lack())
            else:
                statuses[name] = JobStatus(BlockState.FAILED, "a node of it was lost")
                self.cancel([name])
        self.places = places
        return statuses

    def cancel(self, ids: Sequence[str]) -> None:
        for name in filter(self._groups.__contains__, ids):
            ray.util.remove_placement_group(self._groups.pop(name))

    def _lack(self) -> str:
        absent = [f"{amount:g} of {name}" for name, amount in self._bundles[0].items() if self._no_node_has(name)]
        return f"no node has {' or '.join(absent)} yet" if absent else "no node has room yet"

    def _no_node_has(self, name: str) -> bool:
        return all(node.total.get(name, 0) < self._bundles[0][name] for node in live_nodes())
