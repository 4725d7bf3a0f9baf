"""What every Ray node that we start needs: its settings, a scratch folder, and the clean-up of its processes."""

import ctypes
import sys
import tempfile
from pathlib import Path

import psutil

from tidemill.cluster.runtime import reaper

NO_OUTSIDE_REQUESTS = {
    # With cluster mode on, Ray looks up a route to a public DNS server and listens on the outward address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    # Under `uv run`, Ray would otherwise upload the working directory and build an environment for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
LOW_OVERHEAD = {
    # Bookkeeping for Ray's dashboard, which is off. On a laptop, it would take time from the model.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_worker_prestart": "0",  # it starts one worker per core, and most would never be used
    "RAY_prestart_worker_first_driver": "0",
    "RAY_raylet_client_connect_timeout_milliseconds": "20",  # how long a raylet sleeps if its store isn't up yet
    "RAY_raylet_client_num_connect_attempts": "1500",
    "RAY_agent_manager_retry_interval_ms": "20",  # likewise for its runtime env agent
    "RAY_worker_niceness": "0",  # the workers do the run's work, so they need no lower priority
}
START_S = 300
"""How long Ray may take to start. Its own limits are a minute or less, which a loaded machine exceeds."""
START_TIMEOUTS = {
    "RAY_gcs_server_port_wait_time_s": str(START_S),
    "RAY_agent_register_timeout_ms": str(START_S * 1000),
    "RAY_worker_register_timeout_seconds": str(START_S),
}
_NEVER_MS = 2**31 - 1  # which gRPC takes for no limit
SUSPENDABLE = {
    # A process that is suspended answers no ping, and Ray would fail the calls on its connections after half a minute.
    # Dead nodes are still found by the health checks, of which a suspension can fail only one, and five must.
    # The timeouts also hold for the pings by which gRPC measures the bandwidth.
    "RAY_grpc_keepalive_timeout_ms": str(_NEVER_MS),
    "RAY_grpc_client_keepalive_timeout_ms": str(_NEVER_MS),
    "RAY_grpc_keepalive_time_ms": str(_NEVER_MS),
    "RAY_grpc_client_keepalive_time_ms": str(_NEVER_MS),
    "RAY_subscriber_timeout_ms": str(_NEVER_MS),  # after five minutes, the driver would hear of no actor any more
    "RAY_fetch_fail_timeout_milliseconds": str(_NEVER_MS),
    "RAY_gcs_server_request_timeout_seconds": str(_NEVER_MS // 1000),
    "RAY_actor_scheduling_queue_max_reorder_wait_seconds": str(_NEVER_MS // 1000),
}
"""Every process of a cluster needs the same. Those of blocks get them with the driver's environment."""
# Experience goes through Tidemill's own store, so Ray's carries little.
OBJECT_STORE_BYTES = 512 * 2**20

# Ray puts Unix sockets up to 66 characters deep in its folder, and their paths may have 103.
_MAX_TEMP_ROOT_LENGTH = 20
_PR_SET_CHILD_SUBREAPER = 36


def new_scratch() -> Path:
    root = tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="tm-", dir=root if len(root) <= _MAX_TEMP_ROOT_LENGTH else "/tmp"))


def adopt_orphans() -> None:
    """Become the parent of orphaned descendants, such as a workflow's daemon, so that `kill_descendants` finds them."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants() -> None:
    for _ in range(10):  # a process may start another between being listed and being killed
        if not (descendants := psutil.Process().children(recursive=True)):
            return
        reaper.kill(descendants)
        psutil.wait_procs(descendants, timeout=3)
