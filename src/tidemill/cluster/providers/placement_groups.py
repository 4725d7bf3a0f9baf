"""The `ray` provider, for a cluster that scales itself, as on KubeRay. Each block is a placement group.

A group has one bundle per node. While pending it is demand to Ray's autoscaler, and removing it leaves its nodes idle
for that autoscaler to release. Tidemill neither starts nor drains these nodes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tidemill.cluster.provider import Job, JobStatus
from tidemill.cluster.state import autoscaling_limit, live_nodes
from tidemill.cluster.strategy import BlockState
from tidemill.core.errors import InputError


class PlacementGroupProvider:
    def __init__(self, resources: Mapping[str, float], nodes: int) -> None:
        self._bundles = [dict(resources) for _ in range(nodes)]
        self._groups: dict[str, Any] = {}
        self.placements: dict[str, list[tuple[str, Any]]] = {}
        """For each running job: each bundle's node, and the scheduling strategy that places an actor in the bundle."""
        if (maximum := autoscaling_limit()) is not None:
            for name, amount in resources.items():
                present = sum(node.total.get(name, 0) for node in live_nodes())
                if (reachable := max(maximum.get(name, 0), present)) < amount * nodes:
                    limit = f"this cluster can grow to no more than {reachable:g}"
                    raise InputError(f"fleet: a block needs {amount * nodes:g} of {name}, and {limit}.")

    def submit(self, job: Job) -> str:
        group = ray.util.placement_group(self._bundles, strategy="STRICT_SPREAD")
        self._groups[name := group.id.hex()[:12]] = group
        return name

    def status(self, ids: Sequence[str]) -> Mapping[str, JobStatus]:
        statuses, placements, reason = {}, {}, None
        for name in filter(self._groups.__contains__, ids):
            row = ray.util.placement_group_table(group := self._groups[name])
            if row["state"] == "CREATED":
                statuses[name] = JobStatus(BlockState.RUNNING)
                nodes = row["bundles_to_node_id"]
                placements[name] = [
                    (nodes[each], PlacementGroupSchedulingStrategy(group, each)) for each in sorted(nodes)
                ]
            elif row["state"] in ("PENDING", "PREPARED"):
                statuses[name] = JobStatus(BlockState.PENDING, reason := reason or self._pending_reason())
            else:
                statuses[name] = JobStatus(BlockState.FAILED, "a node of it was lost")
                self.cancel([name])
        self.placements = placements
        return statuses

    def cancel(self, ids: Sequence[str]) -> None:
        for name in filter(self._groups.__contains__, ids):
            ray.util.remove_placement_group(self._groups.pop(name))

    def _pending_reason(self) -> str:
        nodes = live_nodes()
        absent = [
            f"{amount:g} of {name}"
            for name, amount in self._bundles[0].items()
            if all(node.total.get(name, 0) < amount for node in nodes)
        ]
        return f"no node has {' or '.join(absent)} yet" if absent else "no node has room yet"
