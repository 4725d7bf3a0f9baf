"""Connecting a run to the Ray cluster that its config names."""

import ipaddress
import logging
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

from tidemill.cluster.config import ClusterConfig
from tidemill.cluster.runtime import ray_internals, slurm_job
from tidemill.cluster.runtime.private import LOOPBACK, is_connected, starting_ray
from tidemill.core.errors import InputError, first_line, quote

_CONNECT_TIMEOUT_S = 5.0


@contextmanager
def connecting(config: ClusterConfig, *, expects_other_machines: bool) -> Iterator[Callable[[], None]]:
    """Yields a function that returns once this process is connected. A private Ray starts in the background."""
    if config.address is None:
        with starting_ray(own_address(config.host) if expects_other_machines else LOOPBACK) as connect:
            yield connect
    elif config.address == slurm_job.ADDRESS:
        with slurm_job.starting_on_job(own_address(config.host)) as connect:
            yield connect
    else:
        with joined(config.address, "cluster.address"):
            yield lambda: None


@contextmanager
def joined(address: str, origin: str, *, quietly: bool = False) -> Iterator[None]:
    """Connect to an existing Ray cluster for this context. `origin` names the address's option, for error messages.

    With `quietly`, Ray doesn't forward its workers' output and its autoscaler's messages to this process.
    """
    if is_connected():
        known = sys.modules["ray"].get_runtime_context().gcs_address
        if address != "auto" and _parse(address, origin)[1] != _parse(known, origin)[1]:
            raise InputError(f"{origin} is {address}, but this process is already connected to the Ray at {known}.")
        yield
        return
    if address != "auto":
        try:  # Ray would go on trying for minutes
            socket.create_connection(_parse(address, origin), _CONNECT_TIMEOUT_S).close()
        except (OSError, UnicodeError) as error:
            raise InputError(f"{origin}: nothing answers at {address}: {first_line(error)}.") from None

    import ray

    ray_internals.reread_token()
    ray_internals.silence_cancelled_waits()
    try:
        try:
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False if quietly else None)
        except ray.exceptions.AuthenticationError:
            hint = "Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to the cluster's."
            raise InputError(
                f"{origin}: the Ray at {address} demands a token that this process lacks. {hint}"
            ) from None
        except (ConnectionError, RuntimeError, ValueError) as error:
            hint = "This machine must be one of its nodes, with the same versions of Ray and Python."
            raise InputError(f"{origin}: the Ray at {address} can't be joined. {hint} {first_line(error)}") from None
        yield
    finally:
        ray.shutdown()


def has_lost_head() -> bool:
    """Whether the head of this process's Ray has died. Ray then ends this process after a minute, with no clean-up."""
    if not is_connected():
        return False
    ray = sys.modules["ray"]
    try:
        socket.create_connection(_parse(ray.get_runtime_context().gcs_address, "Ray"), _CONNECT_TIMEOUT_S).close()
    except (OSError, ray.exceptions.RayError) as error:  # the second, if it has just disconnected
        return isinstance(error, ConnectionRefusedError)
    return False


def own_address(host: str | None) -> str:
    """An address of this machine that others can reach, found without a route lookup."""
    interfaces = [each for addresses in psutil.net_if_addrs().values() for each in addresses]
    local = [each.address for each in interfaces if each.family == socket.AF_INET]
    try:
        resolved = socket.gethostbyname(host or socket.gethostname())
    except (OSError, UnicodeError):
        resolved = None
    if host is None:
        # Debian gives a machine's own name a loopback address.
        outward = [each for each in local if not ipaddress.ip_address(each).is_loopback]
        return resolved if resolved in outward else next(iter(outward), LOOPBACK)
    if resolved not in local:
        raise InputError(f"cluster.host: {quote(host)} is not this machine, whose addresses are {', '.join(local)}.")
    return resolved


def interface_of(address: str) -> str | None:
    return next((name for name, own in psutil.net_if_addrs().items() if address in [e.address for e in own]), None)


def _parse(address: str, origin: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not (port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) < 2**16):
        raise InputError(f'{origin} is {quote(address)}. Write the head\'s address as "host:6379", or "auto".')
    return host.strip("[]"), int(port)
