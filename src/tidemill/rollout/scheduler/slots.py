"""Where runners sit: their numbers, the models that each prefers, and the notice that tells one to go."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from tidemill.cluster.autoscale.lease import LOOK_S, DrainNotice, NodeLease
from tidemill.cluster.state import seconds_to_drain
from tidemill.rollout.scheduler.runner_handle import Link


@dataclass(frozen=True)
class Seat:
    number: int
    models: list[list[Any]]
    """The replicas of the model, and then those of each auxiliary model, each in order of preference."""
    placement: Any = None


class Seating:
    def __init__(self, models: list[list[Any]]) -> None:
        self._models = models
        self._numbers = count()
        self._by_site: dict[NodeLease, list[Seat]] = {}

    def anywhere(self, runners_per_model: int) -> list[Seat]:
        """Those that a scheduler starts with, from 0."""
        runners = len(self._models[0]) * runners_per_model
        self._numbers = count(runners)
        return [Seat(number, self._shared(number)) for number in range(runners)]

    @contextlib.contextmanager
    def at(self, site: NodeLease, runners: int) -> Iterator[list[Seat]]:
        """A number is never used again."""
        numbers = islice(self._numbers, runners)
        self._by_site[site] = [Seat(number, self._shared(number), site.placement) for number in numbers]
        try:
            yield self._by_site[site]
        finally:
            del self._by_site[site]

    def of(self, site: NodeLease) -> list[Seat]:
        return self._by_site.get(site, [])

    def _shared(self, runner: int) -> list[list[Any]]:
        return [_preference(replicas, runner) for replicas in self._models]


class Drains:
    """Notices for runners that Ray has put on other nodes."""

    def __init__(self) -> None:
        self._nodes: dict[DrainNotice, str] = {}
        self._has_some = asyncio.Event()

    @contextlib.contextmanager
    def notice_for(self, link: Link) -> Iterator[DrainNotice]:
        notice = DrainNotice()
        if link.is_remote:
            self._nodes[notice] = link.place["node"]
            self._has_some.set()
        try:
            yield notice
        finally:
            self._nodes.pop(notice, None)

    async def watch(self) -> None:
        self._has_some = asyncio.Event()  # a scheduler may be started again, on another event loop
        while True:
            if not self._nodes:
                self._has_some.clear()
                await self._has_some.wait()
            draining = await asyncio.to_thread(seconds_to_drain)
            for notice, node in self._nodes.items():
                if node in draining:
                    notice.give(draining[node])
            await asyncio.sleep(LOOK_S)


def _preference(replicas: Sequence[Any], runner: int) -> list[Any]:
    """The runner's own replica, and then the others, in an order that spreads the runners of one that dies."""
    turn, own = divmod(runner, len(replicas))
    others = [*replicas[own + 1 :], *replicas[:own]]
    shift = turn % len(others) if others else 0
    return [replicas[own], *others[shift:], *others[:shift]]
