"""A status report in words and tables, for the terminal and the dashboard alike. No I/O."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tidemill.rollout.scheduler.work import RUNNERS_OWN_STATE
from tidemill.run.monitor.live import Report

StatusTable = tuple[str, Sequence[str], list[list[Any]]]
"""A title, the headings and the rows."""


def headlines(report: Report) -> Iterator[str]:
    if run := report.get("run"):
        yield f"Run: {run['folder']}"
        yield f"{run['step']:,} of {run['steps']:,} steps done, now {run['activity']}"
        yield f"Tasks: {run['running_tasks']:,} running, {run['waiting_tasks']:,} waiting"
        yield f"Waiting for: {run['waiting_for'][0]}"
    if store := report.get("store"):
        alive = sum(unit["alive"] for unit in store["units"])
        yield (
            f"Store: {store['rows']:,} rows, {_size(store['bytes'])} of {_size(store['capacity_bytes'])}, "
            f"{store['waiting_puts']} puts waiting, {alive} of {len(store['units'])} units alive"
        )
    for kind in ("actors", "workers", "jobs"):
        states = Counter(each["state"].lower().replace("_", " ") for each in report[kind])
        yield f"{kind.capitalize()}: " + (", ".join(f"{states[each]:,} {each}" for each in sorted(states)) or "none")


def tables(report: Report) -> Iterator[StatusTable]:
    names, most = {node["id"]: node["name"] for node in report["nodes"]}, report["max_resources"] or {}
    resources = [
        [name, *(_amount(name, each.get(name)) for each in (report["available"], report["total"], most))]
        for name in sorted(report["total"].keys() | most.keys())
        if not name.startswith("node:")
    ]
    yield "Resources", ["Resource", "Available", "Total", "At most"], resources
    nodes = [[node["name"], node["ip"], node["id"][:8], _free(node), _draining(node)] for node in report["nodes"]]
    yield "Nodes", ["Name", "IP", "Id", "Available", "State"], nodes
    demand = [[_shape(each["shape"]), each["ready"], each["infeasible"], each["backlog"]] for each in report["demand"]]
    yield "Demand", ["Shape", "Ready", "Infeasible", "Backlog"], demand
    groups = [
        [each["name"] or each["id"][:12], each["strategy"], "; ".join(map(_shape, each["bundles"]))]
        for each in report["pending_placement_groups"]
    ]
    yield "Placement groups that wait", ["Group", "Strategy", "Bundles"], groups
    models = [[each["name"], each["place"], each["state"]] for each in report.get("models", [])]
    yield "Ranks and engines", ["Name", "Place", "State"], models
    blocks = [
        [each["name"], each["id"], each["state"], _span(each["age_s"]), each["running_tasks"], each["reason"]]
        for each in reversed(report.get("blocks", []))
    ]
    yield "Blocks", ["Block", "Job", "State", "Age", "Tasks", "Reason"], blocks
    runners = [
        [each["id"], names.get(each["node_id"]), each["pid"], each["running_tasks"], _progress(each["state"])]
        for each in report.get("runners", [])
    ]
    yield "Runners", ["Runner", "Node", "Pid", "Tasks", "Workflow's state"], runners


def _free(node: Mapping[str, Any]) -> str:
    shown = [name for name in sorted(node["total"]) if not name.startswith("node:") and "memory" not in name]
    return ", ".join(f"{node['available'][name]:g}/{node['total'][name]:g} {name}" for name in shown)


def _draining(node: Mapping[str, Any]) -> str:
    if node["drain_deadline"] is None:
        return "draining" if node["draining"] else "alive"
    return f"draining, {_span(max(0, node['drain_deadline'] - time.time()))} left"


def _progress(state: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in state.items() if key not in RUNNERS_OWN_STATE)


def _shape(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{_amount(name, amount)} {name}" for name, amount in resources.items()) or "no resources"


def _amount(name: str, amount: float | None) -> str:
    if amount is None:
        return ""
    return "no limit" if amount >= 2**62 else _size(amount) if name.endswith("memory") else f"{amount:g}"


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def _span(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
