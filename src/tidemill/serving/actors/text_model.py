"""What every engine has in common as an `InferenceModel`: text goes in, and token-exact experiences come out."""

import asyncio
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from tidemill.core.errors import InputError, TaskDropped
from tidemill.core.experience import Experience, Message
from tidemill.engine.request import Request, Sampling
from tidemill.model.config import ModelConfig
from tidemill.model.files import unpacked as unpacked
from tidemill.model.source import find_adapter
from tidemill.model.text import Tokenizer
from tidemill.serving.inference_model import InferenceModel


class TextModel(InferenceModel, ABC):
    async def location(self) -> str:
        return f"pid {os.getpid()} on {socket.gethostname()}"

    async def watch(self) -> None:
        """Never returns. The call fails when this process dies, which is how the driver hears of that."""
        await asyncio.Event().wait()

    async def chat(self, messages: list[Message], **options: Any) -> list[Experience]:
        """`earlier`, among the options, is the ids, prompt and completion of a turn that `messages` continues.

        With `pieces`, a completion's `info` has the text of each token under that name.
        """
        text, earlier = self._tokenizer.render(messages, options.pop("tools", None) or ()), options.pop("earlier", None)
        tokens = self._tokenizer.extend(earlier[0], earlier[1], earlier[2], text) if earlier else None
        return await self._sample(text, tokens or self._tokenizer.encode_chat(text), **options)

    async def generate(self, prompt: str, **options: Any) -> list[Experience]:
        return await self._sample(prompt, self._tokenizer.encode_text(prompt), **options)

    async def demonstration(self, messages: list[Message], reply: Message, tools: Sequence[Any] = ()) -> Experience:
        """What `chat` would return had the model given this reply, except that its log-probabilities are 0."""
        text, context = self._tokenizer.render(messages, tools), self._tokenizer.context_length
        prompt, completion = self._tokenizer.encode_chat(text), self._tokenizer.encode_reply(messages, reply, tools)
        if (length := len(prompt) + len(completion)) > context:
            raise TaskDropped(f"With its completion it has {length} tokens, and the context holds {context}.")
        return Experience(
            tokens=torch.tensor(prompt + completion, dtype=torch.int32),
            prompt_length=len(prompt),
            logprobs=torch.zeros(len(completion)),
            finish_reason="end",
            prompt_text=text,
            response_text=reply["content"],
        )

    async def logprobs(self, tokens: list[int], temperature: float = 1.0) -> Tensor:
        if not 2 <= len(tokens) <= self._tokenizer.context_length:
            raise InputError(f"logprobs takes from 2 to {self._tokenizer.context_length} tokens, not {len(tokens)}.")
        return await self._score(tokens, temperature)

    @abstractmethod
    async def _complete(self, requests: Sequence[Request]) -> None:
        """Run all the requests to their end. If this fails or is cancelled, all of them are cancelled."""

    @abstractmethod
    async def _score(self, tokens: list[int], temperature: float) -> Tensor: ...

    def _configure(self, folder: Path, config: ModelConfig) -> None:
        transformers.logging.disable_progress_bar()
        if config.threads:
            torch.set_num_threads(config.threads)
        self._folder, self._config = folder, config
        if not hasattr(self, "_tokenizer"):  # a large one takes a second
            self._tokenizer: Tokenizer = Tokenizer(folder, config.context_length, find_adapter(config.name))

    async def _sample(
        self,
        text: str,
        tokens: list[int],
        *,
        n: int = 1,
        seeds: Sequence[int] | None = None,
        stop: str | Sequence[str] = (),
        pieces: bool = False,
        **options: Any,
    ) -> list[Experience]:
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        requests = [
            Request(tokens, Sampling(**options, stop=stops, seed=seeds[i] if seeds else None)) for i in range(n)
        ]
        await self._complete(requests)
        return [
            Experience(
                tokens=torch.tensor(request.tokens, dtype=torch.int32),
                prompt_length=request.prompt_length,
                logprobs=torch.tensor(request.logprobs),
                versions=torch.tensor(request.versions, dtype=torch.int32),
                temperature=request.sampling.temperature or 1.0,
                finish_reason=request.finish_reason,
                prompt_text=text,
                response_text=self._tokenizer.completion_text(request.completion, stops),
                info={"pieces": [self._tokenizer.decode([t], special=True) for t in request.completion]}
                if pieces
                else {},
            )
            for request in requests
        ]
