"""A chat's messages in the form that its template takes.

Thinking and calls go into a message's fields where the template reads those, and otherwise into its content.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby

from tidemill.chat.messages import (
    DEMONSTRATED,
    SAMPLED,
    JsonText,
    Schema,
    ToolCall,
    as_json,
    assistant_message,
    call_id,
    calls_of,
)
from tidemill.chat.parsing.formats import CallFormat
from tidemill.chat.parsing.parser import Parser, Reply
from tidemill.chat.template import Template
from tidemill.core.errors import InputError
from tidemill.core.experience import Message


@dataclass(frozen=True)
class History:
    template: Template
    format: CallFormat | None
    parser: Parser
    tools: Sequence[Schema]

    def adapted(self, messages: Sequence[Message]) -> list[Message]:
        """The messages are `normalized`, and may be changed."""
        chat = list(messages)
        last_question = max((index for index, each in enumerate(chat) if each["role"] == "user"), default=-1)
        unanswered: list[dict[str, str]] = []
        for index, message in enumerate(chat):
            if message["role"] == "assistant":
                is_last = index + 1 == len(chat)
                may_call = bool(self.tools) if is_last else chat[index + 1]["role"] == "tool"
                chat[index] = message = self._reply(message, index, may_call)
                calls = message.get("tool_calls", [])
                unanswered = [{"tool_call_id": each["id"], "name": each["function"]["name"]} for each in calls]
                if calls and not is_last and index > last_question and self.template.writes_content_after_results:
                    message["content"] = ""
            elif message["role"] == "tool" and unanswered:
                # Templates find a result's tool by either field.
                named = [each for each in unanswered if each["tool_call_id"] == message.get("tool_call_id")]
                named = named or [each for each in unanswered if each["name"] == message.get("name")]
                unanswered.remove(call := (named or unanswered)[0])
                if isinstance(message["content"], JsonText) and self.template.quotes_results:
                    value = json.loads(message["content"])
                    message["content"] = "null" if value is None else value  # they take None for no content
                chat[index] = message | call
            elif message["role"] == "developer" and "developer" not in self.template.source:
                message["role"] = "system"
        return chat

    @cached_property
    def template_writes_calls(self) -> bool:
        """Not if `workflow.tool_parser` names another format than the template's."""
        support = self.template.calls
        return self.template.has_tools and bool(support.example) and support.format in (None, self.format)

    def as_text(self, reply: Message) -> str:
        """With its thinking and its calls in the text, where no template writes it."""
        calls = self.written(calls_of(reply)) if "tool_calls" in reply else ""
        separator = "" if reply["content"].endswith("\n") else "\n"
        answer = separator.join(filter(None, [reply["content"], calls]))
        return self._with_thinking(reply.get("reasoning_content", ""), answer)

    def written(self, calls: list[ToolCall]) -> str:
        if not (self.format and self.format.write):
            raise InputError("the model's chat template can't write calls in this format. Unset workflow.tool_parser.")
        if not all(isinstance(call.arguments, dict) for call in calls):
            raise InputError("a tool call's arguments must be a JSON object.")
        return self.format.write(calls)

    def _reply(self, message: Message, position: int, may_call: bool) -> Message:
        template, is_sampled = self.template, SAMPLED in message
        text = message.pop(SAMPLED, message["content"]).removesuffix(template.around_answer[1])
        reasoning, calls = message.pop("reasoning_content", ""), message.pop("tool_calls", [])
        parse: Callable[..., Reply] = self.parser.parse
        if not is_sampled or message.get(DEMONSTRATED):
            parse = partial(self.parser.parse_given, has_reasoning=bool(reasoning))
        if is_sampled:  # its text has all that a template would make of other fields
            message = {key: message[key] for key in ("role", "name") if key in message}
        needs_call = bool(is_sampled and self.format and self.format.has_channels)
        reads_calls = (may_call or needs_call) and self.template_writes_calls and (is_sampled or not calls)
        reply = parse(text, self.tools if reads_calls else None)
        if reply.calls and (len(reply.calls) == 1 or template.takes_parallel_calls):
            calls = calls or assistant_message("", calls=reply.calls, position=position)["tool_calls"]
        elif needs_call and (reply.error or reply.calls):
            reply = reply._replace(content="", calls=reply.calls[:1] or [self._attempted(reply)])
            calls = assistant_message("", calls=reply.calls, position=position)["tool_calls"]
        elif is_sampled or reply.calls:  # they stay as they were written
            reply, calls = parse(text), []

        message["content"] = reply.content
        if template.takes_reasoning and (reply.reasoning or reasoning):
            message["reasoning_content"] = reply.reasoning or reasoning
        elif not (template.takes_reasoning or template.closes_thinking):
            message["content"] = self._with_own_thinking(text, reply) or self._with_thinking(reasoning, reply.content)

        if calls and self.template_writes_calls:
            return self._with_calls(message, calls, position)
        if calls:
            message["content"] = self.as_text({"content": message["content"], "tool_calls": calls})
        if not (message["content"] or template.takes_empty_replies):
            message["content"] = " "
        return message

    def _attempted(self, reply: Reply) -> ToolCall:
        """What a template can show of a malformed call. A prompt that extends the sampled ids has the call itself."""
        names = (each["function"]["name"] for each in self.tools)
        return ToolCall(max((name for name in names if name in reply.after_thinking), key=len, default="unknown"), {})

    def _with_own_thinking(self, text: str, reply: Reply) -> str | None:
        """The content after the thinking as it was written, if the text has any."""
        if reply.reasoning is None or reply.is_thinking:
            return text if reply.is_thinking else None
        return text.removesuffix(reply.after_thinking.lstrip()) + reply.content

    def _with_thinking(self, reasoning: str, answer: str) -> str:
        opening, closing, _ = self.template.thinking[0]
        return f"{opening}\n{reasoning}\n{closing}\n\n{answer}" if reasoning else answer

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


def with_tools_described(
    chat: list[Message], tools: Sequence[Schema], example: str, *, as_system: bool
) -> list[Message]:
    """For a template that lists no tools. With no system role, they go before the first user message."""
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
    for are_results, messages in groupby(chat, lambda message: message["role"] == "tool"):
        if are_results and not (result and "tool_calls" in result[-1]):
            texts = (f"<tool_response>{message['content']}</tool_response>" for message in messages)
            result.append({"role": "user", "content": "\n".join(texts)})
        else:
            result += messages
    return result
