"""The two kinds of engine apart from the trainer: how one is started, and how weights reach it.

Weights never pass through the driver. It hands on Ray's references to them, or a folder's name.
"""

import asyncio
import os
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import ray

from tidemill.cluster.autoscale.lease import NodeLease
from tidemill.core.errors import RunError
from tidemill.engine.config import EngineConfig
from tidemill.model.config import ModelConfig
from tidemill.model.files import description_files
from tidemill.serving.actors.replica import Replica
from tidemill.serving.actors.server_model import ServerModel
from tidemill.serving.actors.shell import start_model
from tidemill.serving.probe import Probe


class Exported(NamedTuple):
    """The probe for weights that have been written."""

    tokens: list[int]
    logprobs: list[float]
    dtype: str


class Source(Protocol):
    """The trainer. Each method raises `TrainerLost` if a rank has died."""

    async def weights(self, index: int, trained_only: bool) -> tuple[int, Any]:
        """How many parts there are, and Ray's reference to one. Ask for them in order."""

    async def export(self, folder: Path) -> Exported: ...

    async def check(self) -> None: ...


@dataclass(frozen=True)
class Seat:
    """A place for one engine after another."""

    model: ModelConfig
    """With its device and its threads decided."""
    gpus: float = 0
    placement: Any = None
    site: NodeLease | None = None
    url: str | None = None


@dataclass(eq=False)
class Member:
    """One engine process."""

    name: str
    actor: Any
    place: str = "nowhere yet"
    probe: Probe = field(default_factory=Probe)
    fault: RunError | None = None
    """Why it can't serve any more, though it is alive."""


class WrongWeights(RunError):
    """A server computes with other weights than it was given, as its replacement would."""


AskAll = Callable[..., Awaitable[dict[Member, Any]]]
"""Calls a method of the engines that are being updated. Returns the answers of those that are still alive."""


class Kind(ABC):
    _actor_class: type

    def __init__(self, source: Source, model: Path, config: EngineConfig) -> None:
        self._source, self._model, self._config = source, model, config

    def start(self, seat: Seat) -> Any:
        return start_model(self._actor_class, seat.model, seat.gpus, seat.placement)

    @abstractmethod
    async def prepare(self, member: Member, seat: Seat, has_served: bool) -> None:
        """Returns once it can take weights."""

    @abstractmethod
    async def send(self, ask: AskAll, version: int, *, is_first: bool) -> None:
        """With `is_first`, to engines that have no weights yet."""

    @cached_property
    def _description(self) -> Any:
        return ray.put({file.name: file.read_bytes() for file in description_files(self._model)})


class Replicas(Kind):
    _actor_class = Replica

    async def prepare(self, member: Member, seat: Seat, has_served: bool) -> None:
        await member.actor.build.remote(self._description, seat.model, self._config)

    async def send(self, ask: AskAll, version: int, *, is_first: bool) -> None:
        """Part by part, so that no process holds a second copy. One is read while the one before it is written."""
        count, part = await self._source.weights(0, not is_first)
        for index in range(1, count):
            written, following = ask("write", part), self._source.weights(index, not is_first)
            _, (_, part) = await asyncio.gather(written, following)
        await ask("write", part)
        await ask("serve", version)


class Servers(Kind):
    """They read weights from `folder`, which they must be able to see. Their logs go there too."""

    _actor_class = ServerModel

    def __init__(self, source: Source, model: Path, config: EngineConfig, folder: Path) -> None:
        super().__init__(source, model, config)
        self._folder = folder

    async def prepare(self, member: Member, seat: Seat, has_served: bool) -> None:
        self._folder.mkdir(exist_ok=True)
        actor, key = member.actor, os.getenv("TIDEMILL_SERVER_KEY")
        if seat.url:
            await actor.attach.remote(self._description, seat.model, self._config.kind, seat.url, key, has_served)
        else:
            await actor.start.remote(self._model, seat.model, self._config, self._folder / f"{member.name}.log")

    async def send(self, ask: AskAll, version: int, *, is_first: bool) -> None:
        folder = self._folder / f"weights-{version}-{secrets.token_hex(4)}"
        probe = await self._source.export(folder)
        for member, logprobs in (await ask("load", folder, version, probe.tokens)).items():
            if fault := member.probe.fault(logprobs, probe.logprobs, probe.dtype):
                member.fault = WrongWeights(
                    f"The server of {member.name} doesn't have the weights of step {version}, though it has taken "
                    f"them: {fault}. See that it serves this model in this dtype, and reads the same {self._folder}."
                )
        await ask("serve")
        if not is_first:  # or others still use an older one, and a server may read an adapter again
            await asyncio.to_thread(self.remove_weights, but=folder)

    def remove_weights(self, but: Path | None = None) -> None:
        for folder in set(self._folder.glob("weights-*")) - {but}:
            shutil.rmtree(folder, ignore_errors=True)
