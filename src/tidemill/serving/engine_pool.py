"""The engines of a run: keeping them alive, and at the trainer's weights.

Each placement has a supervising task, which starts an engine there and replaces it when it dies. Runners hear of an
engine only once it has the current weights, and one that can't be brought up to date is killed. So once `publish` has
returned, no token is sampled with older weights. The trainer's own engine serves only while there is no other.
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

from tidemill.cluster.autoscale.lease import NodeLease
from tidemill.core.errors import FleetError, RunError, ServerFailed, TidemillError, TrainerLost, first_line
from tidemill.core.process import clock
from tidemill.core.process.restarts import RestartBudget
from tidemill.core.process.waiting import cancel
from tidemill.serving.actor_errors import own_errors
from tidemill.serving.actors.shell import Placement, start_model
from tidemill.serving.weight_sync import EngineHandle, Replaceable, WeightSync, WrongWeights

# For one call of a weight sync. An engine that takes longer hangs.
_TIMEOUT_S = 1200.0
# A shorter pause doesn't count as an outage.
_OUTAGE_S = 1.0


class EnginePool:
    def __init__(
        self,
        sync: WeightSync,
        on_change: Callable[[Mapping[str, Any]], None],
        warn: Callable[[str], None],
        fail: Callable[[BaseException], None],
    ) -> None:
        """`on_change` gets the actors that serve, by name. `fail` gets the error when an engine can't be replaced."""
        self._sync, self._on_change, self._warn, self._fail = sync, on_change, warn, fail
        self._version = 0
        self._weights_lock = asyncio.Lock()  # held while the trainer's weights change or are read
        self._may_load, self._has_weights = asyncio.Event(), asyncio.Event()
        self._numbers = count(1)
        self._trainer_engine: EngineHandle | None = None
        self._states: dict[EngineHandle, str] = {}
        self._joining: set[EngineHandle] = set()
        self._serving: set[EngineHandle] = set()
        self._computed_tokens: dict[str, int] = {}  # by engine, the dead ones too
        self._can_sample, self._outage_ended, self._paused_since = False, 0.0, math.inf

    def load(self) -> None:
        """Until this is called, an engine's process only starts, and neither builds a model nor starts a server."""
        self._may_load.set()

    @contextlib.asynccontextmanager
    async def weights_changing(self, version: int) -> AsyncIterator[None]:
        """For the block that takes the trainer's weights to `version`. No new engine gets them before `publish`."""
        async with self._weights_lock:
            self._has_weights.clear()
            with contextlib.nullcontext() if self._serving else self._pause():
                yield
            self._version = version

    async def publish(self) -> None:
        """Send the trainer's weights to the engines."""
        async with self._weights_lock:
            with self._pause():
                await self._send(list(self._serving), is_first=False)
            self._has_weights.set()

    async def sleep(self) -> None:
        """Before the trainer is used outside `weights_changing`. Engines with GPUs of their own stay awake."""

    async def wake_up(self) -> None:
        """After `sleep`, before anything is sampled."""

    async def suspend(self) -> None:
        """The trainer is gone. Once this has returned, nothing asks for its weights before the next `publish`."""
        self.use_trainer_engine(None)
        async with self._weights_lock:
            self._has_weights.clear()

    def use_trainer_engine(self, actor: Any) -> None:
        """The trainer's own engine, or None."""
        self._trainer_engine = actor and EngineHandle(f"trainer-{next(self._numbers)}", actor)
        self._announce()

    @contextlib.asynccontextmanager
    async def running(
        self, placements: Sequence[Placement], lease: NodeLease | None = None
    ) -> AsyncIterator[asyncio.Future[Any]]:
        """Keep an engine at each placement. Yields a future that is done once all serve, or one can't start."""
        served = [asyncio.get_running_loop().create_future() for _ in placements]
        tasks = [asyncio.create_task(self._supervise(*each, lease)) for each in zip(placements, served, strict=True)]
        try:
            yield (everyone := asyncio.gather(*served))
        finally:
            await cancel([*tasks, everyone])

    def had_outage_since(self, when: float) -> bool:
        """Whether there has been a time since then in which no engine could sample."""
        is_paused = time.monotonic() - self._paused_since > _OUTAGE_S
        return not self._can_sample or is_paused or self._outage_ended > when

    def states(self) -> list[dict[str, str]]:
        return [{"name": each.name, "place": each.location, "state": state} for each, state in self._states.items()]

    async def computed_tokens(self) -> int:
        """How many tokens all engines have put through the model so far."""

        async def ask(engine: EngineHandle) -> None:
            async with clock.timeout(_TIMEOUT_S / 20):
                self._computed_tokens[engine.name] = await engine.actor.call.remote("get_computed_tokens")

        await asyncio.gather(*map(ask, filter(None, [*self._serving, self._trainer_engine])), return_exceptions=True)
        return sum(self._computed_tokens.values())

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        """For a block in which requests wait."""
        self._paused_since = time.monotonic()
        try:
            yield
        finally:
            if time.monotonic() - self._paused_since > _OUTAGE_S:
                self._outage_ended = time.monotonic()
            self._paused_since = math.inf

    async def _supervise(self, placement: Placement, served: asyncio.Future[None], lease: NodeLease | None) -> None:
        budget = RestartBudget()
        try:
            while not (lease and lease.notice.given.is_set()):
                name = f"engine-{next(self._numbers)}"
                cause = await self._run_engine(name, await self._admit(name, placement), served)
                if budget.record_failure(self._version):
                    raise FleetError(f"Engines keep dying in the place of {name}, with no step between. {cause}")
                if not lease:  # on a leased node, it is more often the block that has ended than the engine
                    self._warn(f"{name.capitalize()} has died, and is being replaced. {cause}")
        except Exception as error:
            if not served.done():
                served.set_exception(error)
            elif lease:
                lease.report_fault(f"an engine of it has failed: {first_line(error)}")
            else:
                self._fail(FleetError(str(error)))

    async def _admit(self, name: str, placement: Placement) -> Placement:
        """Returns, once the engine may start, where it does."""
        return placement

    async def _run_engine(self, name: str, placement: Placement, served: asyncio.Future[None]) -> str:
        """Start an engine. Returns the cause once it has died."""
        engine = EngineHandle(name, start_model(self._sync.model_class, placement))
        self._states[engine] = "waiting for its server" if placement.url else "starting"
        try:
            with own_errors():
                engine.location = await engine.actor.call.remote("location")
                await self._may_load.wait()
                await self._sync.prepare(engine, placement, served.done())
                await self._join(engine)
                if engine in self._serving and not served.done():
                    served.set_result(None)
                await engine.actor.call.remote("watch")
            raise AssertionError("`watch` never returns")
        except ServerFailed as error:
            if not served.done():
                raise
            return str(error)
        except RayError as error:
            is_final = isinstance(engine.fault, WrongWeights) or not served.done()
            if engine.fault and is_final and not isinstance(engine.fault, Replaceable):
                raise engine.fault from None
            log = None if placement.url else self._sync.log_of(engine)
            said = f"Ray says: {first_line(getattr(error, 'cause', None) or error)}"
            return str(engine.fault or (f"Its server's log is {log}. {said}" if log else said))
        finally:
            del self._states[engine]
            self._drop(engine)

    async def _join(self, engine: EngineHandle) -> None:
        """Wait for the first weights. Whichever new engine gets the lock sends them to all that wait."""
        self._states[engine] = "waiting for the trainer's weights"
        if not engine.fault:  # or it was dropped while it started
            self._joining.add(engine)
        while engine in self._joining:
            await self._has_weights.wait()
            async with self._weights_lock:
                if engine not in self._joining or not self._has_weights.is_set():
                    continue
                try:
                    await self._send(joined := list(self._joining), is_first=True)
                except TrainerLost:
                    self._has_weights.clear()
                    continue
                self._serving |= self._joining.intersection(joined)
                self._joining.difference_update(joined)
                self._announce()

    async def _send(self, engines: list[EngineHandle], *, is_first: bool) -> None:
        if engines:
            await self._sync.send(partial(self._broadcast, engines), self._version, is_first=is_first)

    async def _broadcast(self, engines: list[EngineHandle], method: str, *arguments: Any) -> dict[EngineHandle, Any]:
        async def call(engine: EngineHandle) -> None:
            self._states[engine] = "going to sleep" if method == "sleep" else "taking new weights"
            try:
                if engine.fault:
                    return self._drop(engine)
                async with clock.timeout(_TIMEOUT_S):
                    with own_errors():
                        answers[engine] = await engine.actor.call.remote(method, *arguments)
            except (RayError, TidemillError, TimeoutError) as error:
                await self._sync.source.check_alive()  # a bucket is lost with the rank that made it
                if not isinstance(cause := getattr(error, "cause", None) or error, RayError):
                    why = str(cause) or f"it has not answered in {_TIMEOUT_S:g} s"
                    what = "sleep" if method == "sleep" else "take the weights"
                    engine.fault = RunError(f"{engine.name.capitalize()} can't {what}: {why}")
                self._drop(engine)
            finally:
                if engine in self._states:
                    self._states[engine] = "serving"

        answers: dict[EngineHandle, Any] = {}
        await asyncio.gather(*(call(each) for each in engines if each in self._serving or each in self._joining))
        return answers

    def _drop(self, engine: EngineHandle) -> None:
        self._joining.discard(engine)
        ray.kill(engine.actor)
        if engine in self._serving:
            self._serving.remove(engine)
            self._announce()

    def _announce(self) -> None:
        engines = list(self._serving or filter(None, [self._trainer_engine]))
        self._on_change({engine.name: engine.actor for engine in engines})
        if engines and not self._can_sample:
            self._outage_ended = time.monotonic()
        self._can_sample = bool(engines)
