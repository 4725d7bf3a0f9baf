"""One workflow's requests to a model that may have several replicas.

A request carries all that it needs, so when a replica dies the same request goes to the next, and the workflow
notices nothing. In a run, it waits for a replacement if none is left. Every request in progress is known, so that all
can be cancelled in the engine.
"""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from tidemill.core.errors import RunError, TidemillError, first_line
from tidemill.serving.router import AVOID_S, Choice, Replicas

Call = tuple[tuple[Any, ...], dict[str, Any]]

DEATHS = (RayActorError, OutOfMemoryError)
"""What the call of a dead actor raises. The second is for one that Ray itself has killed to free memory."""


class Requests:
    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._in_progress: set[Any] = set()
        self._is_closed = False
        self._homes: dict[bytes, str] = {}  # of the latest prefix alone: the replica that has it in its cache

    def get(self, method: str, calls: Sequence[Call], prefix: bytes = b"") -> list[Any]:
        """Requests with the same `prefix` tend to go to the same replica."""
        deaths: dict[str, str] = {}
        while True:
            if isinstance(choice := self._take(calls, prefix, deaths), Future):
                concurrent.futures.wait([choice], AVOID_S)
                continue
            with self._sent(choice, method, calls, deaths) as references:
                return ray.get(references)

    async def get_async(self, method: str, calls: Sequence[Call], prefix: bytes = b"") -> list[Any]:
        deaths: dict[str, str] = {}
        while True:
            if isinstance(choice := self._take(calls, prefix, deaths), Future):
                await asyncio.wait([asyncio.wrap_future(choice)], timeout=AVOID_S)
                continue
            with self._sent(choice, method, calls, deaths) as references:
                return [await reference for reference in references]

    def close(self) -> list[Any]:
        """Cancel the requests in progress and refuse more, from any thread. Returns Ray's references to them."""
        self._is_closed = True
        references = list(self._in_progress)
        for reference in references:
            ray.cancel(reference)
        return references

    def _take(self, calls: Sequence[Call], prefix: bytes, deaths: dict[str, str]) -> Choice | Future[None]:
        """A replica, or what to wait for."""
        if self._is_closed:
            raise asyncio.CancelledError
        change = self._replicas.change
        if choice := self._replicas.take(prefix, _answers(calls), self._homes.get(prefix), list(deaths)):
            self._homes = {prefix: choice.name}
            return choice
        if change is None:
            raise RunError(f"The model has died, and no other is left. Ray says: {[*deaths.values()][-1]}")
        return change

    @contextlib.contextmanager
    def _sent(self, choice: Choice, method: str, calls: Sequence[Call], deaths: dict[str, str]) -> Iterator[list[Any]]:
        """Yields the references. The replica's death is not raised, but noted."""
        references, has_died = [], False
        try:
            references = [getattr(choice.actor, method).remote(*arguments, **options) for arguments, options in calls]
            self._in_progress.update(references)
            if self._is_closed:  # by another thread, which didn't see these
                raise asyncio.CancelledError
            with own_errors():
                yield references
        except DEATHS as error:
            has_died, deaths[choice.name] = True, first_line(error)
        except BaseException:
            for reference in references:
                ray.cancel(reference)
            raise
        finally:
            self._in_progress.difference_update(references)
            self._replicas.give_back(choice.name, _answers(calls), has_died=has_died)


def _answers(calls: Sequence[Call]) -> int:
    return sum(count if type(count := options.get("n", 1)) is int else 1 for _, options in calls)


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Raise an actor's `TidemillError` as it was raised there, without Ray's wrapping and traceback."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, TidemillError):
            raise error.cause from None
        raise
