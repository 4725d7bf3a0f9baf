"""A model as one run of a workflow sees it.

It gives each request its seed and the run's sampling options, and remembers what the model has said, so that a
later turn builds on the sampled ids. Cancelling an async call cancels the request in the engine.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tidemill.core.errors import InputError
from tidemill.core.experience import Experience, Message
from tidemill.core.seeds import derive_seed
from tidemill.serving.requests import Call, Requests
from tidemill.serving.router import Preferred

if TYPE_CHECKING:
    from torch import Tensor

Scalar = str | int | float | bool | None


class _Said(NamedTuple):
    messages: list[Message]
    reply: str
    tokens: Tensor
    prompt: str


class ModelWrapper:
    """The options of `chat` and `generate` are `n`, the number of answers, and those of `[rollout]`, which they
    override: `max_new_tokens`, `temperature`, `top_p`, `top_k` and `stop`. `chat` also takes `tools`, in OpenAI's form.
    """

    def __init__(self, model: Any) -> None:
        self._requests = model if isinstance(model, Requests) else Requests(Preferred([model]))
        self._report_state: Callable[[dict[str, Scalar]], None] = lambda state: None
        self._begin({}, None, range(1))

    def _begin(self, options: Mapping[str, Any], seed: int | None, runs: Sequence[int]) -> None:
        """The runner calls this before each use by a workflow."""
        self._options, self._seed, self._runs = options, seed, runs
        self._turn, self._opening = 0, b""
        self._said: list[_Said] = []

    def chat(self, messages: Sequence[Message], **options: Any) -> list[Experience]:
        """Answers to a conversation. Put an answer's `response_text` back unchanged to continue from its ids."""
        asked = copy.deepcopy(list(messages))
        return self._remember(asked, *self._requests.get("chat", [self._chat(asked, options)], self._prefix(asked)))

    async def chat_async(self, messages: Sequence[Message], **options: Any) -> list[Experience]:
        asked = copy.deepcopy(list(messages))
        (answers,) = await self._requests.get_async("chat", [self._chat(asked, options)], self._prefix(asked))
        return self._remember(asked, answers)

    def generate(self, prompts: str | Sequence[str], **options: Any) -> list[Experience]:
        """Continuations of plain text, with no chat template: `n` of each prompt, in order."""
        results = self._requests.get("generate", self._generate(prompts, options), self._prefix(prompts))
        return [experience for answers in results for experience in answers]

    async def generate_async(self, prompts: str | Sequence[str], **options: Any) -> list[Experience]:
        results = await self._requests.get_async("generate", self._generate(prompts, options), self._prefix(prompts))
        return [experience for answers in results for experience in answers]

    def logprobs(self, tokens: Sequence[int] | Tensor, temperature: float = 1.0) -> Tensor:
        """The log-probability of every token but the first."""
        return self._requests.get("logprobs", [(([*map(int, tokens)],), {"temperature": temperature})])[0]

    async def logprobs_async(self, tokens: Sequence[int] | Tensor, temperature: float = 1.0) -> Tensor:
        return (await self._requests.get_async("logprobs", [(([*map(int, tokens)],), {"temperature": temperature})]))[0]

    @property
    def model_version(self) -> int:
        return self._requests.get("get_model_version", [((), {})])[0]

    async def set_workflow_state(self, state: Mapping[str, Scalar]) -> None:
        """Say how far the workflow has come. The scheduler shows it in this runner's state."""
        for key, value in state.items():
            if type(key) is not str or type(value) not in (str, int, float, bool, type(None)):
                raise InputError(
                    f"A workflow's state takes text keys, and text, numbers, booleans or None: not {key!r:.80} with "
                    f"a {type(value).__name__}."
                )
        self._report_state(dict(state))

    async def _demonstration(self, messages: Sequence[Message], reply: Message, **options: Any) -> Experience:
        return (await self._requests.get_async("demonstration", [((list(messages), reply), options)]))[0]

    def _for_run(self, run: int) -> ModelWrapper:
        """For one of this one's runs that goes its own way."""
        own = copy.copy(self)
        own._begin(self._options, self._seed, [run])
        return own

    def _prefix(self, prompt: object) -> bytes:
        """That of the run's first request, which its later turns begin with and the task's other runs share."""
        self._opening = self._opening or hashlib.blake2b(ascii(prompt).encode(), digest_size=8).digest()
        return self._opening

    def _chat(self, messages: list[Message], options: dict[str, Any]) -> Call:
        for said in reversed(self._said):
            turn = len(said.messages)
            reply = messages[turn] if len(messages) > turn else {}
            is_reply = (reply.get("role"), reply.get("content")) == ("assistant", said.reply)
            if is_reply and messages[:turn] == said.messages:
                options["earlier"] = (said.tokens.tolist(), said.prompt, said.reply)
                break
        return (messages,), self._request(options)

    def _generate(self, prompts: str | Sequence[str], options: dict[str, Any]) -> list[Call]:
        return [((text,), self._request(options)) for text in ([prompts] if isinstance(prompts, str) else prompts)]

    def _request(self, options: dict[str, Any]) -> dict[str, Any]:
        request = {**self._options, **options}
        if self._seed is not None:
            # The i-th answer is taken to be the i-th run's, so that how a task is split into pieces changes no seed.
            places = (divmod(index, len(self._runs)) for index in range(request.get("n", 1)))
            request["seeds"] = [derive_seed(self._seed, self._runs[run], self._turn, extra) for extra, run in places]
        self._turn += 1
        return request

    def _remember(self, messages: list[Message], answers: list[Experience]) -> list[Experience]:
        self._said += [
            _Said(messages, each.response_text, each.tokens, each.prompt_text)
            for each in answers
            if each.prompt_text is not None and each.response_text is not None
        ]
        return answers
