"""Every use of Ray's private API. `tests/cluster` fails if Ray changes any of it."""

import logging
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import InvalidStateError
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from tidemill.cluster.runtime.environment import START_S

_FLEET_GROUP = "tidemill-fleet"
_RPC_TIMEOUT_S = 10
_POLL_S = 0.02
_NO_PORT = -1
_AGENT_PORTS = ("METRICS_AGENT_PORT_NAME", "METRICS_EXPORT_PORT_NAME", "DASHBOARD_AGENT_LISTEN_PORT_NAME")
# The raylet requires a dashboard agent, and exits when that does. This stand-in only waits for the raylet to exit.
_IDLE_AGENT = ["/bin/sh", "-c", "read -r _"]

_held_ports: list[socket.socket] = []


@contextmanager
def loopback_only() -> Iterator[None]:
    """Make this process's Ray client look up no outward address, and use the token that is in the environment now.

    Ray reads both from the environment just once. That is too early where a program has imported Ray before it
    calls us, and where it makes a second run, which has another token.
    """
    from ray._private import ray_constants

    before = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    reread_token()
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before
        _forget_token()


def reread_token() -> None:
    from ray import _raylet

    _raylet.Config.initialize("")  # type: ignore[attr-defined]
    _forget_token()


def _forget_token() -> None:
    from ray import _raylet

    _raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]


def silence_cancelled_waits() -> None:
    """Ray logs a traceback if the wait for a result is cancelled just as the result arrives, which is no fault."""
    logging.getLogger("ray._raylet").addFilter(_is_no_cancelled_wait)


def _is_no_cancelled_wait(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, InvalidStateError) and str(error).startswith("CANCELLED"))


def start_head(ip: str, folder: str, object_store_bytes: int) -> str:
    """Start a head node without a dashboard or an autoscaler, and return its address. It dies with this process.

    Even with the dashboard off, `ray.init` starts its server, which asks cloud metadata addresses where it runs.
    """
    return _start_node(ip, temp_dir=folder, object_store_memory=object_store_bytes, no_monitor=True).gcs_address


class JoinedNode:
    """A node like that of `ray start --address`, without its public route lookup. It dies with this process."""

    def __init__(self, head: str, ip: str, name: str, folder: str, resources: Mapping[str, float | None]) -> None:
        """Where `CPU` or `GPU` is None, Ray counts the machine's."""
        custom = dict(resources)
        cpus, gpus = (None if each is None else int(each) for each in (custom.pop("CPU"), custom.pop("GPU", 0)))
        self._node = _start_node(
            ip,
            gcs_address=head,
            node_name=name,
            temp_dir=folder,
            num_cpus=cpus,
            num_gpus=gpus,
            memory=custom.pop("memory", None),
            object_store_memory=custom.pop("object_store_memory"),
            resources=custom,
        )
        self.id: str = self._node.node_id
        self.raylet_pid: int = self._node.all_processes["raylet"][0].process.pid

    def drain(self, deadline: float) -> None:
        drain(self.id, deadline, self._node.get_gcs_client())


def _start_node(ip: str, **options: Any) -> Any:
    """Start a node, which is a head unless it has a `gcs_address`. This patches Ray, so it needs a process of its own.

    A raylet waits for its agents to choose their ports, and crashes if that takes 15 s, which no setting changes. So it
    is told the ports. That also lets workers start before the agents have.
    """
    from ray import _raylet
    from ray._private import node, parameter, ray_constants, services

    python_for = services._build_python_executable_command_memory_profileable

    def idle_agent_or_python(component: str, session_dir: str, unbuffered: bool = True) -> list[str]:
        is_agent = component == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT
        return list(_IDLE_AGENT) if is_agent else python_for(component, session_dir, unbuffered)

    class Node(node.Node):
        def start_gcs_server(self) -> None:
            def port_once_known(folder: str, node_id: str, name: str, timeout_ms: int) -> int:
                _wait_for_process(Path(folder, _raylet.get_port_filename(node_id, name)).exists, self, "gcs_server")  # type: ignore[attr-defined]
                return _raylet.wait_for_persisted_port(folder, node_id, name, timeout_ms)  # type: ignore[attr-defined]

            node.wait_for_persisted_port = port_once_known  # type: ignore[attr-defined]
            super().start_gcs_server()

        def start_api_server(self, **_: Any) -> None:
            pass

        def start_raylet(self, *arguments: Any, **more: Any) -> None:
            if not self.webui_url:
                services._build_python_executable_command_memory_profileable = idle_agent_or_python
                for name in _AGENT_PORTS:
                    _raylet.persist_port(self.get_session_dir_path(), self.node_id, getattr(_raylet, name), _NO_PORT)  # type: ignore[attr-defined]
            super().start_raylet(*arguments, **more)
            registered = partial(self.get_gcs_client().get_all_node_info, timeout=START_S)
            _wait_for_process(lambda: self.node_id in [each.hex() for each in registered()], self, "raylet")

    os.environ["RAY_enable_pipe_based_agent_to_parent_health_check"] = "1"  # noqa: SIM112
    parameters = parameter.RayParams(node_ip_address=ip, runtime_env_agent_port=_reserve_port(ip), **options)
    return Node(parameters, head="gcs_address" not in options, shutdown_at_exit=False, spawn_reaper=True)


