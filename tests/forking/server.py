"""`python server.py PLAIN_FD MODEL_FD`: forks a worker for each connection to a socket, and ends the two together.

It lives until a line or the end of its standard input.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
from importlib import import_module

from tidemill.cluster.runtime.ray_internals import reread_token

PLAIN = ["ray", "pytest", "tidemill.rollout.runner.actor", "tidemill.store.server", "tidemill.store.codec.tensors"]
PLAIN += ["pydantic.main", "pydantic.fields", "pydantic.v1", "starlette.datastructures"]  # for Ray's serialisers
MODEL = ["peft", "tidemill.run.actors.learner", "transformers.models.llama.modeling_llama"]


def preload(modules):
    gc.disable()
    for module in modules:
        import_module(module)
    gc.freeze()
    gc.enable()


def serve(listener):
    """Returns only in a new process, with the connection that has asked for it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()
    os._exit(0)


def fork_worker(connection):
    """Returns only in the worker. This process stays to watch, since a worker may hold Python's lock for good."""
    if worker := os.fork():
        select.select([connection, os.pidfd_open(worker)], [], [])
        os.kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)
        os._exit(0)
    connection.close()
    os.setpgid(0, 0)


if __name__ == "__main__":
    plain, model = (socket.socket(fileno=int(each)) for each in sys.argv[1:])
    preload(PLAIN)
    if is_for_models := not os.fork():
        preload(MODEL)
    (plain if is_for_models else model).close()

    connection = serve(model if is_for_models else plain)
    _, streams, *_ = socket.recv_fds(connection, 1, 3)
    with connection.makefile() as request:
        sys.argv, environment, folder = json.loads(request.readline())
    fork_worker(connection)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    reread_token()
    runpy.run_path(sys.argv[0], run_name="__main__")
