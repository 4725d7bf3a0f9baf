"""A chat as the text that a model continues. Each message is first put into the form that the template takes."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from tidemill.chat.formats import FORMATS, HERMES, CallFormat, as_json
from tidemill.chat.messages import SAMPLED, ToolCall, assistant_message, call_id, calls_of, normalized
from tidemill.chat.options import ChatOptions
from tidemill.chat.parser import Parser
from tidemill.chat.schemas import simplified
from tidemill.chat.template import ANSWER, ASKED, OTHER, VALUE, Template
from tidemill.chat.tool_text import HERMES_EXAMPLE, with_results_from_user, with_tools_described
from tidemill.core.errors import InputError, UnknownFormat, quote
from tidemill.core.experience import Message

_KNOWN_ROLES = ("user", "assistant", "tool")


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
        return Parser(self.template.thinking, self.format, self.template.answer_closing)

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
        if self.is_templated(messages[0]) or (
            not self.template.source and len(messages) == 1 and not self.options.tools
        ):
            return self._as_it_is(messages)
        if self.continues(messages):
            return self._continued(messages)
        text = self.text(self.adapted(messages))
        return Rendered(text, self._opened_thinking(text))

    def text(self, chat: list[Message], *, is_closed: bool = False) -> str:
        """Of a chat that is `adapted`."""
        template, tools = self.template, self.options.tools
        if not (template.has_tools and template.shows_results_without_calls):
            chat = with_results_from_user(chat)
        if tools and not (template.has_tools and template.lists_tools):
            chat, tools = with_tools_described(chat, tools, self._example(), as_system=template.takes_system), ()
        if tools and not template.shows_any_schema:
            tools = [*map(simplified, tools)]
        text = template.apply(chat, tools, self.options.chat_template_kwargs, is_closed=is_closed)
        for index, message in enumerate(chat):
            if message["role"] not in _KNOWN_ROLES and message["content"].strip() not in text:
                probe = [*chat[:index], message | {"content": OTHER}, *chat[index + 1 :]]
                if OTHER not in template.apply(probe, tools, self.options.chat_template_kwargs):
                    raise InputError(
                        f"the model's chat template leaves out message {index + 1}, of the role "
                        f"{quote(message['role'])}. "
                        'Its roles are "user", "assistant" and "tool", after at most one "system".'
                    )
        return text

    def adapted(self, messages: Sequence[Message]) -> list[Message]:
        chat = [*map(_normalized, messages)]
        last_question = max((index for index, each in enumerate(chat) if each["role"] == "user"), default=-1)
        unanswered: list[dict[str, str]] = []
        for index, message in enumerate(chat):
            if message["role"] == "assistant":
                is_last = index + 1 == len(chat)
                may_call = bool(self.options.tools) if is_last else chat[index + 1]["role"] == "tool"
                chat[index] = message = self._reply(message, index, may_call)
                calls = message.get("tool_calls", [])
                unanswered = [{"tool_call_id": each["id"], "name": each["function"]["name"]} for each in calls]
                if calls and not is_last and index > last_question and self.template.writes_content_after_results:
                    message["content"] = ""
            elif message["role"] == "tool" and unanswered:
                # Templates find a result's tool by either field.
                named = [each for each in unanswered if each["tool_call_id"] == message.get("tool_call_id")]
                unanswered.remove(call := (named or unanswered)[0])
                chat[index] = message | call
            elif message["role"] == "developer" and "developer" not in self.template.source:
                message["role"] = "system"
        return chat

    def continues(self, messages: Sequence[Message]) -> bool:
        """Whether the chat ends in the start of the reply."""
        last, wanted = messages[-1], self.options.continue_final_message
        is_open = last["role"] == "assistant" and not last.get("tool_calls")
        return is_open and (SAMPLED not in last if wanted is None else wanted)

    def as_text(self, reply: Message) -> str:
        """With its thinking and its calls in the text, where no template writes it."""
        message = _normalized(reply)
        calls = self._write(calls_of(message)) if "tool_calls" in message else ""
        answer = "\n".join(filter(None, [message["content"], calls]))
        return self._with_thinking(message.get("reasoning_content", ""), answer)

    def is_templated(self, message: Message) -> bool:
        """Whether a message is a whole prompt, to which the template has been applied already."""
        return message["role"] == "user" and self.template.has_written(_normalized(message)["content"])

    def _with_thinking(self, reasoning: str, answer: str) -> str:
        opening, closing, _ = self.template.thinking[0]
        return f"{opening}\n{reasoning}\n{closing}\n\n{answer}" if reasoning else answer

    def _reply(self, message: Message, position: int, may_call: bool) -> Message:
        """An assistant's message, with its thinking and its calls each in its field, or else in the content."""
        template, is_sampled = self.template, SAMPLED in message
        text = message.pop(SAMPLED, message["content"]).removesuffix(template.answer_closing)
        reasoning, calls = message.pop("reasoning_content", ""), message.pop("tool_calls", [])
        reads_calls = may_call and self._template_writes_calls and (is_sampled or not calls)
        reply = self.parser.parse(text, self.options.tools if reads_calls else None)
        if reply.calls and (len(reply.calls) == 1 or template.takes_parallel_calls):
            calls = calls or assistant_message("", calls=reply.calls, position=position)["tool_calls"]
        elif is_sampled or reply.calls:  # they stay as they were written
            reply, calls = self.parser.parse(text), []

        content = reply.content if is_sampled or calls or reply.reasoning is not None else text
        if template.takes_reasoning:
            if reasoning := reply.reasoning or reasoning:
                message["reasoning_content"] = reasoning
        elif not template.closes_thinking:
            answer = self.parser.after_thinking(text)
            thinking = text.removesuffix(answer.lstrip()) if reply.reasoning is not None else ""
            content = (
                text
                if reply.is_thinking
                else thinking + content
                if thinking
                else self._with_thinking(reasoning, content)
            )
        message["content"] = content

        if calls and self._template_writes_calls:
            return self._with_calls(message, calls, position)
        if calls:
            written = self._write(calls_of({"tool_calls": calls}))
            message["content"] = "\n".join(filter(None, [message["content"], written]))
        if not (message["content"] or template.takes_empty_replies):
            message["content"] = " "
        return message

    def _with_calls(self, message: Message, calls: list[Message], position: int) -> Message:
        if len(calls) > 1 and not self.template.takes_parallel_calls:
            raise InputError(
                f"the model's chat template takes one tool call in a message, and message {position + 1} has "
                f"{len(calls)}. Give each call a message of its own, followed by its result."
            )
        if "reasoning_content" in message and not self.template.takes_reasoning_and_content_with_calls:
            message["content"] = ""
        message["tool_calls"] = []
        for index, call in enumerate(calls):
            function = dict(call["function"])
            if self.template.calls.takes_json_text and not isinstance(function["arguments"], str):
                function["arguments"] = as_json(function["arguments"])
            message["tool_calls"].append(call | {"id": call["id"] or call_id(position, index), "function": function})
        return message

    @cached_property
    def _template_writes_calls(self) -> bool:
        support = self.template.calls
        is_overridden = self.options.tool_parser and support.format and support.format.name != self.options.tool_parser
        return self.template.has_tools and bool(support.example) and not is_overridden

    def _write(self, calls: list[ToolCall]) -> str:
        if not (self.format and self.format.write):
            raise InputError("the model's chat template can't write calls in this format. Unset workflow.tool_parser.")
        return self.format.write(calls)

    def _example(self) -> str:
        if self._template_writes_calls:
            return self.template.calls.example.replace("look_up", "NAME").replace("word", "KEY").replace(VALUE, "VALUE")
        is_hermes = self.format is None or self.format.write is HERMES.write
        return HERMES_EXAMPLE if is_hermes else self._write([ToolCall("NAME", {"KEY": "VALUE"})])

    def _as_it_is(self, messages: Sequence[Message]) -> Rendered:
        if len(messages) > 1 or self.options.tools:
            raise InputError(
                "this prompt has the chat template applied already, so no tools or messages can be added to it. "
                "Write it as a list of messages."
            )
        text = _normalized(messages[0])["content"]
        return Rendered(text, self.opening_of_text(text))

    def opening_of_text(self, text: str) -> str:
        """The thinking that raw text leaves open. A tag within a line is taken for an instruction about it."""
        for opening, closing, _ in self.template.thinking:
            before, found, after = text.rpartition(opening)
            is_placed = not after.strip() or after.startswith("\n") or before.endswith(("\n", ">", "]"))
            if found and is_placed and closing not in after:
                return found + after
        return ""

    def _continued(self, messages: Sequence[Message]) -> Rendered:
        last = _normalized(messages[-1])
        started, reasoning = last.get(SAMPLED, last["content"]), last.get("reasoning_content", "")
        prompt = self.text(self.adapted(messages[:-1]))
        if reasoning and SAMPLED not in last:
            opening = self.template.thinking[0].opening
            started = self._with_thinking(reasoning, started) if started else f"{opening}\n{reasoning}"
        if not started:
            return Rendered(prompt, self._opened_thinking(prompt))
        if any(started.lstrip().startswith(each.opening.strip()) for each in self.template.thinking):
            return Rendered(self.template.without_thinking_tags(prompt) + started, started)
        # The space shows whether the template trims a message.
        chat = [*self.adapted(messages[:-1]), {"role": "assistant", "content": f"{started}{ANSWER} "}]
        text, found, after = self.text(chat, is_closed=True).rpartition(ANSWER)
        if not found:
            raise InputError(
                "the model's chat template leaves out the final assistant message, which is to be continued."
            )
        return Rendered(text, started) if after.startswith(" ") else Rendered(text.rstrip(), started.rstrip())

    def _opened_thinking(self, prompt: str) -> str:
        tags = prompt[len(self.template.without_thinking_tags(prompt)) :]
        return tags if any(tags.rstrip().endswith(each.opening) for each in self.template.thinking) else ""


def _normalized(message: Message) -> Message:
    try:
        return normalized(message)
    except ValueError as error:
        raise InputError(f"the chat has {quote(message)} among its messages. {error}.") from None
