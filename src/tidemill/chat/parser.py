"""A reply's text as its thinking, its content and its tool calls. No text makes it raise.

transformers' response parser finds the parts, by a response template that is made from the model's formats.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser, parse_response

from tidemill.chat.formats import HERMES, CallFormat, Thinking
from tidemill.chat.literals import checked
from tidemill.chat.messages import Schema, ToolCall
from tidemill.chat.schemas import with_types
from tidemill.core.errors import first_line

CUT_OFF = "The tool call was cut off by the token limit."

# A noncharacter. It is put after the text, to show which part was still open there.
_END = "\ufdd0"
# The parser searches all that it holds for each part, so it is fed a little at a time.
_CHUNK = 512
_BARE_CALL = re.compile(r'\s*+(\[\s*+)?\{\s*+"(name|type)".*"(parameters|arguments)"', re.DOTALL)


class Reply(NamedTuple):
    reasoning: str | None
    """None if the reply has no thinking, not even an empty one."""
    content: str
    """It has the text of a call that can't be used."""
    calls: list[ToolCall]
    error: str | None
    """Why a call can't be used. `calls` is then empty."""
    is_thinking: bool
    """Whether the text ends within its thinking. It then has no content and no calls."""


class _Part(NamedTuple):
    field: str
    opening: str
    text: str
    is_closed: bool


class Parser:
    def __init__(self, thinking: Sequence[Thinking], calls: CallFormat | None, closing: str = "") -> None:
        """`closing` is a tag that may end the text, and belongs to no part."""
        self._closing = closing
        self._thinking, self._format = {f"thinking_{index}": each for index, each in enumerate(thinking)}, calls
        self._markup = re.compile(calls.markup) if calls and calls.markup else None
        # Where a template has no tools, a model whose calls have no tags is asked for those of Hermes.
        self._tagged = calls if calls is None or calls.opening else HERMES

    def parse(self, text: str, tools: Sequence[Schema] | None = None, *, is_cut: bool = False) -> Reply:
        """Calls are read only with `tools`. A call's last tag may be missing, unless the token limit cut it."""
        text = text.replace(_END, "").removesuffix(self._closing)
        thoughts: list[str] = []
        answer: list[_Part] = []
        for part in self._parts(text, with_calls=tools is not None):
            if part.field in self._thinking:
                # As in chat templates, the content is only what follows the thinking.
                thoughts += [*(each.text for each in answer if each.field == "content"), part.text]
                answer = [each for each in answer if each.field != "content"]
                if not part.is_closed:
                    return Reply(self._joined(thoughts), "", [], None, is_thinking=True)
            elif part.field == "content" and (split := self._split_at_closing_tag(part.text)):
                thoughts += [*(each.opening + each.text for each in answer), split[0]]
                answer = [part._replace(text=split[1])]
            else:
                answer.append(part)

        reasoning = self._joined(thoughts) if thoughts else None
        content = self._plain("".join(each.text for each in answer if each.field == "content"))
        written = [each for each in answer if each.field == "calls"]
        if tools is not None and not written and self._is_bare_call(content):
            written, content = [_Part("calls", "", content, is_closed=False)], ""
        calls, error = self._calls(written, tools or (), is_cut)
        if error:
            content = self._plain(self.after_thinking(text))
        return Reply(reasoning, content if content == text else content.strip(), calls, error, is_thinking=False)

    def after_thinking(self, text: str) -> str:
        """The text from the end of its thinking, as it was written."""
        for opening, closing, is_channel in self._thinking.values():
            if is_channel and opening in text:
                text = text.rpartition(opening)[2].partition(closing)[2]
            elif not is_channel:
                text = text.rpartition(closing)[2]
        return text

    def _parts(self, text: str, *, with_calls: bool) -> list[_Part]:
        def field(opening: str | None, closing: str | None) -> dict[str, Any]:
            tags = {"open_pattern": opening and f"(?P<opening>{opening})", "close_pattern": closing}
            value = ["{opening}" if opening else "", "{content}"]
            return {k: v for k, v in tags.items() if v} | {"content_args": {"strip": False}, "transform": value}

        fields = {name: field(*map(re.escape, each[:2])) for name, each in self._thinking.items()}
        if with_calls and self._tagged:
            fields["calls"] = field(self._tagged.opening, self._tagged.closing)
        parser = ResponseParser({"start_anchor": _END, "fields": fields | {"content": field(None, None)}}, prefix="")
        text += _END
        events = [event for at in range(0, len(text), _CHUNK) for event in parser.feed(text[at : at + _CHUNK])]
        closed = ((each["field"], *each["value"]) for each in events + parser.finalize()[1] if "value" in each)
        return [_Part(name, opening, body.removesuffix(_END), _END not in body) for name, opening, body in closed]

    def _split_at_closing_tag(self, text: str) -> tuple[str, str] | None:
        """A closing tag with no opening one ends thinking that the prompt had begun."""
        for _, closing, is_channel in self._thinking.values():
            if not is_channel and closing in text:
                return text.rpartition(closing)[::2]
        return None

    def _is_bare_call(self, text: str) -> bool:
        return bool(self._format and self._format.opening is None and _BARE_CALL.match(text))

    def _calls(self, parts: list[_Part], tools: Sequence[Schema], is_cut: bool) -> tuple[list[ToolCall], str | None]:
        if not (parts and self._tagged):
            return [], None
        if is_cut and not parts[-1].is_closed:
            return [], CUT_OFF
        try:
            read = [self._tagged.read(each.opening, each.text) for each in parts]
            if not all(read):
                raise ValueError("it is empty")
        except ValueError as error:
            return [], f"The tool call is malformed: {first_line(error)}."
        return [with_types(call, tools, is_quoted=self._tagged.is_quoted) for calls in read for call in calls], None

    def _plain(self, text: str) -> str:
        return self._markup.sub("", text) if self._markup else text

    def _joined(self, thoughts: list[str]) -> str:
        return "\n".join(filter(None, (self._plain(each).strip() for each in thoughts)))


def format_of_response_template(template: Mapping[str, Any] | None) -> CallFormat | None:
    """The format of calls that a tokenizer's own response template describes, if it does."""
    if not (template and (field := template.get("fields", {}).get("tool_calls"))):
        return None

    def pattern(tag: str) -> str | None:
        literals = [field[tag]] if isinstance(field.get(tag), str) else field.get(tag, [])
        return field.get(f"{tag}_pattern") or "|".join(map(re.escape, literals)) or None

    def read(opening: str, text: str) -> list[ToolCall]:
        try:
            found = parse_response(opening + text, dict(template), prefix="").get("tool_calls", [])
            listed = [call for each in found for call in (each if isinstance(each, list) else [each])]
            functions = [each.get("function", each) for each in listed]
            return [ToolCall(str(each["name"]), checked(dict(each["arguments"]))) for each in functions]
        except (LookupError, TypeError, AttributeError, RecursionError):
            raise ValueError("it needs a name and arguments") from None

    is_quoted = field.get("content") in ("json", "python-call-list")
    return CallFormat("response_template", pattern("open"), pattern("close"), read, is_quoted=is_quoted)
