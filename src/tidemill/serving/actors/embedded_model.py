"""The embedded engine as an `InferenceModel`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tidemill.core.imports import import_for_good
from tidemill.engine.config import EngineConfig
from tidemill.model.config import ModelConfig
from tidemill.serving.actors.device_thread import DeviceThread
from tidemill.serving.actors.text_model import TextModel

if TYPE_CHECKING:
    from torch import Tensor

    from tidemill.engine.request import Request
    from tidemill.model.language_model import LanguageModel


class EmbeddedModel(TextModel):
    """Call `load` before anything else."""

    def __init__(self) -> None:
        # While the run is checked. Not on a thread: of two that import transformers at once, one gets an empty module.
        import_for_good("tidemill.model.language_model")
        self._device = DeviceThread()
        self._has_engine = False

    async def load(self, folder: Path, config: ModelConfig, engine: EngineConfig) -> dict[str, Any]:
        """Returns how the model runs: `device`, `dtype` and `plain_reason`."""

        def load() -> None:
            from tidemill.model.language_model import load_model

            self._read_description(folder, config)
            self._start_engine(load_model(folder, config), engine)

        await self._device.call(load)
        return self._facts()

    async def get_model_version(self) -> int:
        return self._device.engine.version if self._has_engine else 0

    async def get_computed_tokens(self) -> int:
        return self._device.engine.computed_tokens

    async def _complete(self, requests: Sequence[Request]) -> None:
        await self._device.complete(requests)

    async def _score(self, tokens: list[int], temperature: float) -> Tensor:
        import numpy as np

        from tidemill.trainer.logprobs import sequence_logprobs
        from tidemill.trainer.packing import Scored

        sequence = Scored(np.array(tokens), np.arange(1, len(tokens)), temperature)
        return await self._device.call(lambda: sequence_logprobs(self._model, [sequence])[0])

    def _start_engine(self, model: LanguageModel, config: EngineConfig) -> None:
        from tidemill.engine.embedded import Engine

        self._model, self._device.engine = model, Engine(model, self._tokenizer, config)
        self._has_engine = True

    def _facts(self) -> dict[str, Any]:
        dtype = str(self._model.dtype).removeprefix("torch.")
        return {"device": self._model.device.type, "dtype": dtype, "plain_reason": self._model.plain_reason}
