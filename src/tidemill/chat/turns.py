"""A rollout's replies, to know them again when they come back in a later chat, so that it can build on their ids."""

from __future__ import annotations

import contextlib
import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tidemill.chat.messages import DEMONSTRATED, SAMPLED, calls_of, normalized, split_thinking
from tidemill.core.experience import Experience, Message

if TYPE_CHECKING:
    from torch import Tensor


class EarlierTurn(NamedTuple):
    """The latest reply that a chat has, with the fields of its `Prompt`."""

    position: int
    tokens: list[int]
    prompt: str
    rendered: str
    opening: str
    response: str


class _Turn(NamedTuple):
    before: list[Message]
    started: Message | None
    """The start of the reply, if the chat ended in that."""
    tokens: Tensor
    prompt: str
    rendered: str
    opening: str
    response: str
    message: Message
    given: Message | None


class SampledTurns:
    def __init__(self, *, restores_reasoning: bool = False) -> None:
        """With `restores_reasoning`, a reply is known without its reasoning too, which most clients don't send back."""
        self._restores_reasoning = restores_reasoning
        self._by_position: dict[int, list[_Turn]] = defaultdict(list)

    def restore(self, messages: Sequence[Message]) -> tuple[list[Message], EarlierTurn | None]:
        """The chat with each known reply's whole text under `SAMPLED`, and the latest of those replies."""
        chat: list[Message] = []
        latest = None
        for message in messages:
            if turn := self._find(chat, message):
                # The very same objects, which compare at once.
                known = {SAMPLED: turn.opening + turn.response, DEMONSTRATED: bool(turn.given)}
                latest, chat = turn, [*turn.before, message | known]
            else:
                chat.append(message)
        return chat, latest and EarlierTurn(len(latest.before), latest.tokens.tolist(), *latest[3:7])

    def add(self, chat: list[Message], completion: Experience, given: Message | None = None) -> None:
        """`chat` is the restored one that the completion answers. A demonstration comes back as it was `given`."""
        if completion.prompt_text is None or completion.response_text is None or completion.message is None:
            return
        rendered, opening = completion.info.pop("rendered", completion.prompt_text), completion.info.pop("opening", "")
        started = chat[-1] if completion.info.pop("is_continued", False) else None
        before, message = chat[:-1] if started else chat, copy.deepcopy(completion.message)
        texts = (completion.prompt_text, rendered, opening, completion.response_text)
        self._by_position[len(before)].append(_Turn(before, started, completion.tokens, *texts, message, given))

    def message_of(self, response: str) -> Message | None:
        """The parts of the reply that has this text."""
        turns = (turn for each in reversed(self._by_position.values()) for turn in reversed(each))
        return next((turn.message for turn in turns if turn.response.strip() == response.strip()), None)

    def _find(self, chat: list[Message], message: Message) -> _Turn | None:
        with contextlib.suppress(ValueError):  # rendering reports it
            if (reply := normalized(message))["role"] == "assistant":
                for turn in reversed(self._by_position.get(len(chat), [])):
                    start = normalized(turn.started)["content"] if turn.started else ""
                    if self._is_reply(reply, turn, start) and chat == turn.before:
                        return turn
                for turn in reversed(self._by_position.get(len(chat) - 1, [])):
                    if turn.started and self._is_reply(reply, turn, "") and chat == [*turn.before, turn.started]:
                        return turn
        return None

    def _is_reply(self, reply: Message, turn: _Turn, start: str) -> bool:
        if turn.given and not start and reply == normalized(turn.given):
            return True
        content, reasoning = reply["content"].strip(), reply.get("reasoning_content", "").strip()
        if content == (start + turn.response).strip() and not (reasoning or calls_of(reply)):
            return True
        own = turn.message
        if not reasoning:  # some clients send it back within the content
            reasoning, content = split_thinking(content)
        has_reasoning = reasoning == own["reasoning_content"] or (self._restores_reasoning and not reasoning)
        return has_reasoning and content == (start + own["content"]).strip() and calls_of(reply) == calls_of(own)
