"""The engines of a run: keeping them alive, and at the trainer's weights.

Each seat has a keeper, which sees to it that an engine serves there. An engine is offered to the runners only once it
has the current weights, and one that can't be brought up to date is killed. So once `updating` has ended, no token is
sampled with older weights. The trainer's own engine serves only while there is no other.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayError

from tidemill.core.errors import FleetError, RunError, TidemillError, TrainerLost, first_line
from tidemill.core.restarts import RestartBudget
from tidemill.core.waiting import cancel
from tidemill.serving.actors.server_model import ServerFailed
from tidemill.serving.requests import own_errors
from tidemill.serving.weight_sync import Kind, Member, Seat, Source, WrongWeights

# For one call of an update. An engine that takes longer has frozen.
_ANSWER_S = 1200.0
_NOTICEABLE_S = 1.0


class Engines:
    def __init__(
        self,
        source: Source,
        kind: Kind,
        offer: Callable[[Mapping[str, Any]], None],
        warn: Callable[[str], None],
        fail: Callable[[BaseException], None],
    ) -> None:
        """`offer` hears of the engines that serve, and `fail` why a seat that is at no site can't be kept."""
        self._source, self._kind = source, kind
        self._offer, self._warn, self._fail = offer, warn, fail
        self._version = 0
        self._steady = asyncio.Lock()  # held while the trainer's weights change or are read
        self._may_load = asyncio.Event()
        self._has_weights, self._has_some = asyncio.Event(), False
        self._numbers = count(1)
        self._own: Member | None = None
        self._members: dict[Member, str] = {}  # each with what it is doing
        self._joining: set[Member] = set()
        self._serving: set[Member] = set()
        self._computed: dict[Member, int] = {}
        self._computed_by_the_gone = 0
        self._back_since, self._held_up_since = 0.0, math.inf

    def load(self) -> None:
        """Until this is called, an engine's process only starts, and neither builds a model nor starts a server."""
        self._may_load.set()

    @contextlib.asynccontextmanager
    async def updating(self, version: int) -> AsyncIterator[None]:
        """The block gives the trainer its weights of that version. The engines then get them."""
        async with self._steady:
            with contextlib.nullcontext() if self._serving else self._holding_up():
                yield
            self._version = version
            with self._holding_up():
                await self._send(list(self._serving), is_first=False)
            self._has_weights.set()

    async def suspend(self) -> None:
        """The trainer is gone. Once this has returned, nothing asks for its weights before the next `updating`."""
        self.use_own(None)
        async with self._steady:
            self._has_weights.clear()

    def use_own(self, actor: Any) -> None:
        self._own = actor and Member(f"trainer-{next(self._numbers)}", actor)
        self._announce()

    @contextlib.asynccontextmanager
    async def keeping(self, seats: Sequence[Seat]) -> AsyncIterator[asyncio.Future[Any]]:
        """Yields what to await until each seat has served, or why one never will."""
        served = [asyncio.get_running_loop().create_future() for _ in seats]
        keepers = [asyncio.create_task(self._keep(*each)) for each in zip(seats, served, strict=True)]
        try:
            yield (everyone := asyncio.gather(*served))
        finally:
            await cancel([*keepers, everyone])

    def has_lacked_since(self, when: float) -> bool:
        """Whether there has been a while in which no engine could sample."""
        is_held_up = time.monotonic() - self._held_up_since > _NOTICEABLE_S
        return not self._has_some or is_held_up or self._back_since > when

    def states(self) -> list[dict[str, str]]:
        return [{"name": each.name, "place": each.place, "state": state} for each, state in self._members.items()]

    async def computed_tokens(self) -> int:
        """By all of them, so far."""
        members = [*self._serving, *filter(None, [self._own])]
        asking = (asyncio.wait_for(member.actor.get_computed_tokens.remote(), _ANSWER_S / 20) for member in members)
        counts = await asyncio.gather(*asking, return_exceptions=True)
        self._computed |= {member: each for member, each in zip(members, counts, strict=True) if isinstance(each, int)}
        for gone in self._computed.keys() - set(members):
            self._computed_by_the_gone += self._computed.pop(gone)
        return self._computed_by_the_gone + sum(self._computed.values())

    @contextlib.contextmanager
    def _holding_up(self) -> Iterator[None]:
        """For a block in which requests wait."""
        self._held_up_since = time.monotonic()
        try:
            yield
        finally:
            if time.monotonic() - self._held_up_since > _NOTICEABLE_S:
                self._back_since = time.monotonic()
            self._held_up_since = math.inf

    async def _keep(self, seat: Seat, served: asyncio.Future[None]) -> None:
        setbacks = RestartBudget()
        try:
            while not (seat.site and seat.site.notice.given.is_set()):
                name, error = await self._serve(seat, served)
                if setbacks.is_spent_by(self._version):
                    raise FleetError(f"Engines keep dying in the place of {name}, with no step between. {error}")
                if not seat.site:  # there, it is more often the block's end than the engine's
                    self._warn(f"{name.capitalize()} has died, and is being replaced. {error}")
        except Exception as error:
            if not served.done():
                served.set_exception(error)
            elif seat.site:
                seat.site.report_fault(f"an engine of it has failed: {first_line(error)}")
            else:
                self._fail(FleetError(str(error)))

    async def _serve(self, seat: Seat, served: asyncio.Future[None]) -> tuple[str, str]:
        """Start an engine. Returns once it has died, with its name and the cause."""
        name = f"engine-{next(self._numbers)}"
        actor = self._kind.start(seat)
        self._members[member := Member(name, actor)] = "waiting for its server" if seat.url else "starting"
        try:
            with own_errors():
                member.place = await actor.place.remote()
                await self._may_load.wait()
                await self._kind.prepare(member, seat, served.done())
                await self._join(member)
                if member in self._serving and not served.done():
                    served.set_result(None)
                await actor.linger.remote()
            raise AssertionError("an engine lingers for good")
        except ServerFailed as error:
            if not served.done():
                raise
            return name, str(error)
        except RayError as error:
            if member.fault and (isinstance(member.fault, WrongWeights) or not served.done()):
                raise member.fault from None
            return name, str(member.fault or f"Ray says: {first_line(getattr(error, 'cause', None) or error)}")
        finally:
            del self._members[member]
            self._drop(member)

    async def _join(self, member: Member) -> None:
        """Whoever gets the lock sends the weights to all that wait for them."""
        self._members[member] = "waiting for the trainer's weights"
        self._joining.add(member)
        while member in self._joining:
            await self._has_weights.wait()
            async with self._steady:
                if member not in self._joining or not self._has_weights.is_set():
                    continue
                try:
                    await self._send(joined := list(self._joining), is_first=True)
                except TrainerLost:
                    self._has_weights.clear()
                    continue
                self._serving |= self._joining.intersection(joined)
                self._joining.difference_update(joined)
                self._announce()

    async def _send(self, members: list[Member], *, is_first: bool) -> None:
        if members:
            await self._kind.send(partial(self._ask, members), self._version, is_first=is_first)

    async def _ask(self, members: list[Member], method: str, *arguments: Any) -> dict[Member, Any]:
        async def ask(member: Member) -> None:
            self._members[member] = "taking new weights"
            try:
                if member.fault:
                    return self._drop(member)
                async with asyncio.timeout(_ANSWER_S):
                    with own_errors():
                        answers[member] = await getattr(member.actor, method).remote(*arguments)
            except (RayError, TidemillError, TimeoutError) as error:
                await self._source.check()  # a part goes with the rank that has made it
                if not isinstance(cause := getattr(error, "cause", None) or error, RayError):
                    why = str(cause) or f"it has not answered in {_ANSWER_S:g} s"
                    member.fault = RunError(f"{member.name.capitalize()} can't take the weights: {why}")
                self._drop(member)
            finally:
                if member in self._members:
                    self._members[member] = "serving"

        answers: dict[Member, Any] = {}
        await asyncio.gather(*(ask(each) for each in members if each in self._serving or each in self._joining))
        return answers

    def _drop(self, member: Member) -> None:
        self._joining.discard(member)
        ray.kill(member.actor)
        if member in self._serving:
            self._serving.remove(member)
            self._announce()

    def _announce(self) -> None:
        members = list(self._serving or filter(None, [self._own]))
        self._offer({member.name: member.actor for member in members})
        if members and not self._has_some:
            self._back_since = time.monotonic()
        self._has_some = bool(members)
