"""A model as one call of a workflow sees it.

It gives each request its seed and the task's sampling options, and remembers the model's replies, so that a later
turn builds on the sampled ids. Cancelling an async call cancels the request in the engine.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

from tidemill.chat.excerpts import excerpts
from tidemill.chat.streaming.deltas import Delta
from tidemill.chat.turns import EarlierTurn, SampledTurns
from tidemill.core.errors import InputError
from tidemill.core.experience import Experience, Message
from tidemill.core.process.waiting import unless_set
from tidemill.core.seeds import derive_seed
from tidemill.core.warnings import ignored_fields
from tidemill.serving.router import Arguments, FailoverRouter, Requests

if TYPE_CHECKING:
    from torch import Tensor

Scalar = str | int | float | bool | None

# Of more tokens than this, the number is sent first.
_MANY_TOKENS = 2**18


class Listener(NamedTuple):
    """Whoever takes a reply while it is sampled."""

    receive: Callable[[list[Delta]], None]
    has_left: asyncio.Event


class ModelWrapper:
    """The options of `chat` and `generate` are `n`, the number of completions, and those of `[rollout]`, which they
    override: `max_new_tokens`, `temperature`, `top_p`, `top_k` and `stop`. `chat` also takes `tools`, in OpenAI's form,
    `chat_template_kwargs` and `continue_final_message`.
    """

    def __init__(self, model: Any) -> None:
        self._requests = model if isinstance(model, Requests) else Requests(FailoverRouter([model]))
        self._report_state: Callable[[dict[str, Scalar]], None] = lambda state: None
        self._begin({}, None, range(1))

    def _begin(self, options: Mapping[str, Any], seed: int | None, rollouts: Sequence[int]) -> None:
        """The runner calls this before each use by a workflow."""
        self._options, self._seed, self._rollouts = dict(options), seed, rollouts
        self._turn, self._prefix_hash = 0, b""
        self._turns = SampledTurns()
        self._sampled: list[tuple[int, Experience]] = []
        """Each completion with its rollout, to show what was said if the call fails."""

    def chat(self, messages: Sequence[Message], **options: Any) -> list[Experience]:
        """Completions of a conversation. Put back a completion's `message` or `response_text` to go on from its ids."""
        self._check_size(excerpts(messages), request := self._request(options))
        chat, request = self._restore(messages, request)
        results = self._requests.get("chat", [((chat,), request)], self._prefix(chat))
        return self._remember(chat, results, request.get("earlier"))

    async def chat_async(self, messages: Sequence[Message], **options: Any) -> list[Experience]:
        await self._check_size_async(excerpts(messages), request := self._request(options))
        chat, request = self._restore(messages, request)
        results = await self._requests.get_async("chat", [((chat,), request)], self._prefix(chat))
        return self._remember(chat, results, request.get("earlier"))

    def generate(self, prompts: str | Sequence[str], **options: Any) -> list[Experience]:
        """Continuations of plain text, with no chat template: `n` of each prompt, in order."""
        calls = self._generate(prompts, options)
        self._check_size((part for (text,), _ in calls for part in excerpts(text)), {})
        return self._remember([], self._requests.get("generate", calls, self._prefix(prompts)))

    async def generate_async(self, prompts: str | Sequence[str], **options: Any) -> list[Experience]:
        calls = self._generate(prompts, options)
        await self._check_size_async((part for (text,), _ in calls for part in excerpts(text)), {})
        return self._remember([], await self._requests.get_async("generate", calls, self._prefix(prompts)))

    def logprobs(self, tokens: Sequence[int] | Tensor, temperature: float = 1.0) -> Tensor:
        """The log-probability of every token but the first."""
        self._check_size([len(tokens)] if len(tokens) > _MANY_TOKENS else [], {})
        return self._requests.get("logprobs", [(([*map(int, tokens)],), {"temperature": temperature})])[0]

    async def logprobs_async(self, tokens: Sequence[int] | Tensor, temperature: float = 1.0) -> Tensor:
        await self._check_size_async([len(tokens)] if len(tokens) > _MANY_TOKENS else [], {})
        return (await self._requests.get_async("logprobs", [(([*map(int, tokens)],), {"temperature": temperature})]))[0]

    @property
    def model_version(self) -> int:
        return self._requests.get("get_model_version", [((), {})])[0]

    async def set_workflow_state(self, state: Mapping[str, Scalar]) -> None:
        """Report how far the workflow has come. The scheduler shows it in this runner's state."""
        for key, value in state.items():
            if type(key) is not str or type(value) not in (str, int, float, bool, type(None)):
                raise InputError(
                    f"A workflow's state takes text keys, and text, numbers, booleans or None: not {key!r:.80} with "
                    f"a {type(value).__name__}."
                )
        self._report_state(dict(state))

    async def _stream(self, messages: Sequence[Message], listener: Listener, **options: Any) -> list[Experience]:
        """As `chat_async`. If the listener leaves, the completions end with what it has got, or are cancelled."""

        def receive(part: list[Any]) -> None:
            if isinstance(part[0], Experience):
                results.append(part)
            else:
                sent.extend(part)
                listener.receive(part)

        await self._check_size_async(excerpts(messages), request := self._request(options))
        chat, request = self._restore(messages, request)
        sent, results = list[Delta](), list[list[Experience]]()
        call, prefix = ((chat, sent), request), self._prefix(chat)
        await unless_set(self._requests.stream("stream_chat", call, prefix, receive), listener.has_left)
        if not (results or sent):
            raise asyncio.CancelledError
        results = results or await self._requests.get_async("chat_so_far", [call], prefix)
        return self._remember(chat, results, request.get("earlier"))

    async def _demonstration(self, messages: Sequence[Message], reply: Message, **options: Any) -> Experience:
        await self._check_size_async(excerpts(messages), request := self._options | options)
        chat, request = self._restore(messages, request)
        (turn,) = await self._requests.get_async("demonstration", [((chat, reply), request)])
        self._turns.add(chat, turn, given=reply)
        turn._added_messages = _added(chat, request.get("earlier"))
        return turn

    async def _read_reply(self, text: str, position: int, **options: Any) -> tuple[str, Message, str | None]:
        """The text, its message, and why a call in it can't be used."""
        return (await self._requests.get_async("read_reply", [((text, position), self._options | options)]))[0]

    def _for_rollout(self, rollout: int) -> ModelWrapper:
        """A wrapper for just one episode of this one's, with its own turn count and history."""
        own = copy.copy(self)
        own._begin(self._options, self._seed, [rollout])
        own._turns, own._sampled = SampledTurns(restores_reasoning=True), self._sampled
        return own

    def _check_size(self, parts: Iterable[object], options: dict[str, Any]) -> None:
        """Have the model refuse a huge request by its `parts`, before it is copied and sent."""
        with contextlib.suppress(AttributeError):  # an API, or a model of the user's own, can't tell
            for part in parts:
                self._requests.get("check_size", [((part,), options)])

    async def _check_size_async(self, parts: Iterable[object], options: dict[str, Any]) -> None:
        with contextlib.suppress(AttributeError):
            for part in parts:
                await self._requests.get_async("check_size", [((part,), options)])

    def _prefix(self, prompt: object) -> bytes:
        """A hash of the rollout's first prompt, which its later turns begin with and the rest of its group shares."""
        self._prefix_hash = self._prefix_hash or hashlib.blake2b(ascii(prompt).encode(), digest_size=8).digest()
        return self._prefix_hash

    def _restore(self, messages: Sequence[Message], request: dict[str, Any]) -> tuple[list[Message], dict[str, Any]]:
        chat, earlier = self._turns.restore(copy.deepcopy(list(messages)))
        return chat, request | {"earlier": earlier} if earlier else request

    def _generate(self, prompts: str | Sequence[str], options: dict[str, Any]) -> list[Arguments]:
        return [((text,), self._request(options)) for text in ([prompts] if isinstance(prompts, str) else prompts)]

    def _request(self, options: dict[str, Any]) -> dict[str, Any]:
        request = self._options | options
        if "chat_template_kwargs" in self._options:
            request["chat_template_kwargs"] = self._options["chat_template_kwargs"] | (
                request["chat_template_kwargs"] or {}
            )
        if self._seed is not None:
            # The i-th completion is taken to be the i-th rollout's, so that how a task is split changes no seed.
            places = (divmod(index, len(self._rollouts)) for index in range(request.get("n", 1)))
            request["seeds"] = [derive_seed(self._seed, self._rollouts[i], self._turn, extra) for extra, i in places]
        self._turn += 1
        return request

    def _remember(
        self, chat: list[Message], results: list[list[Experience]], earlier: EarlierTurn | None = None
    ) -> list[Experience]:
        completions = [each for result in results for each in result]
        for rollout, each in zip(cycle(self._rollouts), completions):
            self._turns.add(chat, each)
            each._added_messages = _added(chat, earlier) if chat else None
            self._sampled.append((rollout, copy.copy(each)))
            # The task's own were named before the run.
            unread = {*each.info.pop("unread_variables", ())}.difference(self._options.get("chat_template_kwargs", ()))
            each.metrics |= ignored_fields(unread)
        return completions


def _added(chat: list[Message], earlier: EarlierTurn | None) -> list[Message]:
    """The messages after the model's latest reply."""
    return chat[earlier.position + 1 :] if earlier else chat
