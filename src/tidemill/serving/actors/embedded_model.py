"""The embedded engine as an `InferenceModel`. It works in a process without Ray too."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from tidemill.engine.config import EngineConfig
from tidemill.engine.embedded import Engine
from tidemill.engine.request import Request
from tidemill.model.config import ModelConfig
from tidemill.model.device import use_expandable_segments
from tidemill.model.language_model import LanguageModel, load_frozen, load_model
from tidemill.serving.actors.device_thread import DeviceThread
from tidemill.serving.actors.text_model import TextModel
from tidemill.trainer.logprobs import sequence_logprobs
from tidemill.trainer.packing import TokenSequence


class EmbeddedModel(TextModel):
    """Call `load` before anything else."""

    def __init__(self) -> None:
        use_expandable_segments()
        self._device = DeviceThread()
        self._has_engine = False

    async def load(
        self, folder: Path, config: ModelConfig, engine: EngineConfig, is_frozen: bool = False, offloads: bool = False
    ) -> dict[str, Any]:
        """Returns how the model runs: on which device, in which dtype, and why not on a fast path."""

        def load() -> None:
            self._configure(folder, config)
            model = load_frozen(folder, config) if is_frozen else load_model(folder, config, offloads=offloads)
            self._start_engine(model, engine)

        await self._device.call(load)
        return self._info()

    async def get_model_version(self) -> int:
        return self._device.engine.version if self._has_engine else 0

    async def get_computed_tokens(self) -> int:
        return self._device.engine.computed_tokens

    async def _complete(self, requests: Sequence[Request]) -> None:
        await self._device.complete(requests)

    async def _score(self, tokens: list[int], temperature: float) -> Tensor:
        sequence = TokenSequence(np.array(tokens), np.arange(1, len(tokens)), temperature)
        return await self._device.call(lambda: sequence_logprobs(self._model, [sequence])[0])

    def _start_engine(self, model: LanguageModel, config: EngineConfig) -> None:
        shares_gpu = model.device.type == "cuda" and _has_part_of_a_gpu()
        self._model, self._engine_config = model, config
        self._device.engine = Engine(model, self._tokenizer, config, shares_gpu=shares_gpu)
        self._has_engine = True

    def _info(self) -> dict[str, Any]:
        return {
            "device": self._model.device.type,
            "dtype": str(self._model.dtype).removeprefix("torch."),
            "plain_reason": self._model.plain_reason,
            "notices": self._model.acceleration.notices,
        }


def _has_part_of_a_gpu() -> bool:
    """Whether this is a worker of Ray's that was given less than a whole one."""
    if not ((ray := sys.modules.get("ray")) and ray.is_initialized()):
        return False
    context = ray.get_runtime_context()
    return context.worker.mode == ray.WORKER_MODE and context.get_assigned_resources().get("GPU", 0) < 1
