"""What a conversation asks of an environment, whichever interface that has."""

import json
import reprlib
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from tidemill.chat.messages import normalized
from tidemill.core.errors import InputError
from tidemill.core.experience import Message
from tidemill.core.text_files import encodable
from tidemill.workflows.tools.toolbox import Tool, Toolbox

_LONGEST_INFO_VALUE = 10_000


class StepResult(NamedTuple):
    messages: list[Message]
    """The observation. If the episode is over, it is only recorded."""
    reward: float
    is_done: bool
    is_truncated: bool
    info: Mapping[Any, Any]

    def metrics(self) -> dict[str, float]:
        return {str(name): float(value) for name, value in self.info.items() if isinstance(value, Real)}

    def recorded_info(self) -> dict[str, Any]:
        """A copy, in JSON's types."""
        return {str(name): _as_recorded(value) for name, value in self.info.items()}


class Environment:
    """One episode's. This class itself stands for having none: the prompt is asked, and any reply is the answer."""

    async def prepare(self) -> None:
        """Wait for what the episode needs. This takes none of its time, and `close` follows unless it raises."""

    async def reset(self, before: list[Message], row: Mapping[str, Any], seed: int | None) -> list[Message]:
        """Returns the chat to start with. `before` is `data.messages`, and the row's prompt if it has one."""
        return opening(before, [])

    async def toolbox(self, others: list[Tool]) -> Toolbox:
        """The config's tools, and then its own."""
        return Toolbox(others)

    async def step(self, action: str, message: Message) -> StepResult | None:
        """Take a reply that calls no tool. Returns None if that is the final answer."""
        return None

    def step_of_call(self) -> StepResult | None:
        """The step that the call of a tool has just made, if it has made one."""
        return None

    async def close(self) -> None:
        """The episode is over, however it has ended."""


def opening(before: list[Message], observed: list[Message]) -> list[Message]:
    """A prompt and the first observation become one message, since many templates refuse two of the user's in a row."""
    chat = [*before, *map(encodable_message, observed)]
    if before and observed and before[-1]["role"] == observed[0]["role"] == "user":
        first, second = map(normalized, chat[len(before) - 1 : len(before) + 1])
        chat[len(before) - 1 : len(before) + 1] = [first | {"content": f"{first['content']}\n\n{second['content']}"}]
    if not chat:
        raise InputError("There is nothing to ask: the row has no prompt, and reset has returned no observation.")
    return chat


def encodable_message(message: Message) -> Message:
    if message["content"].isascii():  # which takes no time, and no copy
        return message
    content = encodable(message["content"])
    return message if content == message["content"] else message | {"content": content}


def _as_recorded(value: Any) -> Any:
    """What JSON can't hold becomes text, and so does the start of what is long."""

    def plain(other: Any) -> Any:
        return other.item() if getattr(other, "shape", None) == () else str(other)

    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=plain)
    except Exception:  # which a user's `__str__` may raise too
        return reprlib.repr(value)
    if len(text) <= _LONGEST_INFO_VALUE:
        return json.loads(text)
    return f"{value if isinstance(value, str) else text:.{_LONGEST_INFO_VALUE}}..."
