"""A store's real processes, and clients in processes of their own."""

import multiprocessing
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from tidemill.store.protocol.address import Address

# Children of a small server that has imported the client, so that one starts in milliseconds.
spawning = multiprocessing.get_context("forkserver")
spawning.set_forkserver_preload(["tidemill.store.client", "tidemill.store.codec.tensors", "tests.store.processes"])


def listener(endpoint):
    """The process, among this one's descendants, that serves there."""
    port = int(endpoint.rpartition(":")[2])
    for process in psutil.Process().children(recursive=True):
        try:
            if any(each.status == "LISTEN" and each.laddr.port == port for each in process.net_connections()):
                return process
        except psutil.Error:
            pass
    raise LookupError(endpoint)


def units_of(server):
    return [listener(endpoint) for endpoint in Address.parse(server.address).units]


def controllers_of(server):
    return [listener(endpoint) for endpoint in Address.parse(server.address).controllers]


def arena_of(pid):
    """The path through which a process's store memory can be looked at, or None."""
    for path in Path(f"/proc/{pid}/fd").iterdir():
        try:
            if "memfd:tidemill-store" in str(path.readlink()):
                return path
        except OSError:
            pass
    return None


def resident_bytes(arena):
    return arena.stat().st_blocks * 512


@contextmanager
def child(function, *arguments):
    """Runs `function(pipe, *arguments)`. Yields the process, and the other end of the pipe."""
    ours, theirs = spawning.Pipe()
    process = spawning.Process(target=function, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield psutil.Process(process.pid), ours
    finally:
        process.kill()
        process.join()


@contextmanager
def within(seconds):
    started = time.monotonic()
    yield
    assert time.monotonic() - started < seconds
