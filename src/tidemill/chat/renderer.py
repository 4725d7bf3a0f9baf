"""A chat as the text that a model continues, with one request's options."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from tidemill.chat.history import History, with_results_from_user, with_tools_described
from tidemill.chat.messages import SAMPLED, TEMPLATED_ALREADY, Schema, ToolCall, normalized
from tidemill.chat.options import ChatOptions
from tidemill.chat.parsing.formats import FORMATS, HERMES, CallFormat
from tidemill.chat.parsing.parser import Parser
from tidemill.chat.parsing.thinking import left_open
from tidemill.chat.schemas import simplified
from tidemill.chat.template import ANSWER, ASKED, OTHER, Template
from tidemill.core.errors import InputError, UnknownFormat, quote
from tidemill.core.experience import Message


class Rendered(NamedTuple):
    text: str
    opening: str
    """The start of the reply, where the prompt has it: an opening tag of thinking, or the assistant's first words."""


class Renderer:
    def __init__(self, template: Template, options: ChatOptions) -> None:
        self.template, self.options = template, options

    @cached_property
    def format(self) -> CallFormat | None:
        """That of the model's calls. None if the template writes them in one that can't be read."""
        template = self.template
        if self.options.tool_parser:
            return FORMATS[self.options.tool_parser]
        if template.has_tools and (template.calls.format or template.calls.example):
            return template.calls.format
        return HERMES

    @cached_property
    def parser(self) -> Parser:
        return Parser(self.template.thinking, self.format, self.template.around_answer)

    @property
    def template_writes_calls(self) -> bool:
        return self._history.template_writes_calls

    def has_calls(self, text: str) -> bool:
        return bool(self.parser.parse_given(text, self.options.tools or None).calls)

    def require_format(self) -> None:
        """Refuse to offer tools to a model whose calls can't be read."""
        if self.options.tools and self.format is None:
            raise UnknownFormat(
                f"Tools can't be used with this model, whose calls have a format that Tidemill can't read: "
                f"{quote(self.template.calls.example, 200)}. Give its tokenizer a response_template with tool_calls."
            )

    def unread_variables(self) -> list[str]:
        """Those of `chat_template_kwargs` that have no effect."""
        return [name for name in self.options.chat_template_kwargs if name not in self.template.variables]

    def thinks(self) -> bool:
        """Whether a reply is expected to start with thinking."""
        prompt = self.prompt([ASKED])
        is_off = prompt.text != self.template.without_thinking_tags(prompt.text)
        return bool(prompt.opening) or (self.template.takes_reasoning and not is_off)

    def prompt(self, messages: Sequence[Message]) -> Rendered:
        if not messages:
            raise InputError("a chat needs at least one message.")
        if self.is_raw(messages):
            text = _normalized(messages[0])["content"]
            return Rendered(text, self.opening_of_text(text))
        if self.continues(messages):
            return self._continued(messages)
        return self._with_generation_prompt(messages)

    def is_raw(self, messages: Sequence[Message]) -> bool:
        """Whether the chat is one text, which needs no template or has had it applied already."""
        first, is_alone = _normalized(messages[0]), len(messages) == 1 and not self.options.tools
        is_templated = first["role"] == "user" and self.template.has_written(first["content"])
        if is_templated and not is_alone:
            raise InputError(TEMPLATED_ALREADY)
        return is_templated or (is_alone and not self.template.source)

    def continues(self, messages: Sequence[Message]) -> bool:
        """Whether the chat ends in the start of the reply."""
        last, wanted = messages[-1], self.options.continue_final_message
        is_open = len(messages) > 1 and _normalized(last)["role"] == "assistant" and not last.get("tool_calls")
        return is_open and (SAMPLED not in last if wanted is None else wanted)

    def opening_of_text(self, text: str) -> str:
        """The thinking that raw text leaves open."""
        if header := self.template.generation_prompt:
            text = header + text.rpartition(header)[2] if header in text else text
        return left_open(text, self.template.thinking)

    def adapted(self, messages: Sequence[Message]) -> list[Message]:
        return self._history.adapted([*map(_normalized, messages)])

    def as_text(self, reply: Message) -> str:
        return self._history.as_text(_normalized(reply))

    def text(self, chat: list[Message], *, is_closed: bool = False) -> str:
        """Of a chat that is `adapted`."""
        template, tools, variables = self.template, self.options.tools, self.options.chat_template_kwargs
        if not (template.has_tools and template.shows_results_without_calls):
            chat = with_results_from_user(chat)
        if tools and not template.takes_tools:
            chat, tools = with_tools_described(chat, tools, self._example(), as_system=template.takes_system), ()
        if tools and not template.shows_any_schema:
            tools = [*map(simplified, tools)]
        self._require_shown(chat, tools)
        return template.apply(chat, tools, variables, is_closed=is_closed)

    def _require_shown(self, chat: list[Message], tools: Sequence[Schema]) -> None:
        """A template may pass over the roles that it doesn't know."""
        unusual = {index for index, each in enumerate(chat) if each["role"] not in ("user", "assistant", "tool")}
        if 0 in unusual and chat[0]["role"] == "system" and self.template.takes_system:
            unusual.remove(0)
        if not unusual:
            return
        marked = [each | {"content": f"{OTHER}{at}."} if at in unusual else each for at, each in enumerate(chat)]
        text = self.template.apply(marked, tools, self.options.chat_template_kwargs)
        if missing := unusual.difference(map(int, re.findall(rf"{OTHER}(\d{{1,9}})\.", text))):
            raise InputError(
                f"the model's chat template leaves out message {min(missing) + 1}, of the role "
                f'{quote(chat[min(missing)]["role"])}. Give its text to a message of the role "user".'
            )

    @cached_property
    def _history(self) -> History:
        return History(self.template, self.format, self.parser, self.options.tools)

    def _example(self) -> str:
        if self.template_writes_calls:
            return self.template.example_call
        if self.format is None or self.format.write is HERMES.write:
            return '<tool_call>{"name": "its name", "arguments": {...}}</tool_call>'
        return self._history.written([ToolCall("NAME", {"KEY": "VALUE"})])

    def _with_generation_prompt(self, messages: Sequence[Message]) -> Rendered:
        text = self.text(self.adapted(messages))
        tags = text[len(self.template.without_thinking_tags(text)) :]
        is_open = any(tags.rstrip().endswith(each.opening) for each in self.template.thinking)
        return Rendered(text, tags if is_open else "")

    def _continued(self, messages: Sequence[Message]) -> Rendered:
        template, last = self.template, _normalized(messages[-1])
        if SAMPLED in last or last["content"]:
            started = last.get(SAMPLED) or self.as_text(last)
        elif "reasoning_content" in last:
            started = f"{template.thinking[0].opening}\n{last['reasoning_content']}"
        else:
            return self._with_generation_prompt(messages[:-1])
        if any(started.lstrip().startswith(each.opening.strip()) for each in template.thinking):
            prompt = self._with_generation_prompt(messages[:-1]).text
            return Rendered(template.without_thinking_tags(prompt) + started, started)
        # The space shows whether the template trims a message.
        chat = [*self.adapted(messages[:-1]), {"role": "assistant", "content": f"{started}{ANSWER} "}]
        text, found, after = self.text(chat, is_closed=True).rpartition(ANSWER)
        if not found:
            raise InputError("the model's chat template leaves out the final message, which is to be continued.")
        return Rendered(text, started) if after.startswith(" ") else Rendered(text.rstrip(), started.rstrip())


def _normalized(message: Message) -> Message:
    try:
        return normalized(message)
    except ValueError as error:
        raise InputError(f"the chat has {quote(message)} among its messages. {error}.") from None
