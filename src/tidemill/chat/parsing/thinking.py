"""The tags of thinking, and how to tell one that opens or closes it from one that a text only mentions."""

import re
from collections.abc import Sequence
from typing import NamedTuple


class Thinking(NamedTuple):
    opening: str
    closing: str
    is_channel: bool = False
    """Whether the closing tag ends other parts of a reply too."""

    @property
    def mark(self) -> str:
        """The tag that only a template with this format has."""
        return self.opening if self.is_channel else self.closing


THINK = Thinking("<think>", "</think>")
"""Any model may be prompted to write these."""
THINKING = (
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("<|inner_prefix|>", "<|inner_suffix|>"),
    Thinking("<|channel|>analysis<|message|>", "<|end|>", is_channel=True),
    Thinking(" to=self<|message|>", "<|eom|>", is_channel=True),
    Thinking("<|content_thinking|>", "<|end_message|>", is_channel=True),
)

ESCAPE = "\ufdd1"
"""A noncharacter. Put into a tag, it makes that plain text."""

_IN_SENTENCE = r"(?<=[\w,] )"
_SENTENCE_GOES_ON = r"(?= [a-z]|[.,])"


def with_mentions_escaped(text: str, thinking: Sequence[Thinking], *, is_sampled: bool) -> str:
    """A tag in quotes is a mention. So is one within a sentence, once the thinking has ended.

    Text that a person or a log gives has thinking only at its start, so that the rest is learnt as it was written.
    """
    for tags in (each for each in thinking if not each.is_channel):
        text = _escaped(text, tags, is_sampled) if tags.opening in text or tags.closing in text else text
    return text


def left_open(prompt: str, thinking: Sequence[Thinking]) -> str:
    """The thinking that raw text ends in, with its tag. Prompts also have such tags in their instructions."""
    for opening, closing, _ in thinking:
        before, found, after = prompt.rpartition(opening)
        is_placed = after.startswith("\n") or "\n" not in after.rstrip()
        if found and is_placed and closing not in after and not re.search(r"([\w,] |[`'\"(])\Z", before[-2:]):
            return found + after
    return ""


def _escaped(text: str, tags: Thinking, is_sampled: bool) -> str:
    opening, closing = re.escape(tags.opening), re.escape(tags.closing)

    def escape(pattern: str, within: str) -> str:
        return re.sub(pattern, lambda found: re.sub(either, lambda tag: ESCAPE.join(tag[0]), found[0]), within)

    either, pair = f"{opening}|{closing}", f"{opening}.{{0,200}}?{closing}"
    text = escape(rf"(?<![^\s(])([`'\"])(?:{either}|{pair})\1", text)
    if not (is_sampled or text.lstrip().startswith(tags.opening)):
        text = escape(f"{_IN_SENTENCE}{closing}{_SENTENCE_GOES_ON}", text)
        if tags.opening in text.partition(tags.closing)[0]:
            return escape(either, text)
    thought, end, answer = text.partition(tags.closing)
    mention = f"{_IN_SENTENCE}(?:{pair}{_SENTENCE_GOES_ON}|{opening})" if is_sampled else either
    return thought + end + escape(mention, answer)
