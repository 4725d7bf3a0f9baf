"""What every engine has in common as an `InferenceModel`: text goes in, and token-exact experiences come out."""

import asyncio
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from tidemill.chat.codec import Response
from tidemill.chat.messages import calls_of, normalized
from tidemill.chat.options import ChatOptions
from tidemill.chat.streaming.deltas import Delta
from tidemill.chat.turns import EarlierTurn
from tidemill.core.errors import InputError, TaskDropped, quote
from tidemill.core.experience import Experience, Message
from tidemill.engine.request import Request
from tidemill.model.config import ModelConfig
from tidemill.model.source import find_adapter
from tidemill.model.text import Tokenizer
from tidemill.serving.actors.completions import Completions, experience_of
from tidemill.serving.inference_model import InferenceModel


class TextModel(InferenceModel, ABC):
    async def location(self) -> str:
        return f"pid {os.getpid()} on {socket.gethostname()}"

    async def watch(self) -> None:
        """Never returns. The call fails when this process dies, which is how the driver hears of that."""
        await asyncio.Event().wait()

    async def chat(self, messages: list[Message], **options: Any) -> list[Experience]:
        """`earlier`, among the options, is the latest of the model's own replies that `messages` has.

        With `pieces`, a completion's `info` has the text of each token under that name. An `output_format` is enforced.
        """
        return await self._sample(self._for_chat(messages, options))

    async def stream_chat(
        self, messages: list[Message], sent: Sequence[Delta] = (), **options: Any
    ) -> AsyncIterator[list[Delta] | list[Experience]]:
        """As `chat`, which it yields last, after the tokens as they come. It goes on from those that were `sent`."""
        completions = self._for_chat(messages, options)
        async with aclosing(completions.stream(self._complete, sent)) as stream:
            async for deltas in stream:
                yield deltas
        yield completions.experiences()

    async def chat_so_far(self, messages: list[Message], sent: Sequence[Delta], **options: Any) -> list[Experience]:
        """The completions of a `stream_chat` that has been stopped."""
        (completions := self._for_chat(messages, options)).restore(sent)
        return completions.experiences()

    async def generate(self, prompt: str, **options: Any) -> list[Experience]:
        ChatOptions.pop_from(options)
        return await self._sample(
            Completions(self._tokenizer, self._tokenizer.chat.text_prompt(prompt), ChatOptions(), 0, **options)
        )

    async def demonstration(
        self, messages: list[Message], reply: Message, earlier: EarlierTurn | None = None, **options: Any
    ) -> Experience:
        """What `chat` would return had the model given this reply, except that its log-probabilities are 0."""
        return self._demonstrated(messages, reply, ChatOptions.pop_from(options), earlier)

    async def read_reply(self, text: str, position: int, **options: Any) -> Response:
        """Parse text as if the model had written it."""
        return self._tokenizer.chat.read(text, ChatOptions.pop_from(options), position=position)

    async def logprobs(self, tokens: list[int], temperature: float = 1.0) -> Tensor:
        await self.check_size(len(tokens))
        return await self._score(tokens, temperature)

    async def check_size(self, part: str | list[Message] | int, **options: Any) -> None:
        """Refuse a request, as it would be refused, from an excerpt of its prompt or the number of its tokens."""
        if not isinstance(part, int):
            self._tokenizer.chat.check_excerpt(part, ChatOptions.pop_from(options))
        elif not 2 <= part <= self._tokenizer.context_length:
            raise InputError(f"logprobs takes from 2 to {self._tokenizer.context_length} tokens, not {part}.")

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

    def _demonstrated(
        self, messages: list[Message], reply: Message, chat: ChatOptions, earlier: EarlierTurn | None
    ) -> Experience:
        codec, context = self._tokenizer.chat, self._tokenizer.context_length
        prompt, tokens = codec.demonstration(messages, reply, chat, earlier)
        if (length := len(prompt.tokens) + len(tokens)) > context:
            raise TaskDropped(f"With its completion it has {length} tokens, and the context holds {context}.")
        response = codec.response(tokens, chat, prompt.opening, position=len(messages))
        fault = response.call_error or _changed_argument(normalized(reply), response.message)
        if fault and reply.get("tool_calls") and codec.renderer(chat).format:
            raise TaskDropped(f"As the chat template writes its call, that can't be read. {fault}")
        return experience_of(prompt, tokens, response, logprobs=torch.zeros(len(tokens)), finish_reason="end")

    def _for_chat(self, messages: list[Message], options: dict[str, Any]) -> Completions:
        codec, chat, earlier = self._tokenizer.chat, ChatOptions.pop_from(options), options.pop("earlier", None)
        codec.renderer(chat).require_format()
        return Completions(self._tokenizer, codec.prompt(messages, chat, earlier), chat, len(messages), **options)

    async def _sample(self, completions: Completions) -> list[Experience]:
        await self._complete(completions.requests)
        return completions.experiences()


def _changed_argument(given: Message, read: Message) -> str | None:
    """Some templates escape nothing. Only text is compared, since other values get their types from the schema."""
    for meant, call in zip(calls_of(given), calls_of(read), strict=False):
        for key, value in call.arguments.items() if isinstance(meant.arguments, dict) else ():
            if (
                isinstance(value, str)
                and isinstance(text := meant.arguments.get(key), str)
                and text.strip() != value.strip()
            ):
                return f"The argument {quote(key)} would be {quote(value)}."
    return None
