"""From the prompts that a user gives to chats, with the checks that a run makes of its task file."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from tidemill.chat.messages import as_json
from tidemill.chat.options import ChatOptions
from tidemill.core.errors import InputError, TaskDropped, listing, quote
from tidemill.core.experience import Message
from tidemill.data.task_file import prompt_error
from tidemill.model.text import Tokenizer
from tidemill.policy.options import chat_options
from tidemill.run.inputs.chat_checks import KNOWN_FIELDS, TEMPLATED, ChatUse, check_chat

Prompt = str | list[Message] | Mapping[str, Any]
"""Text, a chat, or a task file's row with one of those as its `prompt`."""

_ARGUMENTS = {"data.apply_chat_template = false": "apply_chat_template=False", "workflow.tool_parser": "tool_parser"}


class Chat(NamedTuple):
    place: str
    """Where it is among the arguments."""
    messages: list[Message]
    options: ChatOptions
    text: str | None
    """The prompt, if it was given as text."""


def read_prompts(prompts: Any, options: Mapping[str, Any]) -> list[Chat]:
    """Of one prompt, or of several."""
    common = chat_options(options, {})
    if isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping):
        prompts = list(prompts)
        if not any(map(_is_message, prompts)):
            return [read_prompt(each, common, f"prompts[{index}]") for index, each in enumerate(prompts)]
    return [read_prompt(prompts, common, "the prompt")]


def read_prompt(prompt: Any, options: ChatOptions, place: str) -> Chat:
    if isinstance(row := prompt, Mapping) and not _is_message(row):
        if "prompt" not in row:
            raise InputError(f'{place} has no "prompt". Its keys are {listing(map(str, row))}.')
        with errors_at(place):
            prompt, options = row["prompt"], chat_options(vars(options), row)
    if fault := _fault(prompt):
        raise InputError(f"{place} {fault}")
    if isinstance(prompt, str):
        return Chat(place, [{"role": "user", "content": prompt}], options, prompt)
    return Chat(place, prompt, options, None)


def read_reply(reply: Any) -> Message:
    message = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
    if not isinstance(message, dict) or message.get("role") != "assistant":
        raise InputError(f'the reply is {quote(reply)}. It must be text, or one message of the role "assistant".')
    if fault := _fault([message]):
        raise InputError(f"the reply {fault}")
    return message


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except (InputError, TaskDropped) as error:
        raise InputError(f"{place}: {str(error).removesuffix('.')}.") from None


class ChatChecks:
    """Checks each way of using the template once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._seen = tokenizer, set[str]()

    def warnings(self, chat: Chat, reply: Message | None = None) -> list[str]:
        options, messages = chat.options, [*chat.messages, reply or {}]
        fields = sorted({name for each in messages for name, value in each.items() if value} - KNOWN_FIELDS, key=str)
        use = ChatUse(
            variables=[*options.chat_template_kwargs],
            tools="yes" if options.tools else "no",
            tool_parser=options.tool_parser,
            apply_chat_template=options.apply_chat_template,
            templated={"": ""} if chat.text and TEMPLATED.search(chat.text) else {},
            adds_messages=False,
            has_chats=chat.text is None,
            fields=dict.fromkeys(map(str, fields), ""),
        )
        if (kind := repr(use)) in self._seen:
            return []
        templated = {chat.place: chat.text or ""} if use.templated else {}
        found = check_chat(
            self._tokenizer, use._replace(templated=templated, fields=dict.fromkeys(use.fields, chat.place))
        )
        self._seen.add(kind)
        for key, argument in _ARGUMENTS.items():
            found = [text.replace(key, argument) for text in found]
        return found


def _fault(prompt: Any) -> str | None:
    """As the end of a sentence."""
    if fault := prompt_error(prompt):
        return fault
    try:
        as_json(prompt).encode()
    except UnicodeEncodeError:
        return 'has a surrogate, which no tokenizer takes. Use text.encode(errors="replace").decode().'
    return None


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and "prompt" not in value
