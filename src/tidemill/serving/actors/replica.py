"""An embedded engine in a process of its own. It is sent the whole model, so its node needs none of the files.

From the first `write` until the next `serve` its weights are of no one version, so nothing is computed. Requests in
progress wait, and then go on from where they were.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tidemill.engine.config import EngineConfig
from tidemill.model.adapter import add_adapter
from tidemill.model.config import ModelConfig
from tidemill.model.device import choose_device, choose_dtype
from tidemill.model.files import unpacked
from tidemill.model.language_model import LanguageModel, blank_module
from tidemill.model.weights import write_bucket
from tidemill.serving.actors.embedded_model import EmbeddedModel


class Replica(EmbeddedModel):
    async def build(self, files: Mapping[str, bytes], config: ModelConfig, engine: EngineConfig) -> None:
        def build() -> None:
            with unpacked(files) as folder:
                self._configure(folder, config)
                self._dtype = choose_dtype(config.dtype, device := choose_device(config.device))
                self._module = blank_module(folder, device, self._dtype)
            add_adapter(self._module, config.lora)

        self._engine_config, self._is_serving = engine, asyncio.Event()
        await self._device.call(build)

    async def write(self, bucket: list[Any]) -> None:
        def write() -> None:
            self._device.is_paused = True
            write_bucket(self._module, bucket)

        self._is_serving.clear()
        await self._device.call(write)

    async def serve(self, version: int) -> None:
        def serve() -> None:
            if not self._has_engine:
                self._start_engine(LanguageModel(self._module.requires_grad_(False), self._dtype), self._engine_config)
            self._device.engine.publish(version)
            self._device.is_paused = False

        await self._device.call(serve)
        self._is_serving.set()

    async def _score(self, tokens: list[int], temperature: float) -> Tensor:
        while not self._is_serving.is_set():
            await self._is_serving.wait()
        return await super()._score(tokens, temperature)
