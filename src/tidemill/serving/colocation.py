"""Servers on the trainer's GPUs. The two take turns at the memory, and only the training loop changes whose turn it is.

In the trainer's turn every server sleeps, and none starts. In the servers' turn the trainer is offloaded, and nothing
is asked of it: it has written its weights beforehand, and a server that starts or wakes up reads those.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from tidemill.cluster.autoscale.lease import on_node
from tidemill.core.errors import DeviceError, TrainerLost
from tidemill.serving.actors.shell import Placement
from tidemill.serving.engine_pool import EnginePool
from tidemill.serving.weight_sync import Broadcast, EngineHandle, Replaceable, ServerSync


@dataclass(frozen=True)
class ColocatedPlacement(Placement):
    """It asks Ray for no GPU, since the ranks hold them."""

    ranks: range = range(0)
    gpu_ids: str = ""
    """Those of the ranks, as `CUDA_VISIBLE_DEVICES`. They are known once the ranks run."""


class RankDevice(NamedTuple):
    node: str
    gpu_ids: list[str]
    dtype: str


class Offloadable(Protocol):
    """The trainer. Each method raises `TrainerLost` if a rank has died, and does nothing if it is already done."""

    async def offload(self) -> list[RankDevice]: ...

    async def onload(self) -> None: ...


class ColocatedSync(ServerSync):
    async def export(self, version: int) -> None:
        """While every server sleeps."""
        await asyncio.to_thread(self.remove_weights)
        self._exported = await self._export(version)

    async def send(self, broadcast: Broadcast, version: int, *, is_first: bool) -> None:
        folder, expected = self._exported
        await self._serve_if_right(broadcast, version, expected, "load", folder)

    def _gpu_ids(self, placement: Placement) -> str | None:
        assert isinstance(placement, ColocatedPlacement)
        return placement.gpu_ids or None


class ColocatedPool(EnginePool):
    _sync: ColocatedSync

    def __init__(
        self,
        sync: ColocatedSync,
        on_change: Callable[[Mapping[str, Any]], None],
        warn: Callable[[str], None],
        fail: Callable[[BaseException], None],
        trainer: Offloadable,
        others_loaded: Callable[[], Awaitable[None]],
    ) -> None:
        """A server sizes its cache by the memory that is free, so none starts before `others_loaded` has returned."""
        super().__init__(sync, on_change, warn, fail)
        self._trainer, self._others_loaded = trainer, others_loaded
        self._servers_turn = asyncio.Event()
        self._starting: dict[str, asyncio.Event] = {}

    @contextlib.asynccontextmanager
    async def weights_changing(self, version: int) -> AsyncIterator[None]:
        await self.sleep()
        async with super().weights_changing(version):
            yield

    async def publish(self) -> None:
        async with self._weights_lock:
            await self._sync.export(self._version)
        await self.wake_up()

    async def sleep(self) -> None:
        self._servers_turn.clear()
        for started in list(self._starting.values()):  # it can't sleep before then
            await started.wait()
        await self._sleep_servers()
        await self._trainer.onload()

    async def wake_up(self) -> None:
        if self._servers_turn.is_set():
            return
        await self._others_loaded()
        self._devices = await self._trainer.offload()
        await super().publish()
        self._servers_turn.set()

    async def suspend(self) -> None:
        """Ray may give the new ranks other GPUs, so the servers are replaced too."""
        self._servers_turn.clear()
        with contextlib.suppress(TrainerLost):
            await self._sleep_servers()  # which frees their memory sooner than their deaths
        for engine in list(self._states):
            engine.fault = Replaceable("It shared the GPUs of the trainer that has died.")
            self._drop(engine)
        await super().suspend()

    async def _sleep_servers(self) -> None:
        async with self._weights_lock:
            self._has_weights.clear()
            for engine in await self._broadcast([*self._serving, *self._joining], "sleep"):
                if engine in self._states:
                    self._states[engine] = "idle"

    async def _admit(self, name: str, placement: Placement) -> Placement:
        while not self._servers_turn.is_set():
            await self._servers_turn.wait()
        assert isinstance(placement, ColocatedPlacement)
        first, *_ = devices = [self._devices[rank] for rank in placement.ranks]
        if any(each.node != first.node for each in devices):
            raise DeviceError(f"engine.gpus: the {len(devices)} ranks whose GPUs {name} shares are on several nodes.")
        self._starting[name] = asyncio.Event()
        # With the dtype decided, the server's actor has no cause to touch the GPU.
        model = replace(placement.model, dtype=first.dtype)  # type: ignore[arg-type]
        gpu_ids = ",".join(gpu for each in devices for gpu in each.gpu_ids)
        return replace(placement, model=model, strategy=on_node(first.node), gpu_ids=gpu_ids)

    async def _join(self, engine: EngineHandle) -> None:
        self._end_start(engine)
        await super()._join(engine)

    def _drop(self, engine: EngineHandle) -> None:
        self._end_start(engine)
        super()._drop(engine)

    def _end_start(self, engine: EngineHandle) -> None:
        if started := self._starting.pop(engine.name, None):
            started.set()
