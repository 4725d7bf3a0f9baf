"""What the scheduler takes as a model: a Ray actor of a class derived from this one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tidemill.core.experience import Experience, Message

if TYPE_CHECKING:
    from torch import Tensor


class InferenceModel:
    """Override what your workflows call. They reach it through `ModelWrapper`, which documents the options."""

    async def get_model_version(self) -> int:
        """How many training steps the weights have had."""
        return 0

    async def chat(self, messages: list[Message], **options: Any) -> list[Experience]:
        raise NotImplementedError(f"{type(self).__name__} has no chat")

    async def generate(self, prompt: str, **options: Any) -> list[Experience]:
        raise NotImplementedError(f"{type(self).__name__} has no generate")

    async def logprobs(self, tokens: list[int], temperature: float = 1.0) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no logprobs")
