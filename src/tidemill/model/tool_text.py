"""Tool use for a chat template that has none: definitions, calls and results are written into ordinary messages."""

import json
from collections.abc import Sequence
from typing import Any

from tidemill.core.experience import Message

_TOOL_PROMPT = """You can use these tools:
{tools}
To use one, reply with <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call>"""


def as_plain_chat(messages: Sequence[Message], tools: Sequence[dict[str, Any]], *, has_system: bool) -> list[Message]:
    """`tools` are in OpenAI's form. With no system role, their prompt goes before the first user message."""
    chat: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            calls = (f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.get("tool_calls") or [])
            chat.append({"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))})
            continue
        result = f"<tool_response>{message['content']}</tool_response>"
        if index and messages[index - 1]["role"] == "tool":
            chat[-1]["content"] += f"\n{result}"
        else:
            chat.append({"role": "user", "content": result})
    if not tools:
        return chat
    prompt = _TOOL_PROMPT.format(tools="\n".join(_json(tool["function"]) for tool in tools))
    if chat[0]["role"] == "system":
        chat[0]["content"] += f"\n\n{prompt}"
    elif has_system:
        chat.insert(0, {"role": "system", "content": prompt})
    else:
        chat[0]["content"] = f"{prompt}\n\n{chat[0]['content']}"
    return chat


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
