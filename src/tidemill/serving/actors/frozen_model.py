"""An embedded model that is not trained: a teacher, or a judge. It loads itself, so Ray can restart it."""

import asyncio
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from tidemill.core.experience import Experience, Message
from tidemill.engine.config import EngineConfig
from tidemill.model.config import ModelConfig
from tidemill.model.language_model import load_frozen
from tidemill.serving.actors.embedded_model import EmbeddedModel


class FrozenModel(EmbeddedModel):
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        super().__init__()
        self._folder, self._config = folder, config

    @cached_property
    def _loading(self) -> asyncio.Task[Any]:
        def load() -> None:
            self._configure(self._folder, self._config)
            self._start_engine(load_frozen(self._folder, self._config), EngineConfig())

        return asyncio.create_task(self._device.call(load))

    async def ready(self) -> None:
        await asyncio.shield(self._loading)

    async def chat(self, messages: list[Message], **options: Any) -> list[Experience]:
        await self.ready()
        return await super().chat(messages, **options)

    async def generate(self, prompt: str, **options: Any) -> list[Experience]:
        await self.ready()
        return await super().generate(prompt, **options)

    async def check_size(self, part: str | list[Message] | int, **options: Any) -> None:
        await self.ready()
        await super().check_size(part, **options)

    async def logprobs(self, tokens: list[int], temperature: float = 1.0) -> Tensor:
        await self.ready()
        return await super().logprobs(tokens, temperature)
