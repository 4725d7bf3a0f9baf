"""How a separate engine gets the trainer's weights: our replicas through Ray's object store, servers through a folder.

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
from typing import Any, Protocol

import ray

from tidemill.core.errors import RunError
from tidemill.engine.config import EngineConfig
from tidemill.model.files import config_and_tokenizer_files
from tidemill.serving.actors.shell import Placement
from tidemill.serving.probe import Probe, ProbeScores


class WeightSource(Protocol):
    """The trainer. Each method raises `TrainerLost` if a rank has died."""

    async def bucket(self, index: int, trained_only: bool) -> tuple[int, Any]:
        """How many buckets the weights make, and Ray's reference to one. Ask for them in order."""

    async def export(self, folder: Path) -> ProbeScores:
        """Write the weights, and score the probe with them."""

    async def check_alive(self) -> None: ...


@dataclass(eq=False)
class EngineHandle:
    """The driver's handle on one engine process."""

    name: str
    actor: Any
    location: str = "nowhere yet"
    probe: Probe = field(default_factory=Probe)
    fault: RunError | None = None
    """Why it can't serve any more, though it is alive."""


class WrongWeights(RunError):
    """A server computes with other weights than it was given. A replacement would too, so none is started."""


class Replaceable(RunError):
    """An engine was ended for a cause that won't affect its replacement."""


Broadcast = Callable[..., Awaitable[dict[EngineHandle, Any]]]
"""Calls a method of the engines that are being updated. Returns the answers of those that are still alive."""


class WeightSync(ABC):
    model_class: str
    """What the engine's actor holds, as `module:Class`."""

    def __init__(self, source: WeightSource, model: Path, adapter: Path | None, config: EngineConfig) -> None:
        self.source, self._model, self._adapter, self._config = source, model, adapter, config

    @abstractmethod
    async def prepare(self, engine: EngineHandle, placement: Placement, is_replacement: bool) -> None:
        """Returns once the engine can take weights."""

    @abstractmethod
    async def send(self, broadcast: Broadcast, version: int, *, is_first: bool) -> None:
        """With `is_first`, the engines have no weights yet, and so need the frozen ones too."""

    def log_of(self, engine: EngineHandle) -> Path | None:
        """The file that may say why it has died."""
        return None

    @cached_property
    def _model_files(self) -> Any:
        """Ray's reference to the config and the tokenizer, for a node that lacks the model's folder."""
        return ray.put(config_and_tokenizer_files(self._model, self._adapter))


class ReplicaSync(WeightSync):
    model_class = "tidemill.serving.actors.replica:Replica"

    async def prepare(self, engine: EngineHandle, placement: Placement, is_replacement: bool) -> None:
        await engine.actor.call.remote("build", self._model_files, placement.model, self._config)

    async def send(self, broadcast: Broadcast, version: int, *, is_first: bool) -> None:
        """A bucket at a time, so that no process holds a second copy. Each is read while the one before is written."""
        count, bucket = await self.source.bucket(0, not is_first)
        for index in range(1, count):
            _, (_, bucket) = await asyncio.gather(broadcast("write", bucket), self.source.bucket(index, not is_first))
        await broadcast("write", bucket)
        await broadcast("serve", version)


class ServerSync(WeightSync):
    """Servers read weights from `folder`, which they must be able to see. Their logs go there too."""

    model_class = "tidemill.serving.actors.server_model:ServerModel"

    def __init__(
        self, source: WeightSource, model: Path, adapter: Path | None, config: EngineConfig, folder: Path
    ) -> None:
        super().__init__(source, model, adapter, config)
        self._folder = folder

    async def prepare(self, engine: EngineHandle, placement: Placement, is_replacement: bool) -> None:
        self._folder.mkdir(exist_ok=True)
        call, model, key = engine.actor.call.remote, placement.model, os.getenv("TIDEMILL_SERVER_KEY")
        if placement.url:
            await call("attach", self._model_files, model, self._config.kind, placement.url, key, is_replacement)
        else:
            await call("start", self._model, model, self._config, self.log_of(engine), self._gpu_ids(placement))

    async def send(self, broadcast: Broadcast, version: int, *, is_first: bool) -> None:
        folder, expected = await self._export(version)
        await self._serve_if_right(broadcast, version, expected, "load", folder)
        if not is_first:  # otherwise other servers still use an older folder, and may read its adapter again
            await asyncio.to_thread(self.remove_weights, but=folder)

    def log_of(self, engine: EngineHandle) -> Path:
        return self._folder / f"{engine.name}.log"

    def remove_weights(self, but: Path | None = None) -> None:
        for folder in set(self._folder.glob("weights-[0-9]*-" + "[0-9a-f]" * 8)) - {but}:
            shutil.rmtree(folder, ignore_errors=True)

    def _gpu_ids(self, placement: Placement) -> str | None:
        return None

    async def _export(self, version: int) -> tuple[Path, ProbeScores]:
        self._folder.mkdir(exist_ok=True)
        folder = self._folder / f"weights-{version}-{secrets.token_hex(4)}"
        return folder, await self.source.export(folder)

    async def _serve_if_right(self, broadcast: Broadcast, version: int, expected: ProbeScores, *update: Any) -> None:
        """`update` is the method that completes the servers' weights and scores the probe, and its first arguments."""
        for engine, logprobs in (await broadcast(*update, version, expected.tokens)).items():
            if fault := engine.probe.fault(logprobs, expected.logprobs, expected.dtype):
                engine.fault = WrongWeights(
                    f"The server of {engine.name} doesn't have the weights of step {version}, though it has taken "
                    f"them: {fault}. See that it serves this model in this dtype, and reads the same {self._folder}."
                )
        await broadcast("serve")
