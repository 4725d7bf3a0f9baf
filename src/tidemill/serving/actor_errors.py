"""What a request to a Ray actor may raise."""

import contextlib
from collections.abc import Iterator

from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from tidemill.core.errors import TidemillError

DEATHS = (RayActorError, OutOfMemoryError)
"""What the call of a dead actor raises. The second is for one that Ray itself has killed to free memory."""


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Raise an actor's `TidemillError` as it was raised there, without Ray's wrapping and traceback."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, TidemillError):
            raise error.cause from None
        raise
