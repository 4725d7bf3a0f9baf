"""The state of the Ray cluster that this process is connected to, whoever started it. It needs no dashboard."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import ray

from tidemill.cluster.runtime import ray_internals
from tidemill.core.errors import InputError, quote

Resources = dict[str, float]

# Ray gives a placement group's bundles resources of their own, such as CPU_group_0_<the group's id>.
_PLACEMENT_GROUP_SUFFIX = re.compile(r"_group_(\d+_)?[0-9a-f]{36}$")


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    ip: str
    total: Resources
    available: Resources
    draining: bool
    drain_deadline: float | None
    """In Unix seconds."""


@dataclass(frozen=True)
class Process:
    """An actor, a worker or a job. What doesn't apply, or isn't known yet, is None."""

    id: str
    state: str
    pid: int | None
    node_id: str | None
    name: str | None = None
    class_name: str | None = None


@dataclass(frozen=True)
class Demand:
    """The tasks and actors that wait for one shape of resources."""

    shape: Resources
    ready: int
    """Requests for a worker that some node could grant once it has free resources."""
    infeasible: int
    """Requests that no node could grant."""
    backlog: int
    """Tasks behind those requests, of either kind, for which no worker has been asked yet."""


@dataclass(frozen=True)
class PlacementGroup:
    id: str
    name: str | None
    strategy: str
    bundles: tuple[Resources, ...]


@dataclass(frozen=True)
class ClusterState:
    total: Resources
    available: Resources
    """It has every key of `total`. A draining node offers nothing."""
    nodes: tuple[Node, ...]
    """Only the live nodes."""
    actors: tuple[Process, ...]
    workers: tuple[Process, ...]
    jobs: tuple[Process, ...]
    demand: tuple[Demand, ...]
    """Sorted with the longest queue first."""
    pending_placement_groups: tuple[PlacementGroup, ...]
    max_resources: Resources | None
    """What the cluster may grow to, if its autoscaler has reported that."""


def snapshot(max_shapes: int | None = None) -> ClusterState:
    """Read the cluster's state. Nodes report about ten times a second, so a change may take that long to show."""
    if max_shapes is not None and not (isinstance(max_shapes, int) and max_shapes >= 0):
        raise InputError(f"max_shapes must be None, or a whole number from 0, and not {quote(max_shapes)}.")
    nodes = live_nodes()
    return ClusterState(
        total=_sum(node.total for node in nodes),
        available=_sum(node.available for node in nodes),
        nodes=nodes,
        actors=_actors(),
        workers=_workers({node.id for node in nodes}),
        jobs=_jobs(),
        demand=_demand()[:max_shapes],
        pending_placement_groups=_pending_groups(),
        max_resources=ray_internals.max_resources(),
    )


def drain(node_id: str, deadline_s: float | None = None) -> None:
    """Give the node no new work, and let it leave once it is empty.

    A Tidemill run stops what it still has there after `deadline_s` seconds, and runs it elsewhere. Ray itself enforces
    no deadline, so the actors of other programs keep the node for as long as they live.
    """
    if deadline_s is not None and not (isinstance(deadline_s, int | float) and 0 <= deadline_s <= 10**9):
        raise InputError(f"deadline_s must be None, or from 0 to a billion seconds, and not {quote(deadline_s)}.")
    if all(node.id != node_id for node in live_nodes()):  # Ray would accept it
        raise InputError(f"Ray has no live node with the id {quote(node_id)}. snapshot().nodes lists them.")
    ray_internals.drain(node_id, None if deadline_s is None else time.time() + deadline_s)


def live_nodes() -> tuple[Node, ...]:
    if not ray.is_initialized():
        raise InputError("This process is not connected to Ray. Call ray.init first.")
    # Drains are read first, so that a node that finishes draining meanwhile is not counted as available.
    deadlines, free = ray_internals.drain_deadlines(), ray_internals.available_by_node()
    nodes = []
    for row in ray.nodes():
        if row["Alive"]:
            node, ip, total = row["NodeID"], row["NodeManagerAddress"], dict(row["Resources"])
            offered = {} if node in deadlines else free.get(node, total)
            available = {name: offered.get(name, 0.0) for name in total}
            nodes.append(
                Node(node, row["NodeName"] or ip, ip, total, available, node in deadlines, deadlines.get(node))
            )
    return tuple(sorted(nodes, key=lambda node: (node.name, node.id)))


def own_node() -> Node:
    here = ray.get_runtime_context().get_node_id()
    return next(node for node in live_nodes() if node.id == here)


def seconds_to_drain() -> dict[str, float]:
    """The seconds until each draining node's deadline, or infinity if it has none."""
    now = time.time()
    return {node: (deadline or math.inf) - now for node, deadline in ray_internals.drain_deadlines().items()}


def autoscaling_limit() -> Resources | None:
    """`max_resources`, if the cluster scales itself. A fleet's report doesn't count: it grows only for its own run."""
    return None if ray_internals.node_groups_are_ours() else ray_internals.max_resources()


def _actors() -> tuple[Process, ...]:
    return tuple(
        Process(
            id=row.actor_id.hex(),
            state=row.ActorState.Name(row.state),
            pid=row.pid or None,
            node_id=_node_id(row.address.node_id),
            name=row.name or None,
            class_name=row.class_name,
        )
        for row in ray_internals.actor_rows()
    )


def _workers(live: set[str]) -> tuple[Process, ...]:
    workers = []
    for row in ray_internals.worker_rows():
        node = _node_id(row.worker_address.node_id)
        # A node reports the deaths of its workers, so those of a dead node stay listed as alive.
        state = "ALIVE" if row.is_alive and node in live else "DEAD"
        workers.append(Process(row.worker_address.worker_id.hex(), state, row.pid or None, node))
    return tuple(workers)


def _jobs() -> tuple[Process, ...]:
    jobs = []
    for row in ray_internals.job_rows():
        state = "DEAD" if row.is_dead else "ALIVE"
        jobs.append(Process(row.job_id.hex(), state, row.driver_pid, _node_id(row.driver_address.node_id)))
    return tuple(jobs)


def _demand() -> tuple[Demand, ...]:
    counts: dict[tuple[tuple[str, float], ...], list[int]] = {}
    for row in ray_internals.demand_rows():
        # Work in a placement group asks for each resource twice, as the group's and as its bundle's.
        shape = {_PLACEMENT_GROUP_SUFFIX.sub("", name): amount for name, amount in row.shape.items()}
        key = tuple(sorted(each for each in shape.items() if each[0] != "bundle"))
        added = row.num_ready_requests_queued, row.num_infeasible_requests_queued, row.backlog_size
        counts[key] = [old + new for old, new in zip(counts.get(key, [0, 0, 0]), added, strict=True)]
    longest_first = sorted(counts.items(), key=lambda item: (-sum(item[1]), item[0]))
    return tuple(Demand(dict(shape), *each) for shape, each in longest_first if any(each))


def _pending_groups() -> tuple[PlacementGroup, ...]:
    return tuple(
        PlacementGroup(group, row["name"] or None, row["strategy"], tuple(map(dict, row["bundles"].values())))
        for group, row in ray.util.placement_group_table().items()
        if row["state"] in ("PENDING", "RESCHEDULING")
    )


def _node_id(raw: bytes) -> str | None:
    return raw.hex() if raw.strip(b"\xff") else None


def _sum(parts: Iterable[Mapping[str, float]]) -> Resources:
    sums: Resources = {}
    for part in parts:
        for name, amount in part.items():
            sums[name] = round(sums.get(name, 0.0) + amount, 4)  # Ray counts in ten-thousandths
    return sums