def _wait_for_process(is_up: Callable[[], bool], node: Any, name: str) -> None:
    """Ray's own waits for a node's process time out after 30 s, don't notice its death, and may hold the GIL."""
    process, deadline = node.all_processes[name][0].process, time.monotonic() + START_S
    while not is_up():
        if process.poll() is not None:
            log = Path(node.get_logs_dir_path(), f"{name}.err")
            first_error = log.read_text(errors="replace").strip().partition("\n")[0] if log.exists() else ""
            raise RuntimeError(f"its {name} has ended with status {process.returncode}. {first_error}")
        if time.monotonic() > deadline:
            raise TimeoutError(f"its {name} has not answered in {START_S} s")
        time.sleep(_POLL_S)


def _reserve_port(ip: str) -> int:
    """Linux lets a server bind a port that is held like this, but never hands it out as an ephemeral port."""
    holder = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((ip, 0))
    port = holder.getsockname()[1]
    if sys.platform == "linux":
        _held_ports.append(holder)
    else:
        holder.close()
    return port


def drain(node: str, deadline: float | None, client: Any = None) -> None:
    """The deadline is in Unix seconds. `client` is a GCS client, for a process that is not connected to Ray."""
    client = _client() if client is None else client
    reason = _messages("autoscaler").DRAIN_NODE_REASON_PREEMPTION  # the only reason that a busy node can't refuse
    client.drain_node(node, reason, "Drained by Tidemill.", round((deadline or 0) * 1000), timeout=_RPC_TIMEOUT_S)


def drain_deadlines() -> dict[str, float | None]:
    """Each draining node's deadline, in Unix seconds."""
    return {node: milliseconds / 1000 or None for node, milliseconds in _state().get_draining_nodes().items()}


def available_by_node() -> dict[str, dict[str, float]]:
    return _state().available_resources_per_node()


def actor_rows() -> list[Any]:
    return _rows("ActorTableData", _accessor().get_actor_table(None, None))


def live_actor_rows() -> list[Any]:
    """Also of those that are starting, which have an address once Ray has given them a worker."""
    states = "PENDING_CREATION", "RESTARTING", "ALIVE"
    return [row for state in states for row in _rows("ActorTableData", _accessor().get_actor_table(None, state))]


def actor_id(actor: Any) -> str:
    return actor._actor_id.hex()


def worker_rows() -> list[Any]:
    """Drivers are left out, since they are listed as jobs."""
    rows = _rows("WorkerTableData", _accessor().get_worker_table())
    return [row for row in rows if row.worker_type == _messages("common").WORKER]


def job_rows() -> list[Any]:
    table = _accessor().get_job_table(skip_submission_job_info_field=True, skip_is_running_tasks_field=True)
    return _rows("JobTableData", table)


def demand_rows() -> list[Any]:
    (usage,) = _rows("ResourceUsageBatchData", [_accessor().get_all_resource_usage() or b""])
    return list(usage.resource_load_by_shape.resource_demands)


def max_resources() -> dict[str, float] | None:
    resources = _state().get_max_resources_from_cluster_config()
    return None if resources is None else dict(resources)


def report_node_groups(groups: Sequence[tuple[Mapping[str, int], int]]) -> None:
    """Each group is one node's resources and the largest number of such nodes. No groups reset `max_resources`."""
    messages = _messages("autoscaler")
    configs = [
        messages.NodeGroupConfig(name=_FLEET_GROUP, resources=each, max_count=max_count) for each, max_count in groups
    ]
    _client().report_cluster_config(messages.ClusterConfig(node_group_configs=configs).SerializeToString())


def node_groups_are_ours() -> bool:
    config = _state().get_cluster_config()
    return config is not None and any(group.name == _FLEET_GROUP for group in config.node_group_configs)


def _rows(kind: str, table: Sequence[bytes]) -> list[Any]:
    return [getattr(_messages("gcs"), kind).FromString(row) for row in table]


def _messages(family: str) -> Any:
    return import_module(f"ray.core.generated.{family}_pb2")


def _client() -> Any:
    from ray._private.worker import global_worker

    return global_worker.gcs_client  # type: ignore[attr-defined]


def _state() -> Any:
    from ray._private.state import state

    return state


def _accessor() -> Any:
    return _state()._connect_and_get_accessor()
