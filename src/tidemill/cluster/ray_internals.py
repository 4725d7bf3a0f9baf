"""Every use of Ray's private API. `tests/cluster` fails if Ray changes any of it."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loopback_only() -> Iterator[None]:
    """Have this process's Ray client use loopback, and the token that is in the environment now.

    Ray reads both from the environment just once. That is too early where a program has imported Ray before it
    calls us, and where it makes a second run, which has another token.
    """
    from ray import _raylet
    from ray._private import ray_constants

    before = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    _raylet.Config.initialize("")  # type: ignore[attr-defined]
    _raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before
        _raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]
