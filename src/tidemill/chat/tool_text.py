"""Tool use as ordinary text, for what a chat template can't show: the tools' descriptions, and their results."""

from collections.abc import Sequence

from tidemill.chat.formats import as_json
from tidemill.chat.messages import Schema
from tidemill.core.experience import Message

HERMES_EXAMPLE = '<tool_call>{"name": "its name", "arguments": {...}}</tool_call>'


def with_tools_described(
    chat: list[Message], tools: Sequence[Schema], example: str, *, as_system: bool
) -> list[Message]:
    """With no system role, the description goes before the first user message."""
    listed = "\n".join(as_json(tool["function"]) for tool in tools)
    description, (first, *others) = f"You can use these tools:\n{listed}\nTo use one, reply with {example}", chat
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{description}"}, *others]
    if as_system:
        return [{"role": "system", "content": description}, *chat]
    return [first | {"content": f"{description}\n\n{first['content']}"}, *others]


def with_results_from_user(chat: list[Message]) -> list[Message]:
    """Results that follow no message with `tool_calls` become one message of the user's."""
    result: list[Message] = []
    follows_calls = follows_result = False
    for message in chat:
        if message["role"] != "tool" or follows_calls:
            result.append(message)
            follows_calls, follows_result = message["role"] == "tool" or "tool_calls" in message, False
            continue
        earlier = [result.pop()["content"]] if follows_result else []
        texts = [*earlier, f"<tool_response>{message['content']}</tool_response>"]
        result.append({"role": "user", "content": "\n".join(texts)})
        follows_result = True
    return result
