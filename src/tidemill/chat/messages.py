"""Messages and tools as people write them, put into one form: OpenAI's, with a call's arguments as an object."""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tidemill.core.errors import quote
from tidemill.core.experience import Message

Schema = dict[str, Any]
"""One tool's description."""

SAMPLED = "_sampled_text"
"""The key of a reply's whole text, in a message that is known to be that reply."""

DEMONSTRATED = "_is_demonstrated"
"""The key that says of such a message that it was learnt, and not sampled."""

TEMPLATED_ALREADY = (
    "this prompt has the chat template applied already, so no tools or messages can be added to it. "
    "Write it as a list of messages."
)

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
ARGUMENTS_KEYS = ("arguments", "parameters", "args", "input")
_PART_TYPE = re.compile(r"(input_|output_)?(text|image|audio)(_url)?")


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class JsonText(str):
    """A tool's result that was no text, but an object or a number."""


def assistant_message(content: str, reasoning: str = "", calls: Sequence[ToolCall] = (), position: int = 0) -> Message:
    """A parsed reply, which is to be at this position in its chat."""
    tool_calls = [_tool_call(call_id(position, index), *call) for index, call in enumerate(calls)]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": tool_calls}


def calls_of(message: Message) -> list[ToolCall]:
    return [ToolCall(each["function"]["name"], each["function"]["arguments"]) for each in message.get("tool_calls", ())]


def split_thinking(text: str) -> tuple[str, str]:
    """The reasoning and the answer, by the usual tags. It is for text that is not known to come from a model."""
    thoughts, _, answer = text.rpartition("</think>")
    if "<think>" in answer:
        thoughts, answer = thoughts + answer, ""
    return (thoughts.replace("<think>", "").strip(), answer.strip()) if thoughts or answer != text else ("", text)


def call_id(position: int, index: int) -> str:
    """Nine letters and digits, as the strictest templates want, and the same in every rollout of a task."""
    return f"c{position:05d}{index:03d}"


def normalized(message: Any) -> Message:
    """The message with text as its content, and no null or empty field. Raises `ValueError` with what it needs."""
    if not (isinstance(message, dict) and isinstance(role := message.get("role"), str)):
        raise ValueError('Each needs text for "role" and "content"')
    result = {key: value for key, value in message.items() if value is not None}
    reasoning = [result.pop(key) for key in REASONING_KEYS if key in result]
    calls = result.pop("tool_calls", None) or [*filter(None, [result.pop("function_call", None)])]
    if role == "function":
        result["role"] = role = "tool"

    match content := result.get("content"):
        case str():
            pass
        case None if role == "tool" or (role == "assistant" and ("content" in message or calls or reasoning)):
            content = str(result.pop("refusal", ""))
        case list() if _are_parts(content, is_result=role == "tool"):
            reasoning += [_text_of(part) for part in content if part["type"] in REASONING_KEYS]
            content = "".join(_text_of(part) for part in content if part["type"] not in REASONING_KEYS)
        case _ if role == "tool":
            content = JsonText(as_json(content))
        case _:
            raise ValueError('Each needs text for "role" and "content"')
    result["content"] = content

    if not all(isinstance(each, str) for each in reasoning):
        raise ValueError('Its "reasoning_content" must be text')
    if any(reasoning):
        result["reasoning_content"] = next(filter(None, reasoning))
    if calls := from_json_text(calls):
        result["tool_calls"] = [_normalized_call(each) for each in (calls if isinstance(calls, list) else [calls])]
    return result


def normalized_tools(tools: Any) -> list[Schema]:
    """Also takes JSON text, and tools without the outer "function". Raises `ValueError` for anything else."""
    if isinstance(tools := from_json_text(tools or []), list | tuple):
        functions = [from_json_text(each) for each in tools]
        functions = [each.get("function") or each if isinstance(each, dict) else {} for each in functions]
        if all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in functions):
            return [{"type": "function", "function": _normalized_function(each)} for each in functions]
    raise ValueError('It must be a list of tools, each as {"type": "function", "function": {"name": ...}}')


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def from_json_text(value: Any) -> Any:
    """Tables and logs hold objects as JSON text. Other text stays as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _are_parts(content: list[Any], *, is_result: bool) -> bool:
    """A tool's result may be any list, also of objects that have a type."""
    if not all(isinstance(part, dict) and "type" in part for part in content):
        return False
    return not is_result or (bool(content) and all(_PART_TYPE.fullmatch(str(part["type"])) for part in content))


def _text_of(part: dict[str, Any]) -> str:
    if isinstance(text := part.get("text", part.get(part["type"]) if part["type"] in REASONING_KEYS else None), str):
        return text
    raise ValueError(f"Only parts of text are taken, and one is of the type {quote(part['type'])}")


def _normalized_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError('Each of its "tool_calls" needs a "function" with a "name"')
    given: Any = next(filter(None, map(function.get, ARGUMENTS_KEYS)), {})
    arguments = from_json_text(given)
    # Arguments that are no object were the logged model's mistake, which the template may be able to show.
    arguments = arguments if isinstance(arguments, dict) else str(given)
    return _tool_call(call.get("id") or "", function["name"], arguments)


def _normalized_function(function: dict[str, Any]) -> dict[str, Any]:
    renamed = {"parameters" if key == "input_schema" else key: value for key, value in function.items()}
    return {
        key: from_json_text(value) if key == "parameters" else value
        for key, value in renamed.items()
        if value is not None and key != "type"
    }


def _tool_call(identifier: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}
