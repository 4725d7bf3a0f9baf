"""A Ray for one run: behind a fresh token, making no outside request, and gone afterwards.

It listens on loopback alone, unless it is given another address for blocks to come to.
"""

import json
import logging
import os
import secrets
import selectors
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from tidemill.cluster.runtime.environment import LEAN, PATIENT, QUIET, START_S, new_scratch
from tidemill.cluster.runtime.ray_internals import loopback_only
from tidemill.core.errors import RunError, first_line

LOOPBACK = "127.0.0.1"


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def private_ray() -> Iterator[None]:
    """Be connected to Ray within the block: to the process's own if it has one, and otherwise to a private one."""
    with starting_ray() as connect:
        connect()
        yield


@contextmanager
def starting_ray(ip: str = LOOPBACK) -> Iterator[Callable[[], None]]:
    """As `private_ray`, but Ray starts in the background, and is connected to by calling what this yields."""
    if is_connected():
        yield lambda: None
        return
    with ExitStack() as stack:
        stack.enter_context(_environment(QUIET | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}))
        address = stack.enter_context(_head(ip))

        def connect() -> None:
            import ray

            stack.enter_context(loopback_only())
            stack.callback(ray.shutdown)
            found = address()
            try:
                ray.init(found, logging_level=logging.ERROR)
            except Exception as error:  # of many kinds, by which of its requests has gone unanswered
                raise _no_ray(f": {first_line(error)}") from None

        yield connect


@contextmanager
def _head(ip: str) -> Iterator[Callable[[], str]]:
    """Yields a function that waits for the head's address."""
    scratch, environment = new_scratch(), LEAN | PATIENT | os.environ
    environment.pop("RAY_ADDRESS", None)
    ours, theirs = os.pipe()
    with (scratch / "head.log").open("w+") as log, os.fdopen(ours) as pipe:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tidemill.cluster.runtime.head", scratch, str(theirs), ip],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[theirs],
            start_new_session=True,  # out of reach of Ctrl-C, which is the driver's to handle
        )
        os.close(theirs)

        def address() -> str:
            with selectors.DefaultSelector() as selector:
                selector.register(pipe, selectors.EVENT_READ)
                if not selector.select(START_S):
                    raise _no_ray(f" in {START_S} s")
            if not (line := pipe.readline()):
                log.seek(0)
                said = log.read().strip().rpartition("\n")[2]
                raise _no_ray(f": its process has ended with status {process.wait()}. {said}")
            if "error" in (answer := json.loads(line)):
                raise _no_ray(f": {answer['error']}")
            return answer["address"]

        try:
            yield address
        finally:
            # A line as well as the end of input, since a child that the program forked may hold the pipe open.
            process.communicate(b"\n")
            shutil.rmtree(scratch, ignore_errors=True)  # if it was killed before it could


def _no_ray(how: str) -> RunError:
    load = f"The load here is {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores."
    return RunError(f"Ray did not start{how.rstrip('. ')}. {load} If that is high, try again when it is lower.")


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
