"""More nodes for the Ray of a test, each held by a process that the test can kill."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import count

import ray

from tidemill.cluster.runtime.environment import LOW_OVERHEAD, NO_OUTSIDE_REQUESTS, new_scratch

# Ray takes a quarter of a minute to give up on a killed node, unless it is told otherwise.
QUICK_TO_NOTICE = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_failure_threshold": "4",
}
_PORTS = count(6390)
HOLD = """
import json, sys
from tidemill.cluster.runtime.ray_internals import JoinedNode
head, name, folder, resources = sys.argv[1:]
node = JoinedNode(head, "127.0.0.1", name, folder, {"object_store_memory": 2**27} | json.loads(resources))
print(node.id, flush=True)
sys.stdin.read()
"""


def hiding(*folders):
    """The start of a command that sees these folders empty, as a machine with a disk of its own would."""
    script = 'while [ "$1" != -- ]; do mount -t tmpfs none "$1" || exit; shift; done; shift; exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh", *map(str, folders), "--"]


class Nodes:
    def __init__(self, head=None):
        self._head = head or ray.get_runtime_context().gcs_address
        self._held = {}

    def add(self, name="", prefix=(), **resources):
        scratch = new_scratch()
        process = subprocess.Popen(
            [*prefix, sys.executable, "-c", HOLD, self._head, name, scratch, json.dumps({"CPU": 1} | resources)],
            env=os.environ | LOW_OVERHEAD | NO_OUTSIDE_REQUESTS,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        node = process.stdout.readline().strip()
        self._held[node] = process, scratch
        assert node, "the node didn't start"
        return node

    def kill(self, node):
        process, scratch = self._held.pop(node)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        shutil.rmtree(scratch, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in list(self._held):
            self.kill(node)


@contextmanager
def external_ray(monkeypatch, *options):
    """A head that `ray start` has started, with a token. Yields its address."""
    scratch = new_scratch()
    (scratch / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    for name, value in (NO_OUTSIDE_REQUESTS | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "the-owners-token"}).items():
        monkeypatch.setenv(name, value)
    command = [
        sys.executable,
        "-m",
        "ray.scripts.scripts",
        "start",
        "--head",
        "--block",
        f"--port={(port := next(_PORTS))}",
        *options,
    ]
    process = subprocess.Popen(
        [*command, "--include-dashboard=false", f"--temp-dir={scratch}", f"--object-store-memory={2**28}"],
        env=os.environ | LOW_OVERHEAD | QUICK_TO_NOTICE | {"HOME": str(scratch), "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        assert any("Ray runtime started" in line for line in process.stdout)
        yield f"127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        shutil.rmtree(scratch, ignore_errors=True)
