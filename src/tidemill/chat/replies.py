"""Where a reply lies in the text that a template writes: to go on after a sampled one, and to learn a given one."""

import re
from collections.abc import Sequence

from tidemill.chat.formats import as_json
from tidemill.chat.messages import SAMPLED, normalized
from tidemill.chat.renderer import Rendered, Renderer
from tidemill.chat.template import ANSWER, ASKED
from tidemill.chat.turns import EarlierTurn
from tidemill.core.errors import InputError
from tidemill.core.experience import Message


def added_since(earlier: EarlierTurn, renderer: Renderer, messages: Sequence[Message], text: str) -> str | None:
    """What follows the earlier reply in a prompt. None if the template has rewritten the reply, or anything before."""
    if earlier.position + 1 == len(messages):  # the reply itself is continued
        return "" if text == earlier.rendered + earlier.response else None
    # The first words of a reply are part of it. A tag that the template had put there must stay.
    is_started = bool(renderer.template.without_thinking_tags(earlier.opening).strip())
    start = earlier.rendered.removesuffix(earlier.opening)
    if not text.startswith(start if is_started else earlier.rendered):
        return None
    rest = text[len(start) :]
    after = _after_reply(renderer, renderer.adapted(messages), earlier.position)
    if after is None or not rest.endswith(after):
        return None
    texts = (messages[earlier.position][SAMPLED], rest.removesuffix(after))
    sampled, written = (renderer.parser.parse(each, renderer.options.tools or None) for each in texts)
    # A template may have no place for what a model says beside its calls.
    has_content = bool(sampled.calls and written.calls) or sampled.content.strip() == written.content.strip()
    has_thinking = (sampled.reasoning, sampled.is_thinking) == (written.reasoning, written.is_thinking)
    return after if has_content and has_thinking else None


def as_sampled(renderer: Renderer, messages: Sequence[Message], reply: Message, prompt: Rendered) -> tuple[str, str]:
    """What the prompt must lose at its end, and the text that would then give this reply.

    A prompt loses only the tags that switch thinking off, for a reply that has some.
    """
    template = renderer.template
    if not template.source or renderer.is_raw(messages) or renderer.continues(messages):
        return "", renderer.as_text(reply).removeprefix(prompt.opening)
    start = template.without_thinking_tags(prompt.text)
    tags, text = prompt.text[len(start) :], _written(renderer, messages, reply, start)

    message, (opening, closing, _) = normalized(reply), template.thinking[0]
    reasoning = message.get("reasoning_content", "").strip() or renderer.parser.parse(message["content"]).reasoning
    answer, opened = renderer.parser.after_thinking(text).lstrip(), prompt.opening or f"{opening}\n"
    if reasoning and reasoning not in text:  # many templates leave it out even of the last message
        text = f"{opened}{reasoning}\n{closing}{answer}"
    elif prompt.opening and not text.startswith(tags):
        text = f"{tags}{reasoning or ''}{closing}{answer}"
    elif not reasoning and not text.startswith(tags):
        text = tags + answer
    return ("", text.removeprefix(tags)) if text.startswith(tags) else (tags, text)


def before_next_message(renderer: Renderer, reply: Message) -> str:
    """What the template writes after such a reply, where a result or a question follows."""
    following = {"role": "tool", "content": ANSWER.lower()} if "tool_calls" in normalized(reply) else ASKED
    return _after_reply(renderer, renderer.adapted([ASKED, reply, following]), 1) or ""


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


def _after_reply(renderer: Renderer, chat: list[Message], position: int) -> str | None:
    """The text after a reply's last call, or else after its content. A word in its place shows where that ends."""
    marked, closing = chat[position] | {"content": ANSWER}, ""
    if calls := chat[position].get("tool_calls"):
        if renderer.format is None:
            return None
        arguments = as_json({"word": ANSWER}) if renderer.template.calls.takes_json_text else {"word": ANSWER}
        last = calls[-1] | {"function": calls[-1]["function"] | {"arguments": arguments}}
        marked = chat[position] | {"content": "", "tool_calls": [*calls[:-1], last]}
        closing = renderer.format.last_text
    _, found, after = renderer.text([*chat[:position], marked, *chat[position + 1 :]]).partition(ANSWER)
    end = re.search(closing, after) if found else None
    return after[end.end() :] if end else None
