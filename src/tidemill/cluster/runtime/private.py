"""A private Ray cluster for one run. It demands a fresh token, makes no outside request, and stops with the run.

It listens on loopback alone, unless it is given another address for other machines to join.
"""

import json
import logging
import os
import secrets
import selectors
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from tidemill.cluster.runtime.environment import (
    LOW_OVERHEAD,
    NO_OUTSIDE_REQUESTS,
    START_S,
    START_TIMEOUTS,
    SUSPENDABLE,
    new_scratch,
)
from tidemill.cluster.runtime.ray_internals import loopback_only, silence_cancelled_waits
from tidemill.core.errors import RunError, first_line

LOOPBACK = "127.0.0.1"


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def private_ray() -> Iterator[None]:
    """Connect to a new private Ray for this context, unless the process is already connected to one."""
    with starting_ray() as connect:
        connect()
        yield


@contextmanager
def starting_ray(ip: str = LOOPBACK) -> Iterator[Callable[[], None]]:
    """Like `private_ray`, but Ray starts in the background. Yields a function that waits for it and connects."""
    if is_connected():
        yield lambda: None
        return
    with ExitStack() as stack:
        auth = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        suspendable = {name: os.environ.get(name, value) for name, value in SUSPENDABLE.items()}
        stack.enter_context(_patched_environ(suspendable | NO_OUTSIDE_REQUESTS | auth))
        wait_for_address = stack.enter_context(_head(ip))

        def connect() -> None:
            import ray

            stack.enter_context(loopback_only())
            stack.callback(ray.shutdown)
            silence_cancelled_waits()
            address = wait_for_address()
            try:
                ray.init(address, logging_level=logging.ERROR)
            except Exception as error:  # the type depends on which of Ray's requests went unanswered
                raise _start_error(f": {first_line(error)}") from None

        yield connect


@contextmanager
def _head(ip: str) -> Iterator[Callable[[], str]]:
    """Start the head process. Yields a function that waits for its address."""
    scratch, environment = new_scratch(), LOW_OVERHEAD | START_TIMEOUTS | os.environ
    environment.pop("RAY_ADDRESS", None)
    read_fd, write_fd = os.pipe()
    with (scratch / "head.log").open("w+") as log, os.fdopen(read_fd) as pipe:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tidemill.cluster.runtime.head", scratch, str(write_fd), ip],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[write_fd],
            start_new_session=True,  # so that only the driver gets Ctrl-C
        )
        os.close(write_fd)

        def wait_for_address() -> str:
            with selectors.DefaultSelector() as selector:
                selector.register(pipe, selectors.EVENT_READ)
                if not selector.select(START_S):
                    raise _start_error(f" in {START_S} s")
            if not (line := pipe.readline()):
                log.seek(0)
                last_line = log.read().strip().rpartition("\n")[2]
                raise _start_error(f": its process has ended with status {process.wait()}. {last_line}")
            if "error" in (answer := json.loads(line)):
                raise _start_error(f": {answer['error']}")
            return answer["address"]

        try:
            yield wait_for_address
        finally:
            process.send_signal(signal.SIGCONT)  # in case it has frozen
            # Send a line as well as closing the pipe, since a child that the program forked may hold the pipe open.
            process.communicate(b"\n")
            shutil.rmtree(scratch, ignore_errors=True)  # in case the head was killed before it removed the folder


def _start_error(detail: str) -> RunError:
    load = f"The load here is {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores."
    return RunError(f"Ray did not start{detail.rstrip('. ')}. {load} If that is high, try again when it is lower.")


@contextmanager
def _patched_environ(values: Mapping[str, str]) -> Iterator[None]:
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
