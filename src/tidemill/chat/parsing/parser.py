"""A reply's text as its thinking, its content and its tool calls. No text makes it raise.

transformers' response parser finds the parts, by a response template that is made from the model's formats.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser, parse_response

from tidemill.chat.messages import Schema, ToolCall
from tidemill.chat.parsing.formats import HERMES, CallFormat
from tidemill.chat.parsing.literals import checked
from tidemill.chat.parsing.thinking import ESCAPE, Thinking, with_later_tags_escaped, with_mentions_escaped
from tidemill.chat.schemas import with_types
from tidemill.core.errors import first_line

CUT_OFF = "The tool call was cut off by the token limit."

# A noncharacter. It is put after the text, to show which part was still open there.
_END = "\ufdd0"
# The parser searches all that it holds for each part, so it is fed a little at a time. But it copies all that
# it has been fed each time, so a huge text comes in larger pieces.
_CHUNK, _MOST_CHUNKS = 512, 128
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
    after_thinking: str
    """The rest of the text, as it was written."""


class _Part(NamedTuple):
    field: str
    opening: str
    text: str
    is_closed: bool


class _Split(NamedTuple):
    thoughts: list[str]
    content: str
    calls: list[_Part]
    rest: str | None
    """What follows the thinking. None if that doesn't end."""


class Parser:
    def __init__(
        self, thinking: Sequence[Thinking], calls: CallFormat | None, around_answer: tuple[str, str] = ("", "")
    ) -> None:
        """`around_answer` is the markup that some formats have before and after the content."""
        self._answer_opening, self._answer_closing = around_answer
        self._thinking, self._format = {f"thinking_{index}": each for index, each in enumerate(thinking)}, calls
        self._markup = re.compile(calls.markup) if calls and calls.markup else None
        # Where a template has no tools, a model whose calls have no tags is asked for those of Hermes.
        self._tagged = calls if calls is None or calls.opening else HERMES

    @property
    def tag_patterns(self) -> list[str]:
        """For all the text that may mean more than itself."""
        tags = [tag for each in self._thinking.values() for tag in each[:2]]
        calls = [self._tagged.opening if self._tagged else None, self._markup.pattern if self._markup else None]
        literals = filter(None, [*tags, self._answer_opening, self._answer_closing, _END, ESCAPE])
        return [*map(re.escape, literals), *filter(None, calls)]

    def parse(
        self, text: str, tools: Sequence[Schema] | None = None, *, is_cut: bool = False, thinks_first: bool = False
    ) -> Reply:
        """Calls are read only with `tools`. A call's last tag may be missing, unless the token limit cut it.

        With `thinks_first`, a tag of thinking anywhere but at the start is text.
        """
        escaped = self._prepared(text)
        if thinks_first:
            escaped = with_later_tags_escaped(escaped, [*self._thinking.values()], needs_opening=True)
        return self._parse(escaped, tools, is_cut)

    def parse_given(self, text: str, tools: Sequence[Schema] | None = None, *, has_reasoning: bool = False) -> Reply:
        """For text that was not sampled, and has thinking only at its start. Its message may have reasoning too."""
        escaped = with_later_tags_escaped(self._prepared(text), [*self._thinking.values()], needs_opening=has_reasoning)
        return self._parse(escaped, tools, is_cut=False)

    def _prepared(self, text: str) -> str:
        text = text.replace(_END, "").replace(ESCAPE, "").removesuffix(self._answer_closing)
        return with_mentions_escaped(text, [*self._thinking.values()])

    def _parse(self, escaped: str, tools: Sequence[Schema] | None, is_cut: bool) -> Reply:
        text, has_channels = escaped.replace(ESCAPE, ""), bool(self._format and self._format.has_channels)
        if tools is not None and self._is_bare_call(self._plain(text)):  # its arguments may have any tag
            thoughts, said, written, rest = _Split([], text, [], text)
        else:
            thoughts, said, written, rest = self._split(escaped, with_calls=tools is not None or has_channels)
        reasoning = "\n".join(filter(None, (self._plain(each).strip() for each in thoughts))) if thoughts else None
        if rest is None:
            return Reply(reasoning, "", [], None, is_thinking=True, after_thinking="")

        if self._answer_opening and self._answer_opening in said:
            said = said.partition(self._answer_opening)[2]
        elif self._markup and has_channels and not written:
            said = next((each for each in reversed(self._markup.split(said)) if each.strip()), "")
        content = self._plain(said)
        if tools is not None and not written and self._is_bare_call(content):
            written, content = [_Part("calls", "", content, is_closed=False)], ""
        calls, error = ([], None) if tools is None else self._calls(written, tools, is_cut)
        content = self._plain(rest) if error else content
        content = content if content == text else content.strip()
        return Reply(reasoning, content, calls, error, is_thinking=False, after_thinking=rest)

    def _split(self, text: str, *, with_calls: bool) -> _Split:
        """As in chat templates, the content is only what follows the last thinking."""
        thoughts, said, calls = list[str](), list[str](), list[_Part]()
        start = at = 0
        for part in self._parts(text, with_calls=with_calls):
            at = text.index(written := part.opening + part.text, at) + len(written)
            if tags := self._thinking.get(part.field):
                thoughts += [*said, part.text]
                at += len(tags.closing)
                said, start = [], at
                if not part.is_closed:
                    return _Split(thoughts, "", [], None)
            elif part.field == "calls":
                calls.append(part._replace(text=part.text.replace(ESCAPE, "")))
            elif closing := self._lone_closing_tag(part.text):
                after = part.text.rpartition(closing)[2]
                thoughts.append(text[start : at - len(closing + after)])
                said, calls, start = [after], [], at - len(after)
            else:
                said.append(part.text)
        return _Split(thoughts, "".join(said), calls, text[start:].replace(ESCAPE, ""))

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
        size = max(_CHUNK, len(text) // _MOST_CHUNKS)
        events = [event for at in range(0, len(text), size) for event in parser.feed(text[at : at + size])]
        closed = ((each["field"], *each["value"]) for each in events + parser.finalize()[1] if "value" in each)
        return [_Part(name, opening, body.removesuffix(_END), _END not in body) for name, opening, body in closed]

    def _lone_closing_tag(self, text: str) -> str | None:
        """A closing tag with no opening one ends thinking that the prompt had begun."""
        closings = (each.closing for each in self._thinking.values() if not each.is_channel)
        return next((closing for closing in closings if closing in text), None)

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
        return (self._markup.sub("", text) if self._markup else text).replace(ESCAPE, "")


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
