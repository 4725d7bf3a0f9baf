"""An embedded engine apart from the trainer. It is sent the whole model, so its node needs none of the files.

From the first `write` until the next `serve` its weights are of no one version, so nothing is computed. Answers in
progress wait, and then go on from where they were.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tidemill.engine.config import EngineConfig
from tidemill.model.config import ModelConfig
from tidemill.serving.actors.embedded_model import EmbeddedModel
from tidemill.serving.actors.text_model import unpacked

if TYPE_CHECKING:
    from torch import Tensor


class Replica(EmbeddedModel):
    async def build(self, description: Mapping[str, bytes], config: ModelConfig, engine: EngineConfig) -> None:
        def build() -> None:
            from tidemill.model.adapter import add_adapter
            from tidemill.model.device import choose_device
            from tidemill.model.language_model import blank_module

            with unpacked(description) as folder:
                self._read_description(folder, config)
                self._module = blank_module(folder, choose_device(config.device))
            add_adapter(self._module, config.lora)

        self._engine_config, self._is_whole = engine, asyncio.Event()
        await self._device.call(build)

    async def write(self, part: list[Any]) -> None:
        def write() -> None:
            from tidemill.model.weights import write_part

            self._device.is_paused = True
            write_part(self._module, part)

        self._is_whole.clear()
        await self._device.call(write)

    async def serve(self, version: int) -> None:
        def serve() -> None:
            from tidemill.model.device import choose_dtype
            from tidemill.model.language_model import LanguageModel

            if not self._has_engine:
                dtype = choose_dtype(self._config.dtype, self._module.device)
                self._start_engine(LanguageModel(self._module.requires_grad_(False), dtype), self._engine_config)
            self._device.engine.publish(version)
            self._device.is_paused = False

        await self._device.call(serve)
        self._is_whole.set()

    async def _score(self, tokens: list[int], temperature: float) -> Tensor:
        while not self._is_whole.is_set():
            await self._is_whole.wait()
        return await super()._score(tokens, temperature)
