"""A model's chat template, and what it can show. That is found by rendering probes, never from the model's name."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jinja2

from tidemill.chat.messages import Schema, ToolCall, as_json, assistant_message, call_id
from tidemill.chat.parsing.formats import FORMATS, HINTS, CallFormat
from tidemill.chat.parsing.parser import Parser, format_of_response_template
from tidemill.chat.parsing.thinking import THINK, THINKING, Thinking
from tidemill.core.errors import InputError, first_line
from tidemill.core.experience import Message

QUESTION, THOUGHT, ANSWER, VALUE, RESULT, OTHER = (f"probe{each}" for each in "QTAVRO")
"""Words that probes have, to be found again in what the template makes of them."""

ASKED: Message = {"role": "user", "content": QUESTION}
TAG = r"<[^<>\n]+>|\[[^\[\]\n]+\]"

_CALL = ToolCall("look_up", {"word": VALUE})
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "-"}}, "required": ["word"]}
_TOOLS = [{"type": "function", "function": {"name": _CALL.name, "description": "-", "parameters": _PARAMETERS}}]
_RESULT: Message = {"role": "tool", "content": RESULT, "name": _CALL.name, "tool_call_id": call_id(0, 0)}


class CallSupport(NamedTuple):
    """What a template does with a message's `tool_calls`."""

    format: CallFormat | None = None
    """None if it is unknown."""
    example: str = ""
    """A call as it writes one. Empty if it writes none, or like DeepSeek R1's garbles all but a chat's first."""
    takes_json_text: bool = False
    """Whether it wants the arguments as JSON text."""


