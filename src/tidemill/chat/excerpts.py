"""Parts of a huge prompt, to ask a model's process whether it can fit before all of it is sent there.

A prompt has no fewer tokens than its excerpt. So an excerpt keeps a chat's form, and has none of what its replies say:
a template may leave that out of the whole.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tidemill.chat.messages import normalized
from tidemill.core.experience import Message

_FIRST_CHARACTERS = 2**18
_GROWTH = 4
# A template takes far longer over a message than over a character, and some look at all the others for each.
_CHARACTERS_PER_MESSAGE = 2**10


def excerpts(prompt: str | Sequence[Message]) -> Iterator[str | list[Message]]:
    """Ever longer ones, up to a quarter of the prompt. A prompt of a usual size has none."""
    whole, size = _size(prompt), _FIRST_CHARACTERS
    with contextlib.suppress(ValueError):  # a malformed message, which rendering reports
        while _GROWTH * size <= whole:
            yield _cut(prompt, size) if isinstance(prompt, str) else _of_chat(prompt, size)
            size *= _GROWTH


def _size(prompt: Any) -> int:
    if not isinstance(prompt, list | tuple):
        return len(prompt) if isinstance(prompt, str) else 0
    contents = (each.get("content") for each in prompt if isinstance(each, dict))
    return max(_CHARACTERS_PER_MESSAGE * len(prompt), sum(len(str(each)) for each in contents))


def _of_chat(chat: Sequence[Message], size: int) -> list[Message]:
    """The latest messages, led up to by the chat's first, without their text, until one has the same role."""
    latest = [*map(normalized, chat[-(size // _CHARACTERS_PER_MESSAGE) :])]
    first: list[Message] = []
    for message in map(normalized, chat):
        if message["role"] == latest[0]["role"]:
            break
        first.append(_emptied(message))
    for index, message in reversed([*enumerate(latest)]):
        if message["role"] == "assistant" or size <= 0:
            latest[index] = _emptied(message)
        else:
            latest[index] = message | {"content": _cut(message["content"], size)}
            size -= len(message["content"])
    return first + latest


def _emptied(message: Message) -> Message:
    kept = {key: message[key] for key in ("role", "name", "tool_call_id") if key in message} | {"content": "."}
    calls = [each | {"function": each["function"] | {"arguments": {}}} for each in message.get("tool_calls", ())]
    return kept | {"tool_calls": calls} if calls else kept


def _cut(text: str, size: int) -> str:
    """It keeps both ends, which templates look at."""
    return text if len(text) <= size else text[: size // 2] + text[len(text) - size // 2 :]
