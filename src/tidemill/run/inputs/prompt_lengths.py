"""Which prompts of a task file are too long. The tokenizer may be in another process, so it is asked in batches."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tidemill.core.errors import InputError
from tidemill.core.experience import Message

if TYPE_CHECKING:
    from tidemill.data.task_file import TaskFile
    from tidemill.model.text import Tokenizer

_BATCH_BYTES = 2**20


class Size(NamedTuple):
    """The size of a prompt, with what the chat template adds."""

    bytes: int
    tokens: int
    """0 if the prompt has too few bytes to exceed the limit, and so was not tokenised."""


Measure = Callable[[Sequence[list[Message]], int], Awaitable[list[Size | InputError]]]
"""`measure`, with some tokenizer."""


def measure(tokenizer: Tokenizer, chats: Sequence[list[Message]], limit: int) -> list[Size | InputError]:
    def size_of(chat: list[Message]) -> Size | InputError:
        try:
            text = tokenizer.render(chat)
        except InputError as error:
            return error
        return Size(size := len(text.encode()), len(tokenizer.encode_chat(text)) if size >= limit else 0)

    return [*map(size_of, chats)]


async def length_warnings(file: TaskFile, measure: Measure, context: int, max_new_tokens: int) -> list[str]:
    """Count the prompts that don't fit the context, and those that leave a completion less room than it may take."""
    lengths, warnings = await _long_prompts(file, measure, context - max_new_tokens), []
    too_long = [index for index, length in lengths.items() if length >= context]
    if too_long:
        count = (
            f"{file.path}: {len(too_long)} of {len(file.rows)} prompts are too long for the context of {context} "
            f"tokens ({file.position(too_long[0])} has {lengths[too_long[0]]})."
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


async def _long_prompts(file: TaskFile, measure: Measure, limit: int) -> dict[int, int]:
    """The length of each prompt that has more than `limit` tokens, by row.

    A token is at least a byte, so most rows are ruled out without being tokenised, or even rendered.
    """
    lengths: dict[int, int] = {}
    template_bytes: dict[tuple[str, ...], int] = {}  # what the template adds to each sequence of roles
    short_text = 0  # a prompt that is text fits with fewer characters than this
    batch: dict[int, list[Message]] = {}
    batch_bytes = 0

    async def measure_batch() -> None:
        for (index, chat), size in zip(batch.items(), await measure([*batch.values()], limit), strict=True):
            if isinstance(size, InputError):
                raise InputError(f"{file.place(index)}: {size}")
            roles = _roles(chat)
            template_bytes[roles] = max(template_bytes.get(roles, 0), size.bytes - _bytes(chat))
            if size.tokens > limit:
                lengths[index] = size.tokens
        batch.clear()

    for index, row in enumerate(file.rows):
        is_text = isinstance(prompt := row.get("prompt"), str)
        if (is_text and len(prompt or "") < short_text) or not (chat := file.chat(index)):
            continue
        roles, size = _roles(chat), _bytes(chat)
        if roles in template_bytes and size + template_bytes[roles] < limit:
            continue
        batch[index], batch_bytes = chat, batch_bytes + size
        if roles not in template_bytes or batch_bytes >= _BATCH_BYTES:
            await measure_batch()
            batch_bytes = 0
        if is_text:
            short_text = (limit - template_bytes[roles] - _bytes(chat[:-1])) // 4
    if batch:
        await measure_batch()
    return lengths


def _roles(chat: list[Message]) -> tuple[str, ...]:
    return tuple(message["role"] for message in chat)


def _bytes(chat: list[Message]) -> int:
    return sum(len(message["content"].encode()) for message in chat)