class Template:
    """With no template, a chat is its messages' text, joined by blank lines."""

    def __init__(self, tokenizer: Any, *, is_used: bool = True) -> None:
        self._tokenizer = tokenizer
        templates = tokenizer.chat_template if is_used else None
        self.source: str = "\n".join(templates.values()) if isinstance(templates, dict) else templates or ""

    def apply(
        self,
        messages: Sequence[Message],
        tools: Sequence[Schema] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        is_closed: bool = False,
    ) -> str:
        """The text ends with the generation prompt, unless it `is_closed`."""
        if not self.source:
            return "\n\n".join(message["content"] for message in messages)
        try:
            return self._apply(messages, tools, kwargs or {}, is_closed, as_parts=self._takes_only_parts)
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the model's chat template refuses this prompt: {first_line(error)}") from None

    def without_thinking_tags(self, prompt: str) -> str:
        """A prompt without what a template writes at its end to open the thinking, or to open and close it."""
        for opening, closing, is_channel in self.thinking:
            for tag in (opening,) if is_channel else (closing, opening):
                if (stripped := prompt.rstrip()).endswith(tag):
                    prompt = stripped.removesuffix(tag)
        return prompt

    def has_written(self, text: str) -> bool:
        """Whether the text has the generation prompt, and starts as the template's prompts do."""
        (before, after), header = self.around_question, self.generation_prompt
        if not (header and header in text):
            return False
        first = before if before[:1].isalnum() else before[:6].strip()
        starts = (*re.findall(TAG, before + after), *filter(None, [self._tokenizer.bos_token, first]))
        return text.lstrip().startswith(starts)

    @cached_property
    def generation_prompt(self) -> str:
        """Its last line, without any tags of thinking."""
        return self.without_thinking_tags(self.around_question[1]).strip().rpartition("\n")[2]

    @cached_property
    def example_call(self) -> str:
        return self.calls.example.replace(_CALL.name, "NAME").replace("word", "KEY").replace(VALUE, "VALUE")

    @cached_property
    def variables(self) -> set[str]:
        """The names that the template takes from outside."""
        source = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", self.source)
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
        return {name.name for name in tree.find_all(jinja2.nodes.Name) if name.ctx == "load"}

    @cached_property
    def thinking(self) -> list[Thinking]:
        """The tags that a reply's thinking may have. The template's own come first."""
        shown = self._with_reasoning
        if own := [each for each in THINKING if each.opening in shown or each.mark in self.source]:
            return [*own, THINK]
        found = re.search(rf"({TAG})\s*{THOUGHT}\s*({TAG})", shown)
        if not found or found[1] == THINK.opening:
            return [THINK]
        return [Thinking(found[1], found[2], is_channel=self.after_answer[0].startswith(found[2])), THINK]

    @cached_property
    def takes_reasoning(self) -> bool:
        """Whether it reads a message's `reasoning_content`."""
        return bool(self._with_reasoning)

    @cached_property
    def closes_thinking(self) -> bool:
        """Whether it writes the end of the thinking before a reply that has none."""
        return self.thinking[0].closing in self._probe(_said(ANSWER), is_closed=True).partition(QUESTION)[2]

    @cached_property
    def calls(self) -> CallSupport:
        unknown = CallSupport()
        for as_text in (False, True):
            message = _calling(_CALL, as_text=as_text)
            if VALUE not in (written := self._as_reply(message)):
                continue
            for candidate in filter(None, [*FORMATS.values(), self._own_format]):
                if example := self._as_read_by(candidate, written):
                    twice = self._probe(*[message, _RESULT] * 2, tools=_TOOLS)
                    is_faulty = candidate.write and twice.count(example) == 1
                    return CallSupport(candidate, "" if is_faulty else example, as_text)
            unknown = unknown if unknown.example else CallSupport(None, written, as_text)
        if unknown.example:
            return unknown
        hinted = next((FORMATS[name] for hint, name in HINTS.items() if hint in self.source), None)
        return CallSupport(self._own_format if self._own_format and self.lists_tools else hinted)

    @cached_property
    def lists_tools(self) -> bool:
        return _CALL.name in self._probe(tools=_TOOLS)

    @property
    def takes_tools(self) -> bool:
        """Whether it is given the tools. If not, they are described in the first message."""
        return self.has_tools and self.lists_tools

    @cached_property
    def shows_any_schema(self) -> bool:
        """Many templates write a tool in a notation of their own, which has no references and needs every field."""
        parameters = {
            "type": "object",
            "properties": {"word": {"$ref": "#/$defs/w"}},
            "$defs": {"w": {"enum": [VALUE]}},
        }
        functions = [{"name": _CALL.name, "parameters": parameters}, {"name": "bare"}]
        return VALUE in self._probe(tools=[{"type": "function", "function": each} for each in functions])

    @cached_property
    def has_tools(self) -> bool:
        """Whether it has its own way to show tools or calls, and shows their results."""
        call = self._call() if self.calls.example else _said(ANSWER)
        return any([self.lists_tools, *self.calls]) and RESULT in self._probe(call, _RESULT, tools=_TOOLS)

    @cached_property
    def shows_results_without_calls(self) -> bool:
        return RESULT in self._probe(_said(ANSWER), _RESULT, tools=_TOOLS)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        second = ToolCall(_CALL.name, {"word": ANSWER})
        return ANSWER in self._as_reply(_calling(_CALL, second, as_text=self.calls.takes_json_text))

    @cached_property
    def takes_reasoning_and_content_with_calls(self) -> bool:
        return VALUE in self._as_reply(self._call() | {"content": ANSWER, "reasoning_content": THOUGHT})

    @cached_property
    def writes_content_after_results(self) -> bool:
        """Gemma 4's takes the content of a message with calls for the answer, and so ends the turn."""
        return ANSWER in self._probe(self._call() | {"content": ANSWER}, _RESULT, tools=_TOOLS).partition(RESULT)[2]

    @cached_property
    def quotes_results(self) -> bool:
        """Whether it writes a tool's result as JSON, even one that is text."""
        return f'"{RESULT}"' in self._probe(self._call(), _RESULT, tools=_TOOLS)

    @cached_property
    def takes_empty_replies(self) -> bool:
        return bool(self._probe(_said(""), ASKED))

    @cached_property
    def takes_system(self) -> bool:
        return OTHER in self._try([{"role": "system", "content": OTHER}, ASKED])

    @cached_property
    def around_question(self) -> tuple[str, str]:
        """What the template writes before and after a lone question."""
        return self._probe().partition(QUESTION)[::2]

    @cached_property
    def after_answer(self) -> tuple[str, str]:
        """What follows a reply's content: if the reply is the last message, and if a question follows."""
        last, followed = self._probe(_said(ANSWER), is_closed=True), self._probe(_said(ANSWER), ASKED)
        return last.partition(ANSWER)[2], followed.partition(ANSWER)[2].partition(QUESTION)[0]

    @cached_property
    def around_answer(self) -> tuple[str, str]:
        """Markup that opens the content, and a tag that closes it before the end of the turn. Most have neither."""
        tags, prompt = self.thinking[0], self.without_thinking_tags(self.around_question[1])
        written = self._probe(_said(ANSWER), is_closed=True).partition(QUESTION)[2].partition(ANSWER)[0]
        before = written[len(prompt) :].rpartition(tags.closing)[2].strip() if written.startswith(prompt) else ""
        opening = before if re.search(TAG, before) and tags.opening not in before else ""
        after = _common_start(*self.after_answer)
        closing = re.match(rf"({TAG})(?={TAG})", after) or re.match(re.escape(tags.closing), after)
        return opening, closing[0] if closing else ""

    @cached_property
    def _own_format(self) -> CallFormat | None:
        return format_of_response_template(getattr(self._tokenizer, "response_template", None))

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Some vision models' templates pass over content that is plain text."""
        for as_parts in (False, True):
            with contextlib.suppress(Exception):
                if QUESTION in self._apply([ASKED], (), {}, is_closed=False, as_parts=as_parts):
                    return as_parts
        return False

    @cached_property
    def _with_reasoning(self) -> str:
        """A chat that shows a message's reasoning, if any does. Some need thinking switched on, and some a call."""
        for message in (_said(ANSWER), self._call(as_text=False)):
            chat = [ASKED, message | {"reasoning_content": THOUGHT}]
            if THOUGHT in (shown := self._try(chat, kwargs={"enable_thinking": True}, is_closed=True)):
                return shown
        return ""

    def _as_read_by(self, candidate: CallFormat, written: str) -> str | None:
        """The probe's reply, if the format reads it back as its call and nothing else."""
        reply = written[len(_common_start(written, self.without_thinking_tags(self.around_question[1]))) :]
        parser = Parser(self.thinking, candidate)
        # It is followed by the end of the turn, which is not known here.
        texts = [reply[: end.end()] for end in re.finditer(rf"\}}+|{TAG}", reply)]
        fitting = [text for text in texts if parser.parse(text, _TOOLS)[1:3] == ("", [_CALL])]
        return parser.parse(fitting[-1], _TOOLS).after_thinking.strip() if fitting else None

    def _call(self, as_text: bool | None = None) -> Message:
        return _calling(_CALL, as_text=self.calls.takes_json_text if as_text is None else as_text)

    def _as_reply(self, message: Message) -> str:
        return self._probe(message, tools=_TOOLS, is_closed=True).partition(QUESTION)[2]

    def _probe(self, *following: Message, tools: Sequence[Schema] = (), is_closed: bool = False) -> str:
        return self._try([ASKED, *following], tools, is_closed=is_closed)

    def _try(self, *arguments: Any, **options: Any) -> str:
        try:
            return self.apply(*arguments, **options)
        except InputError:
            return ""

    def _apply(
        self,
        messages: Sequence[Message],
        tools: Sequence[Schema],
        kwargs: Mapping[str, Any],
        is_closed: bool,
        *,
        as_parts: bool,
    ) -> str:
        chat = [dict(message) for message in messages]
        for message in chat:
            if as_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            if "reasoning_content" in message:  # templates know it by three names
                message["thinking"] = message["reasoning"] = message["reasoning_content"]
        if "'functions'" in self.source and "tools" not in self.variables:
            chat, tools = _in_olmo_form(chat, tools), ()
        return self._tokenizer.apply_chat_template(
            chat, tools=list(tools) or None, tokenize=False, add_generation_prompt=not is_closed, **kwargs
        )


def _in_olmo_form(chat: list[Message], tools: Sequence[Schema]) -> list[Message]:
    """OLMo 3 Think's template has the tools in the system message, and gets their results from the environment."""
    chat = [each | {"role": "environment"} if each["role"] == "tool" else each for each in chat]
    if not tools:
        return chat
    system = chat.pop(0) if chat[0]["role"] == "system" else {"role": "system", "content": "You can call functions."}
    return [system | {"functions": as_json(list(tools))}, *chat]


def _common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)


def _said(content: str) -> Message:
    return {"role": "assistant", "content": content}


def _calling(*calls: ToolCall, as_text: bool) -> Message:
    given: list[Any] = [call._replace(arguments=as_json(call.arguments)) for call in calls] if as_text else [*calls]  # type: ignore[arg-type]
    return _said("") | {"tool_calls": assistant_message("", calls=given)["tool_calls"]}
