"""Which prompts of a task file are too long. The tokenizer may be in another process, so it is asked in batches."""

from __future__ import annotations

import json
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tidemill.chat.context import ContextExceeded
from tidemill.chat.options import ChatOptions
from tidemill.core.errors import InputError
from tidemill.core.experience import Message

if TYPE_CHECKING:
    from tidemill.data.task_file import TaskFile
    from tidemill.model.text import Tokenizer

_BATCH_BYTES = 2**20
# Stands for the tokens of a prompt that is too far beyond the context to count them.
_UNCOUNTED = sys.maxsize
_OPTION_COLUMNS = ("tools", "chat_template_kwargs")


class Chat(NamedTuple):
    messages: list[Message]
    options: dict[str, Any]
    """Those of `ChatOptions`."""


class Size(NamedTuple):
    """The size of a prompt, with what the chat template adds."""

    bytes: int
    tokens: int
    """0 if the prompt has too few bytes to exceed the limit, and so was not tokenised."""


Measure = Callable[[Sequence[Chat], int], Awaitable[list[Size | InputError]]]
"""`measure`, with some tokenizer."""
Options = Callable[[int], dict[str, Any]]
"""Gives a row's chat options."""


def measure(tokenizer: Tokenizer, chats: Sequence[Chat], limit: int) -> list[Size | InputError]:
    def size_of(chat: Chat) -> Size | InputError:
        try:
            options = ChatOptions.pop_from(dict(chat.options))
            size = len(tokenizer.chat.renderer(options).prompt(chat.messages).text.encode())
            return Size(size, len(tokenizer.chat.prompt(chat.messages, options).tokens) if size >= limit else 0)
        except ContextExceeded:
            return Size(size, _UNCOUNTED)
        except InputError as error:
            return error

    return [*map(size_of, chats)]


async def length_warnings(
    file: TaskFile, options: Options, measure: Measure, context: int, max_new_tokens: int
) -> list[str]:
    """Count the prompts that don't fit the context, and those that leave a completion less room than it may take."""
    lengths, warnings = await _long_prompts(file, options, measure, context - max_new_tokens), []
    too_long = [index for index, length in lengths.items() if length >= context]
    if too_long:
        first = "far more" if lengths[too_long[0]] == _UNCOUNTED else lengths[too_long[0]]
        count = (
            f"{file.path}: {len(too_long)} of {len(file.rows)} prompts are too long for the context of {context} "
            f"tokens ({file.position(too_long[0])} has {first})."
        )
        if len(too_long) == len(file.rows):
            raise InputError(f"{count} Shorten them, or take a model with a longer context.")
        warnings.append(f"{count} They are not cut, but dropped.")
    if tight := len(lengths) - len(too_long):
        warnings.append(
            f"{file.path}: {tight} of {len(file.rows)} prompts leave less than rollout.max_new_tokens "
            f"({max_new_tokens}) of the context of {context} tokens. Their answers end where the context does."
        )
    return warnings


async def _long_prompts(file: TaskFile, options: Options, measure: Measure, limit: int) -> dict[int, int]:
    """The length of each prompt that has more than `limit` tokens, by row.

    A token is at least a byte, so most rows are ruled out without being tokenised, or even rendered.
    """
    lengths: dict[int, int] = {}
    template_bytes: dict[tuple[str, ...], int] = {}  # what the template adds to each kind of chat
    short_text = 0  # a prompt that is text fits with fewer characters than this
    batch: dict[int, Chat] = {}
    batch_bytes = 0

    async def measure_batch() -> None:
        for (index, chat), size in zip(batch.items(), await measure([*batch.values()], limit), strict=True):
            if isinstance(size, InputError):
                raise InputError(f"{file.place(index)}: {size}")
            kind = _kind(chat)
            template_bytes[kind] = max(template_bytes.get(kind, 0), size.bytes - _bytes(chat))
            if size.tokens > limit:
                lengths[index] = size.tokens
        batch.clear()

    for index, row in enumerate(file.rows):
        is_text = isinstance(prompt := row.get("prompt"), str) and row.keys().isdisjoint(_OPTION_COLUMNS)
        if (is_text and len(prompt or "") < short_text) or not (messages := file.chat(index)):
            continue
        chat = Chat(messages, options(index))
        kind, size = _kind(chat), _bytes(chat)
        if kind in template_bytes and size + template_bytes[kind] < limit:
            continue
        batch[index], batch_bytes = chat, batch_bytes + size
        if kind not in template_bytes or batch_bytes >= _BATCH_BYTES:
            await measure_batch()
            batch_bytes = 0
        if is_text:
            short_text = (limit - template_bytes[kind] - _bytes(chat._replace(messages=messages[:-1]))) // 4
    if batch:
        await measure_batch()
    return lengths


def _kind(chat: Chat) -> tuple[str, ...]:
    variables = chat.options.get("chat_template_kwargs", ())
    return (*(message["role"] for message in chat.messages), *chat.options, *variables)


def _bytes(chat: Chat) -> int:
    """Tools and calls count as twice their JSON, which is more than templates make of them."""
    texts = [each["content"] for each in chat.messages if len(each) == 2 and isinstance(each.get("content"), str)]
    others = [each for each in chat.messages if len(each) != 2 or not isinstance(each.get("content"), str)]
    structured = 2 * len(json.dumps([others, chat.options], default=str)) if others or chat.options else 0
    return structured + sum(len(text.encode()) for text in texts)
