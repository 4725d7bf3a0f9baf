"""What every engine has in common as an `InferenceModel`: text in, exact experiences out.

Ray imports an actor's module in every process that holds its handle, and neither the driver nor the runners
import transformers. So this module and those of its subclasses import the model's code only where it is used.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tidemill.core.errors import InputError, TaskDropped
from tidemill.core.experience import Experience, Message
from tidemill.model.config import ModelConfig
from tidemill.serving.inference_model import InferenceModel

if TYPE_CHECKING:
    from torch import Tensor

    from tidemill.engine.request import Request


class TextModel(InferenceModel, ABC):
    async def place(self) -> str:
        return f"pid {os.getpid()} on {socket.gethostname()}"

    async def linger(self) -> None:
        """Never returns, so the caller hears of this process's death."""
        await asyncio.Event().wait()

    async def chat(self, messages: list[Message], **options: Any) -> list[Experience]:
        """`earlier`, among the options, is the ids, prompt and answer of a turn that `messages` continues.

        With `pieces`, an answer's `info` has the text of each token under that name.
        """
        text, earlier = self._tokenizer.render(messages, options.pop("tools", None) or ()), options.pop("earlier", None)
        tokens = self._tokenizer.extend(earlier[0], earlier[1], earlier[2], text) if earlier else None
        return await self._answer(text, tokens or self._tokenizer.encode_chat(text), **options)

    async def generate(self, prompt: str, **options: Any) -> list[Experience]:
        return await self._answer(prompt, self._tokenizer.encode_text(prompt), **options)

    async def demonstration(self, messages: list[Message], reply: Message, tools: Sequence[Any] = ()) -> Experience:
        """What `chat` would return had the model given this reply, but for its log-probabilities, which are 0."""
        import torch

        text, context = self._tokenizer.render(messages, tools), self._tokenizer.context_length
        prompt, answer = self._tokenizer.encode_chat(text), self._tokenizer.encode_reply(messages, reply, tools)
        if (length := len(prompt) + len(answer)) > context:
            raise TaskDropped(f"With its completion it has {length} tokens, and the context holds {context}.")
        return Experience(
            tokens=torch.tensor(prompt + answer, dtype=torch.int32),
            prompt_length=len(prompt),
            logprobs=torch.zeros(len(answer)),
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
        """Finish them all. If this fails or is cancelled, none of them goes on."""

    @abstractmethod
    async def _score(self, tokens: list[int], temperature: float) -> Tensor: ...

    def _read_description(self, folder: Path, config: ModelConfig) -> None:
        import torch
        import transformers

        from tidemill.model.text import Tokenizer

        transformers.logging.disable_progress_bar()
        if config.threads:
            torch.set_num_threads(config.threads)
        self._folder, self._config = folder, config
        if not hasattr(self, "_tokenizer"):  # a large one takes a second
            self._tokenizer: Tokenizer = Tokenizer(folder, config.context_length)

    async def _answer(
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
        import torch

        from tidemill.engine.request import Request, Sampling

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
                response_text=self._tokenizer.answer_text(request.answer, stops),
                info={"pieces": [self._tokenizer.decode([t], special=True) for t in request.answer]} if pieces else {},
            )
            for request in requests
        ]


@contextlib.contextmanager
def unpacked(description: Mapping[str, bytes]) -> Iterator[Path]:
    """A folder with these files, for a node that lacks the model's."""
    with tempfile.TemporaryDirectory(prefix="tidemill-") as scratch:
        for name, data in description.items():
            Path(scratch, name).write_bytes(data)
        yield Path(scratch)
