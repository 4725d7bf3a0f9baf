"""A Ray for one run: on loopback, behind a fresh token, making no outside request, and gone afterwards."""

import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tidemill.cluster.ray_internals import loopback_only
from tidemill.core.errors import RunError

_PRIVATE = {
    "RAY_AUTH_MODE": "token",
    # With cluster mode on, Ray looks up a route to a public DNS server and listens on the outward address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    # Under `uv run`, Ray would otherwise upload the working directory and build an environment for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_LEAN = {
    # Bookkeeping for Ray's dashboard, which is off. On a laptop, it would take time from the model.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_worker_prestart": "0",  # such workers lack our environment, and would never be used
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # the workers are the job here, and shouldn't yield to everything else
}
# Ray puts Unix sockets up to 66 characters deep in its folder, and their paths may have 103.
_LONGEST_TEMP_ROOT = 20


@contextmanager
def private_ray() -> Iterator[None]:
    """Be connected to Ray within the block: to the process's own if it has one, and otherwise to a private one."""
    with starting_ray() as connect:
        connect()
        yield


@contextmanager
def starting_ray() -> Iterator[Callable[[], None]]:
    """As `private_ray`, but Ray starts in the background, and is connected to by calling what this yields."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield lambda: None
        return
    with ExitStack() as stack:
        stack.enter_context(_environment(_PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}))
        address = stack.enter_context(_head())

        def connect() -> None:
            import ray

            stack.enter_context(loopback_only())
            stack.callback(ray.shutdown)
            ray.init(address(), logging_level=logging.ERROR, runtime_env={"env_vars": {"HOME": str(Path.home())}})

        yield connect


@contextmanager
def _head() -> Iterator[Callable[[], str]]:
    """Yields a function that waits for the head's address."""
    root = tempfile.gettempdir()
    scratch = Path(tempfile.mkdtemp(prefix="tm-", dir=root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp"))
    # Unless it finds this file at home, Ray's head asks the cloud providers' metadata addresses where it runs.
    (scratch / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    environment = _LEAN | os.environ | {"HOME": str(scratch), "PYTHONUSERBASE": site.getuserbase()}
    environment.pop("RAY_ADDRESS", None)
    ours, theirs = os.pipe()
    with (scratch / "head.log").open("w+") as log, os.fdopen(ours) as pipe:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tidemill.cluster.head", scratch, str(theirs)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[theirs],
            start_new_session=True,  # out of reach of Ctrl-C, which is the driver's to handle
        )
        os.close(theirs)

        def address() -> str:
            if line := pipe.readline().strip():
                return line
            log.seek(0)
            raise RunError(f"Ray did not start:\n{log.read()[-4000:]}")

        try:
            yield address
        finally:
            # A line as well as the end of input, since a child that the program forked may hold the pipe open.
            process.communicate(b"\n")


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
