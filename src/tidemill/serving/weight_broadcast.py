"""Weights that go from the trainer's memory to the servers' in buckets, through the servers' own transfer API.

A server that has only part of a version is killed, never served from. If a server or the trainer refuses to take part,
the rest of the run sends files.
"""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import ray

from tidemill.engine.config import EngineConfig
from tidemill.engine.servers.backend import BroadcastFailed, Rendezvous, WeightInfo
from tidemill.serving.probe import ProbeScores
from tidemill.serving.weight_sync import Broadcast, EngineHandle, Replaceable, ServerSync, WeightSource, WrongWeights

_BUCKET_BYTES = 256 * 2**20


class BroadcastSource(WeightSource, Protocol):
    """The trainer. Servers go by their engines' names."""

    async def begin_broadcast(self, servers: Sequence[str], bucket_bytes: int) -> dict[str, Rendezvous]:
        """Returns where to join, for those that have not joined this trainer yet."""

    async def send_bucket(self, servers: Sequence[str]) -> list[WeightInfo]:
        """Begin to send the next bucket. Returns what is in it: nothing, once all are sent."""

    async def close_channels(self, servers: Sequence[str]) -> None: ...

    async def probe(self) -> ProbeScores: ...


class BroadcastSync(ServerSync):
    source: BroadcastSource

    def __init__(
        self,
        source: BroadcastSource,
        model: Path,
        adapter: Path | None,
        config: EngineConfig,
        folder: Path,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(source, model, adapter, config, folder)
        self._warn, self._sends_files = warn, False
        self._joined: set[str] = set()

    async def send(self, broadcast: Broadcast, version: int, *, is_first: bool) -> None:
        if self._sends_files:
            return await super().send(broadcast, version, is_first=is_first)
        engines = [*await broadcast("pause")]
        names = [engine.name for engine in engines]
        if not is_first:  # then these are all that are alive
            await self._close(self._joined.difference(names))
        try:
            rendezvous = await self.source.begin_broadcast(names, _BUCKET_BYTES)
        except BroadcastFailed as error:
            self._fall_back(str(error))
            return await super().send(broadcast, version, is_first=is_first)
        self._joined.update(names)
        try:
            await self._transfer(broadcast, names, rendezvous)
            await self._serve_if_right(broadcast, version, await self.source.probe(), "end_update")
        except (Exception, asyncio.CancelledError):
            for engine in engines:
                engine.fault = Replaceable("The trainer was lost while it sent the weights.")
                ray.kill(engine.actor)
            raise
        for engine in engines:
            if engine.fault and not isinstance(engine.fault, WrongWeights | Replaceable):
                self._fall_back(str(engine.fault))
                engine.fault = Replaceable(str(engine.fault))
        return None

    async def _transfer(self, broadcast: Broadcast, names: list[str], rendezvous: dict[str, Rendezvous]) -> None:
        async def survivors(answers: dict[EngineHandle, None]) -> list[str]:
            alive = [engine.name for engine in answers]
            await self._close(self._joined.intersection(names).difference(alive))
            return alive

        alive = await survivors(await broadcast("begin_update", rendezvous))
        while weights := await self.source.send_bucket(alive):  # to the end even for no server, as all ranks must
            alive = await survivors(await broadcast("receive", weights))

    async def _close(self, names: set[str]) -> None:
        if names:
            self._joined -= names
            await self.source.close_channels(sorted(names))

    def _fall_back(self, cause: str) -> None:
        if not self._sends_files:
            self._warn(f"engine.weight_sync: the weights can't be broadcast, so they go as files from now on. {cause}")
        self._sends_files = True
