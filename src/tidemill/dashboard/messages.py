"""A recorded turn's prompt and reply as chat messages, whatever the model's format. No I/O.

A run records them parsed. Files of earlier releases, and plain-text prompts, have only the text that the model saw:
that is split at the tags of the common templates, or else is shown whole.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]
"""A turn, from a file of rollouts. A column that the file lacks is None."""

# ChatML, Llama 3, Gemma, and Zephyr or Phi.
_OPENING = re.compile(
    r"<\|im_start\|>(\w+)\n|<\|start_header_id\|>(\w+)<\|end_header_id\|>\n*|<start_of_turn>(\w+)\n"
    r"|<\|(system|user|assistant|tool)\|>\n"
)
_OTHER_TAGS = re.compile(
    r"\A(<\|begin_of_text\|>|<bos>|<s>)|(<\|im_end\|>|<\|eot_id\|>|<end_of_turn>|<\|end\|>|</s>)\n*\Z"
)
_ROLES = {"model": "assistant", "ipython": "tool"}


@dataclass
class Call:
    text: str
    id: str | None = None
    result: str | None = None


@dataclass
class Message:
    role: str
    content: str
    thinking: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None
    """The call that a tool's result answers."""


def added_messages(row: Row) -> list[Message]:
    return from_json(row["messages"]) if row["messages"] else _from_template(row["prompt"] or "")


def reply(row: Row) -> Message:
    if row["content"] is None:
        return _from_tags(row["response"])
    calls = [_call(each.get("id"), each) for each in json.loads(row["tool_calls"] or "[]")]
    return Message("assistant", row["content"], row["reasoning_content"] or "", calls)


def from_json(text: str | None) -> list[Message]:
    return [
        Message(
            each["role"],
            each["content"],
            each.get("reasoning_content", ""),
            [_call(call.get("id"), call["function"]) for call in each.get("tool_calls", ())],
            each.get("tool_call_id"),
        )
        for each in json.loads(text or "[]")
    ]


def as_text(value: Any) -> str:
    """JSON, but a string is not escaped, since it is often code. A browser would round large numbers."""
    return f'"{value}"' if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _call(identifier: str | None, function: dict[str, Any]) -> Call:
    arguments = function.get("arguments", {})
    if isinstance(arguments, dict):
        arguments = ", ".join(f"{name}={as_text(value)}" for name, value in arguments.items())
    return Call(f"{function['name']}({arguments})", identifier)


def _from_template(prompt: str) -> list[Message]:
    if not (openings := list(_OPENING.finditer(prompt))):
        return [Message("prompt", prompt)] if prompt else []
    roles = ["prompt", *(next(filter(None, each.groups())) for each in openings)]
    texts = _OPENING.split(prompt)[:: _OPENING.groups + 1]
    messages = []
    for role, tagged in zip(roles, texts, strict=True):
        role, text = _ROLES.get(role, role), _OTHER_TAGS.sub("", tagged)
        if role == "assistant":
            messages.append(_from_tags(text))
        else:
            results, text = _blocks("tool_response", text) if role != "system" else ([], text)
            messages += [*(Message("tool", each) for each in results), Message(role, text)]
    return [each for each in messages if each.content.strip() or each.thinking or each.calls]


def _from_tags(text: str) -> Message:
    is_opened_by_the_prompt = "</think>" in text and "<think>" not in text
    thoughts, text = _blocks("think", "<think>" * is_opened_by_the_prompt + text)
    calls, text = _blocks("tool_call", text)
    return Message("assistant", text, "\n".join(thoughts), [*map(Call, calls)])


def _blocks(tag: str, text: str) -> tuple[list[str], str]:
    """The text within each such tag, and the rest."""
    pieces = re.split(rf"<{tag}>(.*?)(?:</{tag}>|\Z)", text, flags=re.DOTALL)
    return [each.strip() for each in pieces[1::2]], "".join(pieces[::2]).strip() if pieces[1:] else text
