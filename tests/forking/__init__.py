"""A fork server for the workers of the Ray that tests share. It makes a run take 3 s where it would take 10.

Nearly all that a tiny run costs is its processes' imports. Here they are imported once. The raylet starts a worker as
ever, but `site/sitecustomize.py` has the server fork it, and then only waits for its end.

So these workers lack what takes effect when a process starts, such as `GLIBC_TUNABLES`, and can't show a fault of
import order. Any Ray but that of `ray_cluster` starts its workers afresh, and so does each run by the command.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tidemill.cluster.runtime.environment import NO_OUTSIDE_REQUESTS


@contextmanager
def fork_server():
    """Yields the environment in which to start a Ray that uses it. It takes Linux."""
    if sys.platform != "linux":
        yield {}
        return
    with (
        tempfile.TemporaryDirectory(prefix="fork-", dir="/tmp") as folder,
        socket.create_server(f"{folder}/plain", family=socket.AF_UNIX) as plain,
        socket.create_server(f"{folder}/model", family=socket.AF_UNIX) as model,
    ):
        sockets = [plain.fileno(), model.fileno()]
        command = [sys.executable, "-P", Path(__file__).with_name("server.py"), *map(str, sockets)]
        options = {"stdin": subprocess.PIPE, "pass_fds": sockets, "start_new_session": True}
        with subprocess.Popen(command, env=os.environ | NO_OUTSIDE_REQUESTS, **options) as server:
            plain.close(), model.close()  # so that workers are refused if it dies
            search_path = [Path(__file__).with_name("site"), *filter(None, [os.getenv("PYTHONPATH")])]
            yield {"PYTHONPATH": os.pathsep.join(map(str, search_path)), "TESTS_FORK_SERVER": folder}
            server.communicate(b"\n")
