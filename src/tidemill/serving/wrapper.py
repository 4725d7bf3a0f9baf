"""A model as one call of a workflow sees it.

It gives each request its seed and the task's sampling options, and remembers the model's replies, so that a later
turn builds on the sampled ids. Cancelling an async call cancels the request in the engine.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tidemill.core.errors import InputError
from tidemill.core.experience import Experience, Message
from tidemill.core.seeds import derive_seed
from tidemill.serving.router import Arguments, FailoverRouter, Requests

if TYPE_CHECKING:
    from torch import Tensor

Scalar = str | int | float | bool | None


class _PastTurn(NamedTuple):
    messages: list[Message]
    reply: str
    tokens: Tensor
    prompt: str


class ModelWrapper:
    """The options of `chat` and `generate` are `n`, the number of completions, and those of `[rollout]`, which they
    override: `max_new_tokens`, `temperature`, `top_p`, `top_k` and `stop`. `chat` also takes `tools`, in OpenAI's form.
    """

    def __init__(self, model: Any) -> None:
        self._requests = model if isinstance(model, Requests) else Requests(FailoverRouter([model]))
        self._report_state: Callable[[dict[str, Scalar]], None] = lambda state: None
        self._begin({}, None, range(1))

    def _begin(self, options: Mapping[str, Any], seed: int | None, rollouts: Sequence[int]) -> None:
        """The runner calls this before each use by a workflow."""
        self._options, self._seed, self._rollouts = options, seed, rollouts
        self._turn, self._prefix_hash = 0, b""
        self._history: list[_PastTurn] = []

    def chat(self, messages: Sequence[Message], **options: Any) -> list[Experience]:
        """Completions of a conversation. Put a completion's `response_text` back unchanged to continue from its ids."""
        asked = copy.deepcopy(list(messages))
        return self._remember(asked, *self._requests.get("chat", [self._chat(asked, options)], self._prefix(asked)))

    async def chat_async(self, messages: Sequence[Message], **options: Any) -> list[Experience]:
        asked = copy.deepcopy(list(messages))
        (completions,) = await self._requests.get_async("chat", [self._chat(asked, options)], self._prefix(asked))
        return self._remember(asked, completions)

    def generate(self, prompts: str | Sequence[str], **options: Any) -> list[Experience]:
        """Continuations of plain text, with no chat template: `n` of each prompt, in order."""
        results = self._requests.get("generate", self._generate(prompts, options), self._prefix(prompts))
        return [experience for completions in results for experience in completions]

    async def generate_async(self, prompts: str | Sequence[str], **options: Any) -> list[Experience]:
        results = await self._requests.get_async("generate", self._generate(prompts, options), self._prefix(prompts))
        return [experience for completions in results for experience in completions]

    def logprobs(self, tokens: Sequence[int] | Tensor, temperature: float = 1.0) -> Tensor:
        """The log-probability of every token but the first."""
        return self._requests.get("logprobs", [(([*map(int, tokens)],), {"temperature": temperature})])[0]

    async def logprobs_async(self, tokens: Sequence[int] | Tensor, temperature: float = 1.0) -> Tensor:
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

    async def _demonstration(self, messages: Sequence[Message], reply: Message, **options: Any) -> Experience:
        return (await self._requests.get_async("demonstration", [((list(messages), reply), options)]))[0]

    def _for_rollout(self, rollout: int) -> ModelWrapper:
        """A wrapper for just one of this one's rollouts, with its own turn count and history."""
        own = copy.copy(self)
        own._begin(self._options, self._seed, [rollout])
        return own

    def _prefix(self, prompt: object) -> bytes:
        """A hash of the rollout's first prompt, which its later turns begin with and the rest of its group shares."""
        self._prefix_hash = self._prefix_hash or hashlib.blake2b(ascii(prompt).encode(), digest_size=8).digest()
        return self._prefix_hash

    def _chat(self, messages: list[Message], options: dict[str, Any]) -> Arguments:
        for past in reversed(self._history):
            turn = len(past.messages)
            reply = messages[turn] if len(messages) > turn else {}
            is_reply = (reply.get("role"), reply.get("content")) == ("assistant", past.reply)
            if is_reply and messages[:turn] == past.messages:
                options["earlier"] = (past.tokens.tolist(), past.prompt, past.reply)
                break
        return (messages,), self._request(options)

    def _generate(self, prompts: str | Sequence[str], options: dict[str, Any]) -> list[Arguments]:
        return [((text,), self._request(options)) for text in ([prompts] if isinstance(prompts, str) else prompts)]

    def _request(self, options: dict[str, Any]) -> dict[str, Any]:
        request = {**self._options, **options}
        if self._seed is not None:
            # The i-th completion is taken to be the i-th rollout's, so that how a task is split changes no seed.
            places = (divmod(index, len(self._rollouts)) for index in range(request.get("n", 1)))
            request["seeds"] = [derive_seed(self._seed, self._rollouts[i], self._turn, extra) for extra, i in places]
        self._turn += 1
        return request

    def _remember(self, messages: list[Message], completions: list[Experience]) -> list[Experience]:
        self._history += [
            _PastTurn(messages, each.response_text, each.tokens, each.prompt_text)
            for each in completions
            if each.prompt_text is not None and each.response_text is not None
        ]
        return completions
