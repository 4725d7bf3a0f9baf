"""The text that supervised training teaches for a reply: what the model would have to write after its prompt."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tidemill.chat.messages import assistant_message, normalized
from tidemill.chat.renderer import Rendered, Renderer
from tidemill.chat.template import ANSWER, ASKED, THOUGHT
from tidemill.core.errors import InputError
from tidemill.core.experience import Message


class _Marked(NamedTuple):
    """A reply with a word for its reasoning and one for its content, since templates rewrite text that has tags."""

    message: Message
    texts: dict[str, str]
    """What each word stands for."""
    own_thinking: str
    """The start of the content, if that is thinking which the template has no field for."""


def target(renderer: Renderer, messages: Sequence[Message], reply: Message, prompt: Rendered) -> tuple[str, str]:
    """What the prompt must lose at its end, and the text that would then give this reply.

    A prompt loses only the tags that switch thinking off, for a reply that has some.
    """
    template = renderer.template
    if not template.source or renderer.is_raw(messages) or renderer.continues(messages):
        return "", renderer.as_text(reply).removeprefix(prompt.opening)
    start, (opening, closing, _) = template.without_thinking_tags(prompt.text), template.thinking[0]
    tags, marked = prompt.text[len(start) :], _marked(renderer, normalized(reply), len(messages))
    text, thought = _written(renderer, messages, marked.message, start), THOUGHT if THOUGHT in marked.texts else ""
    if text.count(opening) > text.count(closing):  # the template opens it before any last message
        text = text.lstrip().removeprefix(opening).lstrip()
    answer = renderer.parser.parse_given(text, ()).after_thinking.lstrip()

    if own := marked.own_thinking:
        own = tags + own.lstrip().removeprefix(opening).lstrip() if prompt.opening else own
        text = answer
    elif thought not in text:  # many templates leave it out even of the last message
        opened = prompt.opening or f"{opening}\n"
        text = f"{opened}{thought}\n{closing}{answer}"
    elif prompt.opening and not text.startswith(tags):
        text = f"{tags}{thought}{closing}{answer}"
    elif not thought and not text.startswith(tags):
        text = tags + answer
    if (
        ANSWER in text
        and renderer.format
        and renderer.format.end_tokens
        and renderer.has_calls(marked.texts.get(ANSWER, ""))
    ):
        text = text.partition(ANSWER)[0] + ANSWER  # the template has ended it as an answer
    text = own + re.sub(f"{THOUGHT}|{ANSWER}", lambda word: marked.texts.pop(word[0], word[0]), text)
    return ("", text.removeprefix(tags)) if text.startswith(tags) else (tags, text)


def _marked(renderer: Renderer, reply: Message, position: int) -> _Marked:
    template, text = renderer.template, reply["content"].removesuffix(renderer.template.around_answer[1])
    # Calls within the text stay as they are written, unless they need a channel.
    tools = renderer.options.tools if renderer.format and renderer.format.has_channels else None
    given = renderer.parser.parse_given(text, tools, has_reasoning="reasoning_content" in reply)
    if given.calls:
        reply = reply | {"tool_calls": assistant_message("", calls=given.calls, position=position)["tool_calls"]}
    content = given.content
    if "tool_calls" in reply and not renderer.template_writes_calls:
        content = renderer.as_text({"role": "assistant", "content": content, "tool_calls": reply["tool_calls"]})
        reply = reply | {"tool_calls": []}
    keeps_own = given.is_thinking or (given.reasoning is not None and not template.takes_reasoning)
    reasoning = "" if keeps_own else given.reasoning or reply.get("reasoning_content", "")
    message, texts = dict(reply), {}
    for field, word, whole in (("reasoning_content", THOUGHT, reasoning), ("content", ANSWER, content)):
        message[field] = whole
        if stripped := whole.strip():  # the template decides on the white space around it
            message[field], texts[word] = whole.replace(stripped, word), stripped
    return _Marked(message, texts, text.removesuffix(given.after_thinking.lstrip()) if keeps_own else "")


def _written(renderer: Renderer, messages: Sequence[Message], reply: Message, start: str) -> str:
    """The reply as the template writes it after `start`, which is its prompt."""
    whole = renderer.text(renderer.adapted([*messages, reply]), is_closed=True)
    if not whole.startswith(start):  # it rewrites earlier messages once there is this one
        start = renderer.template.without_thinking_tags(renderer.text([ASKED]))
        whole = renderer.text(renderer.adapted([ASKED, reply]), is_closed=True)
    if whole.startswith(start):
        return whole[len(start) :]
    if "tool_calls" in normalized(reply) and renderer.template.calls.example:
        raise InputError("the model's chat template writes a reply that doesn't follow from its generation prompt.")
    return renderer.as_text(reply)
