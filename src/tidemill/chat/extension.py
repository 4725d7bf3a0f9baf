"""What a template writes after a reply, so that the next prompt can extend that reply's sampled ids."""

import re
from collections.abc import Sequence

from tidemill.chat.messages import SAMPLED, as_json, normalized
from tidemill.chat.renderer import Renderer
from tidemill.chat.template import ANSWER, ASKED
from tidemill.chat.turns import EarlierTurn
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
    is_left_out = bool(written.calls and (sampled.calls or sampled.error) and not written.content.strip())
    has_content = is_left_out or sampled.content.strip() == written.content.strip()
    has_thinking = (sampled.reasoning, sampled.is_thinking) == (written.reasoning, written.is_thinking)
    return after if has_content and has_thinking else None


def before_next_message(renderer: Renderer, reply: Message) -> str:
    """What the template writes after such a reply, where a result or a question follows."""
    is_call = "tool_calls" in (message := normalized(reply)) or renderer.has_calls(message["content"])
    following = {"role": "tool", "content": ANSWER.lower()} if is_call else ASKED
    return _after_reply(renderer, renderer.adapted([ASKED, reply, following]), 1) or ""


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
