"""One workflow's requests to a model that may have several replicas.

A request carries all that it needs, so when a replica dies the same request goes to the next, and the workflow
notices nothing. Every request in progress is known, so that all can be cancelled in the engine.
"""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from tidemill.core.errors import RunError, TidemillError, first_line

Call = tuple[tuple[Any, ...], dict[str, Any]]

DEATHS = (RayActorError, OutOfMemoryError)
"""What the call of a dead actor raises. The second is for one that Ray itself has killed to free memory."""


class Requests:
    def __init__(self, replicas: list[Any]) -> None:
        """`replicas` is in order of preference. One that dies is moved to its end, for all who share the list."""
        self._replicas = replicas
        self._in_progress: set[Any] = set()
        self._is_closed = False

    def get(self, method: str, calls: Sequence[Call]) -> list[Any]:
        for replica, is_last in self._in_turn():
            with self._sent(replica, method, calls, is_last) as references:
                return ray.get(references)
        raise AssertionError("the last replica answers or raises")

    async def get_async(self, method: str, calls: Sequence[Call]) -> list[Any]:
        for replica, is_last in self._in_turn():
            with self._sent(replica, method, calls, is_last) as references:
                return [await reference for reference in references]
        raise AssertionError("the last replica answers or raises")

    def close(self) -> list[Any]:
        """Cancel the requests in progress and refuse more, from any thread. Returns Ray's references to them."""
        self._is_closed = True
        references = list(self._in_progress)
        for reference in references:
            ray.cancel(reference)
        return references

    def _in_turn(self) -> list[tuple[Any, bool]]:
        replicas = list(self._replicas)
        return [(replica, index == len(replicas)) for index, replica in enumerate(replicas, start=1)]

    @contextlib.contextmanager
    def _sent(self, replica: Any, method: str, calls: Sequence[Call], is_last: bool) -> Iterator[list[Any]]:
        """Yields the references. Swallows the replica's death, unless it is the last."""
        if self._is_closed:
            raise asyncio.CancelledError
        references = [getattr(replica, method).remote(*arguments, **options) for arguments, options in calls]
        self._in_progress.update(references)
        try:
            if self._is_closed:  # by another thread, which didn't see these
                raise asyncio.CancelledError
            with own_errors():
                yield references
        except DEATHS as error:
            self._replicas[:] = sorted(self._replicas, key=lambda each: each is replica)
            if is_last:
                raise RunError(f"The model has died, and no other is left. Ray says: {first_line(error)}") from None
        except BaseException:
            for reference in references:
                ray.cancel(reference)
            raise
        finally:
            self._in_progress.difference_update(references)


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Raise an actor's `TidemillError` as it was raised there, without Ray's wrapping and traceback."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, TidemillError):
            raise error.cause from None
        raise
