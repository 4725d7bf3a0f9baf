"""The state of the Ray that this process is connected to, whoever started it. It needs no dashboard."""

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
_OF_A_GROUP = re.compile(r"_group_(\d+_)?[0-9a-f]{36}$")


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
    """Requests for a worker that some node could grant once it has room."""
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
    """The live ones."""
    actors: tuple[Process, ...]
    workers: tuple[Process, ...]
    jobs: tuple[Process, ...]
    demand: tuple[Demand, ...]
    """The longest line first."""
    pending_placement_groups: tuple[PlacementGroup, ...]
    max_resources: Resources | None
    """What the cluster may grow to, if its autoscaler has said."""


def snapshot(max_shapes: int | None = None) -> ClusterState:
    """Nodes report to Ray's head about ten times a second, so a change may take that long to show."""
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
        max_resources=max_resources(),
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
    # In this order, a node that finishes its drain meanwhile is not taken for one that offers its resources.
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
    """By node: the time to its deadline, which is infinite if it has none."""
    now = time.time()
    return {node: (deadline or math.inf) - now for node, deadline in ray_internals.drain_deadlines().items()}


def max_resources() -> Resources | None:
    most = ray_internals.max_resources()
    return None if most is None else dict(most)


def room_to_grow() -> Resources | None:
    """`max_resources`, if the cluster scales itself. A fleet grows for its own run alone, which may be dead by now."""
    return None if ray_internals.node_groups_are_ours() else max_resources()


def _actors() -> tuple[Process, ...]:
    return tuple(
        Process(
            id=row.actor_id.hex(),
            state=ray_internals.actor_state(row),
            pid=row.pid or None,
            node_id=_node_id(row.address.node_id),
            name=row.name or None,
            class_name=row.class_name,
        )
        for row in ray_internals.actor_rows()
    )


def _workers(live: set[str]) -> tuple[Process, ...]:
    """Ray hears of a worker's end from its node, and so never if that has died."""
    return tuple(
        Process(row.worker_address.worker_id.hex(), "ALIVE" if is_alive else "DEAD", row.pid or None, node)
        for row in ray_internals.worker_rows()
        for node in [_node_id(row.worker_address.node_id)]
        for is_alive in [row.is_alive and node in live]
    )


def _jobs() -> tuple[Process, ...]:
    return tuple(
        Process(row.job_id.hex(), "DEAD" if row.is_dead else "ALIVE", row.driver_pid, _node_id(address.node_id))
        for row in ray_internals.job_rows()
        for address in [row.driver_address]
    )


def _demand() -> tuple[Demand, ...]:
    counts: dict[tuple[tuple[str, float], ...], list[int]] = {}
    for row in ray_internals.demand_rows():
        # Work in a placement group asks for each resource twice, as the group's and as its bundle's.
        shape = {_OF_A_GROUP.sub("", name): amount for name, amount in row.shape.items()}
        key = tuple(sorted(each for each in shape.items() if each[0] != "bundle"))
        news = row.num_ready_requests_queued, row.num_infeasible_requests_queued, row.backlog_size
        counts[key] = [old + new for old, new in zip(counts.get(key, [0, 0, 0]), news, strict=True)]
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
