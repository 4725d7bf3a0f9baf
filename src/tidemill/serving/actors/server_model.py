"""A vLLM or SGLang server as an `InferenceModel`: one that this actor starts, or one at a URL.

The actor and its server end together. So to the rest of the run, a server's death is that of any engine.
"""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tidemill.cluster.runtime import reaper
from tidemill.cluster.runtime.private import LOOPBACK
from tidemill.cluster.state import own_node
from tidemill.core.errors import InputError
from tidemill.core.process.waiting import cancel
from tidemill.engine.config import EngineConfig
from tidemill.engine.request import Request
from tidemill.engine.servers.backend import Launch, Rendezvous, WeightInfo
from tidemill.model.config import ModelConfig
from tidemill.model.device import choose_device, choose_dtype
from tidemill.model.files import unpacked
from tidemill.serving.actors.server_client import ServerClient
from tidemill.serving.actors.server_process import ServerProcess, free_port
from tidemill.serving.actors.text_model import TextModel
from tidemill.serving.retries import ServerUnavailable, retry

_HEALTH_CHECK_S = 1.0


class ServerModel(TextModel):
    """Call `start` or `attach`, and then `load` and `serve` for each version.

    In place of `load`, a broadcast takes `pause`, `begin_update`, `receive` for each bucket, and `end_update`.
    """

    _process: ServerProcess | None = None

    async def start(
        self, folder: Path, config: ModelConfig, engine: EngineConfig, log: Path, gpu_ids: str | None
    ) -> None:
        """`gpu_ids` are those that it shares with the trainer. With none, it has those of this actor."""
        if not (folder.is_dir() and log.parent.is_dir()):
            raise InputError(f"A server needs {folder} and {log.parent}, which {socket.gethostname()} can't see.")
        self._configure(folder, config)
        self._name = log.stem
        (scratch := reaper.kill_children_on_exit()).mkdir(0o700)
        if gpu_ids:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu_ids
        device = torch.device("cuda") if gpu_ids else choose_device(config.device)
        launch = Launch(
            model=folder,
            port=free_port(),
            dtype=str(choose_dtype(config.dtype, device)).removeprefix("torch."),
            context_length=self._tokenizer.context_length,
            gpus=engine.gpus,
            lora_rank=config.lora.rank,
            sleeps=bool(gpu_ids),  # on a CPU it takes the same calls, and frees nothing
            takes_broadcasts=engine.weight_sync == "broadcast",
            key=f"k{secrets.token_hex(32)}",
            scratch=scratch,
        )
        self._process = ServerProcess(engine, launch, own_node().ip if launch.takes_broadcasts else LOOPBACK, log)
        self._client = ServerClient(engine.kind, f"http://{LOOPBACK}:{launch.port}", launch.key, self._tokenizer)
        await self._process.until_ready(self._client.check_ready)
        await self._client.connect()

    async def attach(
        self, files: Mapping[str, bytes], config: ModelConfig, kind: str, url: str, key: str | None, waits: bool
    ) -> None:
        """With `waits`, a server that doesn't answer is waited for."""
        with unpacked(files) as folder:
            self._configure(folder, config)
        self._client = ServerClient(kind, url, key, self._tokenizer)
        try:
            await retry(self._client.connect, None if waits else 1)
        except ServerUnavailable as error:
            raise InputError(f"engine.urls: {error}") from None

    async def load(self, folder: Path, version: int, probe: Sequence[int]) -> list[float]:
        async with self._exit_if_unavailable():
            return await self._client.load(folder, version, probe, is_adapter=bool(self._config.lora.rank))

    async def pause(self) -> None:
        async with self._exit_if_unavailable():
            await self._client.pause()

    async def begin_update(self, rendezvous: Mapping[str, Rendezvous]) -> None:
        """`rendezvous` has an entry for each engine that is to join the trainer, by the name of its log."""
        async with self._exit_if_unavailable():
            await self._client.begin_update(rendezvous.get(self._name))

    async def receive(self, weights: Sequence[WeightInfo]) -> None:
        async with self._exit_if_unavailable():
            await self._client.receive(weights)

    async def end_update(self, version: int, probe: Sequence[int]) -> list[float]:
        async with self._exit_if_unavailable():
            return await self._client.end_update(version, probe)

    async def sleep(self) -> None:
        """Until the next `load`, which brings all the weights anew unless it brings only an adapter."""
        async with self._exit_if_unavailable():
            await self._client.sleep(keeps_weights=bool(self._config.lora.rank))

    async def serve(self) -> None:
        self._client.open()

    async def watch(self) -> None:
        async with self._exit_if_unavailable():
            while not (self._process and self._process.has_exited):
                await self._client.check()
                await asyncio.sleep(_HEALTH_CHECK_S)
        os._exit(1)

    async def get_model_version(self) -> int:
        return self._client.version

    async def get_computed_tokens(self) -> int:
        return 0  # a server doesn't say

    async def _complete(self, requests: Sequence[Request]) -> None:
        tasks = [asyncio.create_task(self._client.complete(request)) for request in requests]
        try:
            async with self._exit_if_unavailable():
                await asyncio.gather(*tasks)
        finally:
            await cancel(tasks)

    async def _score(self, tokens: list[int], temperature: float) -> Tensor:
        if temperature != 1:
            raise InputError("A server scores given tokens at a temperature of 1 only.")
        async with self._exit_if_unavailable():
            return torch.tensor(await self._client.score(tokens))

    @contextlib.asynccontextmanager
    async def _exit_if_unavailable(self) -> AsyncIterator[None]:
        try:
            yield
        except ServerUnavailable:
            os._exit(1)
