"""One rollout's turns with the policy, within its limits. Conversations and agents both sample through this."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Literal

from tidemill.core.errors import InputError, TaskDropped
from tidemill.core.experience import Experience, Message

if TYPE_CHECKING:
    from tidemill.serving.wrapper import Listener, ModelWrapper

Ending = Literal["done", "turns", "tokens", "context", "time", "error"]

_RECORDED_MESSAGES = 1000
_RECORDED_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class EpisodeLimits:
    turns: int
    tokens_per_turn: int
    tokens: int | None = None
    """The most sampled tokens, over all turns."""


class LimitReached(Exception):
    """The episode has reached a limit, which its `ending` names."""


def recorded_observation(messages: list[Message]) -> list[Message]:
    """The start of a final observation, which no context bounds."""
    kept: list[Message] = []
    left = _RECORDED_CHARACTERS
    for message in messages[:_RECORDED_MESSAGES]:
        if left <= 0:
            break
        length = len(str(content := message.get("content")))
        kept.append(message | {"content": content[:left]} if isinstance(content, str) and length > left else message)
        left -= length
    return kept


class Episode:
    def __init__(self, model: "ModelWrapper", limits: EpisodeLimits) -> None:
        self._model, self._limits = model, limits
        self.turns: list[Experience] = []
        self.turn = 0
        """The next turn's number. Turns that were replayed count."""
        self.ending: Ending | None = None
        """The limit that has refused the latest turn or cut it short, if one has."""
        self.on_refusal: Callable[[], object] = lambda: None
        """Called, on any thread, when a turn is refused because none or no tokens are left."""
        self._tokens = 0

    @property
    def sampling(self) -> dict[str, Any]:
        """The options that the run gives every request."""
        return self._model._options

    async def ask(
        self,
        messages: list[Message],
        max_new_tokens: int | None = None,
        listener: "Listener | None" = None,
        **options: Any,
    ) -> list[Experience]:
        """Raises `TaskDropped` if not even the first prompt fits the context."""
        limits, latest = self._limits, self.turns[-1].info if self.turns else {}
        observed = takewhile(lambda message: message.get("role") != "assistant", reversed(messages))
        if 0 < len(observation := [*observed][::-1]) < len(messages):  # it is final unless this turn is played
            latest["final_observation"] = recorded_observation(observation)
        left = limits.tokens_per_turn if limits.tokens is None else limits.tokens - self._tokens
        self.ending = "turns" if self.turn >= limits.turns else "tokens" if left <= 0 else None
        if self.ending:
            self.on_refusal()
            raise LimitReached(f"The episode has used up its {self.ending}.")
        number, self.turn = self.turn, self.turn + 1
        usual = min(limits.tokens_per_turn, max_new_tokens or limits.tokens_per_turn)
        chat = partial(self._model._stream, listener=listener) if listener else self._model.chat_async
        try:
            completions = await chat(messages, max_new_tokens=min(left, usual), **options)
        except (asyncio.CancelledError, InputError):
            self.turn -= 1
            raise
        except TaskDropped as error:
            if not self.turns:
                raise
            self.ending = "context"
            raise LimitReached(f"The episode has filled the context: {error}.") from None
        latest.pop("final_observation", None)
        for completion in completions:
            completion.eid.step = number
            self._tokens += (length := len(completion.tokens) - completion.prompt_length)
            if completion.finish_reason == "length" and length < usual:
                self.ending = "tokens" if length == left else "context"
        self.turns += completions
        return completions

    async def demonstrate(self, messages: list[Message], reply: str, **options: Any) -> Experience:
        """Record a turn that the model is to learn as if it had been its own."""
        said = {"role": "assistant", "content": reply}
        self.turns.append(turn := await self._model._demonstration(messages, said, **options))
        turn.eid.step, self.turn = self.turn, self.turn + 1
        return turn

    async def replay(self, messages: list[Message], reply: str, **options: Any) -> tuple[Message, str | None]:
        """Count a turn that is not learnt. Returns the reply's message, and why a call in it can't be used."""
        self.turn += 1
        return (await self._model._read_reply(reply, len(messages), **options))[1:]
