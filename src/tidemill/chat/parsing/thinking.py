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

_IN_SENTENCE, _QUOTE = r"(?<=[\w,] )", "[`'\"]"


def with_mentions_escaped(text: str, thinking: Sequence[Thinking]) -> str:
    """A tag is mentioned if it is in quotes, or in the middle of a sentence."""
    for tags in _present(text, thinking):
        opening, closing = re.escape(tags.opening), re.escape(tags.closing)
        mentions = [
            rf"(?:{_IN_SENTENCE}|(?<={_QUOTE})){opening}(?:(?!\. ).){{0,80}}?{closing}(?= [a-z<]|[.,;:)]|{_QUOTE})",
            rf"(?:{opening}|{closing})(?={_QUOTE}(?:[\s.,;:?!)\]]|\Z))",
            rf"(?<={_QUOTE}){opening}|{_IN_SENTENCE}{opening}(?= [a-z]|[.,])",
            # An answer in lower case may follow a closing tag, so any word won't do.
            rf"{_IN_SENTENCE}{closing}(?= (?:tag|token)s?\b|[.,])",
        ]
        text = _escaped("|".join(mentions), text, tags)
    return text


def with_later_tags_escaped(text: str, thinking: Sequence[Thinking], *, needs_opening: bool) -> str:
    """Leaves only the tags of thinking at the start. Many logs lack its opening tag, which was in their prompt."""
    for tags in _present(text, thinking):
        either = f"{re.escape(tags.opening)}|{re.escape(tags.closing)}"
        if not (is_opened := text.lstrip().startswith(tags.opening)):
            text = _escaped(f"{_IN_SENTENCE}{re.escape(tags.closing)}(?= [a-z])", text, tags)
        thought, closing, answer = text.partition(tags.closing)
        has_thinking = is_opened or not (needs_opening or tags.opening in thought)
        text = thought + closing + _escaped(either, answer, tags) if has_thinking else _escaped(either, text, tags)
    return text


def left_open(prompt: str, thinking: Sequence[Thinking]) -> str:
    """The thinking that raw text ends in, with its tag. Prompts also have such tags in their instructions."""
    for opening, closing, _ in thinking:
        before, found, after = prompt.rpartition(opening)
        is_placed = after.startswith("\n") or "\n" not in after.rstrip()
        if found and is_placed and closing not in after and not re.search(r"([\w,] |[`'\"(])\Z", before[-2:]):
            return found + after
    return ""


def _present(text: str, thinking: Sequence[Thinking]) -> list[Thinking]:
    """A channel's tags are never mere text."""
    return [each for each in thinking if not each.is_channel and (each.opening in text or each.closing in text)]


def _escaped(pattern: str, text: str, tags: Thinking) -> str:
    opening, closing = ESCAPE.join(tags.opening), ESCAPE.join(tags.closing)
    return re.sub(pattern, lambda found: found[0].replace(tags.closing, closing).replace(tags.opening, opening), text)
