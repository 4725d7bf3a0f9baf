"""Reading the tool calls in what a model has written. No text makes it raise, and none is evaluated."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

ParserName = Literal["hermes", "qwen3_xml", "json"]
Schema = dict[str, Any]
"""One tool's description, in OpenAI's form."""


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class ParsedReply(NamedTuple):
    content: str
    """The text beside the calls."""
    calls: list[ToolCall]
    error: str | None = None
    """What is wrong with a malformed call. `calls` is then empty."""


def read_reply(text: str, parser: ParserName, tools: Sequence[Schema]) -> ParsedReply:
    # A call inside the model's reasoning doesn't count.
    thoughts, closed, answer = text.rpartition("</think>")
    try:
        content, calls = _PARSERS[parser](answer, tools)
    except ValueError as error:
        return ParsedReply(text, [], f"The tool call is malformed: {error}.")
    return ParsedReply((thoughts + closed + content).strip(), calls) if calls else ParsedReply(text, [])


def _hermes(text: str, tools: Sequence[Schema]) -> tuple[str, list[ToolCall]]:
    return _outside(text), [_call(_json(body)) for body in _between(text, "<tool_call>", "</tool_call>")]


def _qwen3_xml(text: str, tools: Sequence[Schema]) -> tuple[str, list[ToolCall]]:
    schemas = {each["function"]["name"]: each["function"].get("parameters") or {} for each in tools}
    calls = []
    for body in _between(text, "<tool_call>", "</tool_call>"):
        if (function := next(_between(body, "<function=", "</function>"), None)) is None:
            raise ValueError("it has no <function=NAME>")
        name, _, rest = function.partition(">")
        parameters = (each.partition(">") for each in _between(rest, "<parameter=", "</parameter>"))
        calls.append(ToolCall(name, {key: _typed(value, schemas.get(name), key) for key, _, value in parameters}))
    return _outside(text), calls


def _bare_json(text: str, tools: Sequence[Schema]) -> tuple[str, list[ToolCall]]:
    if "<tool_call>" in text:  # the form that the system message asks for, where the template has no tools
        return _hermes(text, tools)
    if not (re.match(r'\s*(\[\s*)?\{\s*"(name|type)"', text) and re.search('"(parameters|arguments)"', text)):
        return text, []
    value = _json(text)
    return "", [_call(each) for each in (value if isinstance(value, list) else [value])]


_PARSERS: dict[str, Callable[[str, Sequence[Schema]], tuple[str, list[ToolCall]]]] = {
    "hermes": _hermes,
    "qwen3_xml": _qwen3_xml,
    "json": _bare_json,
}


def _between(text: str, opening: str, closing: str) -> Iterator[str]:
    """A closing tag may be missing, since it is a common stop string."""
    return (part.partition(closing)[0] for part in text.split(opening)[1:])


def _outside(text: str) -> str:
    first, *others = text.split("<tool_call>")
    return first + "".join(part.partition("</tool_call>")[2] for part in others)


def _json(text: str) -> Any:
    # Unlike the standard parser, this one bounds nesting, and refuses half a surrogate pair.
    value = from_json(text, allow_inf_nan=False)
    json.dumps(value, allow_nan=False)  # refuses 1e999, which parses as infinity
    return value


def _call(value: Any) -> ToolCall:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError('it must be a JSON object with "name" and "arguments"')
    arguments = value.get("arguments", value.get("parameters", {}))
    if not isinstance(arguments := _json(arguments) if isinstance(arguments, str) else arguments, dict):
        raise ValueError('its "arguments" must be a JSON object')
    return ToolCall(value["name"], arguments)


def _typed(text: str, parameters: Any, key: str) -> Any:
    """This form has no quotes, so only the schema can tell the text 007 from a number."""
    text = text.removeprefix("\n").removesuffix("\n")
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        if '"string"' not in json.dumps(parameters["properties"][key].get("type", parameters["properties"][key])):
            return _json(text)
    return text
