"""One prompt's completions: their requests to the engine, their tokens as they come, and their experiences."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tidemill.chat.codec import Prompt, Response
from tidemill.chat.constraints.output_format import OutputFormat
from tidemill.chat.options import ChatOptions
from tidemill.chat.streaming.deltas import Delta
from tidemill.chat.streaming.reply_stream import ReplyStream
from tidemill.core.errors import RunError
from tidemill.core.experience import Experience
from tidemill.core.process.waiting import cancel
from tidemill.core.warnings import LOOSE_SCHEMA, NO_LLGUIDANCE
from tidemill.engine.constraint import Constraint
from tidemill.engine.request import Request, Sampling
from tidemill.model.text import Tokenizer

# Each message to a runner takes the process's time from the engine, so tokens that come faster travel together.
_STREAM_INTERVAL_S = 0.05


class Completions:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt,
        chat: ChatOptions,
        position: int,
        *,
        n: int = 1,
        seeds: Sequence[int] | None = None,
        stop: str | Sequence[str] = (),
        pieces: bool = False,
        output_format: OutputFormat | None = None,
        **options: Any,
    ) -> None:
        """`position` is the reply's in its chat."""
        self._tokenizer, self._prompt, self._chat, self._position = tokenizer, prompt, chat, position
        self._stop, self._has_pieces = (stop,) if isinstance(stop, str) else tuple(stop), pieces
        self._warnings: dict[str, float] = {}
        self.requests = [
            Request(prompt.tokens, Sampling(**options, stop=self._stop, seed=seeds[i] if seeds else None))
            for i in range(n)
        ]
        if output_format:
            self._constrain(output_format)

    def restore(self, sent: Sequence[Delta]) -> None:
        """Take the tokens that a stream has given out already, perhaps from an engine that has since died."""
        for each in sent:
            self.requests[each.choice].add(each.token, each.logprob, each.version, self._tokenizer)

    async def stream(
        self, complete: Callable[[Sequence[Request]], Awaitable[None]], sent: Sequence[Delta]
    ) -> AsyncGenerator[list[Delta], None]:
        """Have the engine `complete` the requests, and yield their tokens after those that were `sent`."""
        codec, loop, has_grown = self._tokenizer.chat, asyncio.get_running_loop(), asyncio.Event()
        replies = [ReplyStream(codec, self._chat, self._prompt.opening, self._stop) for _ in self.requests]
        counts = [0] * len(replies)

        def new_deltas() -> list[Delta]:
            deltas = []
            for choice, (request, reply) in enumerate(zip(self.requests, replies, strict=True)):
                start, counts[choice] = counts[choice], len(request.versions)  # which the engine appends to last
                for at in range(start, counts[choice]):
                    token = request.tokens[request.prompt_length + at]
                    deltas.append(Delta(choice, token, request.logprobs[at], request.versions[at], reply.add(token)))
            return deltas

        def on_token() -> None:
            if not has_grown.is_set():
                loop.call_soon_threadsafe(has_grown.set)

        self.restore(sent)
        new_deltas()
        for request in self.requests:
            request.on_token = on_token
            if request.versions:  # or it would use the random numbers of its first tokens again
                (request.random,) = request.random.spawn(1)
        sampling = asyncio.ensure_future(complete([each for each in self.requests if not each.finish_reason]))
        sampling.add_done_callback(lambda _: has_grown.set())
        try:
            while not sampling.done():
                await has_grown.wait()
                has_grown.clear()
                if deltas := new_deltas():
                    yield deltas
                await asyncio.wait([sampling], timeout=_STREAM_INTERVAL_S)
            sampling.result()
            if deltas := new_deltas():
                yield deltas
        finally:
            await cancel([sampling])

    def experiences(self) -> list[Experience]:
        """Of the requests that have tokens."""
        experiences = [self.experience(request) for request in self.requests if request.versions]
        experiences[0].metrics |= self._warnings
        if unread := self._tokenizer.chat.renderer(self._chat).unread_variables():
            experiences[0].info["unread_variables"] = unread
        return experiences

    def experience(self, request: Request) -> Experience:
        """A request that is not finished has been stopped by its caller."""
        if request.constraint and request.constraint.error:
            raise RunError(f"A reply has left the format that was demanded of it: {request.constraint.error}")
        tokenizer, tokens, is_cut = self._tokenizer, request.completion, request.finish_reason in ("length", None)
        response = tokenizer.chat.response(
            tokens, self._chat, self._prompt.opening, stop=self._stop, is_cut=is_cut, position=self._position
        )
        experience = experience_of(
            self._prompt,
            tokens,
            response,
            logprobs=torch.tensor(request.logprobs),
            versions=torch.tensor(request.versions, dtype=torch.int32),
            temperature=request.sampling.temperature or 1.0,
            finish_reason=request.finish_reason or "stop",
            _allowed=request.constraint.masks if request.constraint else (),
        )
        if request.finish_reason == "stop":
            experience.info["stop_string"] = request.stop_string(tokenizer)
        if self._has_pieces:
            experience.info["pieces"] = [tokenizer.decode([token], special=True) for token in tokens]
        return experience

    def _constrain(self, wanted: OutputFormat) -> None:
        if not (compiler := self._tokenizer.constraints):
            self._warnings[NO_LLGUIDANCE] = 0.0
            return
        grammar, matcher, is_whole = compiler.compile(wanted, self._chat, self._prompt)
        self._chat = replace(self._chat, is_constrained=True)
        self._warnings |= {} if is_whole else {LOOSE_SCHEMA: 0.0}
        for request in self.requests:
            request.constraint = Constraint(grammar, matcher.deep_copy())


def experience_of(prompt: Prompt, tokens: list[int], response: Response, **fields: Any) -> Experience:
    """`SampledTurns` takes the prompt's fields out of `info` again."""
    info = {"call_error": response.call_error, "opening": prompt.opening, "is_continued": prompt.is_continued}
    info["rendered"] = prompt.rendered if prompt.rendered != prompt.text else None
    return Experience(
        tokens=torch.tensor(prompt.tokens + tokens, dtype=torch.int32),
        prompt_length=len(prompt.tokens),
        prompt_text=prompt.text,
        response_text=response.text,
        message=response.message,
        info={name: value for name, value in info.items() if value},
        **fields,
    )
