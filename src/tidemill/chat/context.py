"""Finds out that a text is far beyond the context without tokenising all of it, which takes 200 bytes a character.

No number of characters is too many: a token may be long, and a normaliser may drop any amount. So tokens are counted,
a chunk at a time, until there are too many.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tidemill.core.errors import TaskDropped

# A text may take more tokens in chunks than whole, as when a cut shifts the groups of a long number's digits.
_TOLERANCE = 2
# A text is tokenised at once up to this many characters for each token of the context, or up to one chunk.
_USUAL_CHARACTERS = 4
_CHUNK = 2**16
_MARGIN = 2**10


class ContextExceeded(TaskDropped):
    """A text is so far beyond the context that its tokens have not all been counted."""


class ContextGuard:
    def __init__(self, tokenizer: Any, context_length: int) -> None:
        self._tokenizer, self._context_length = tokenizer, context_length

    def check(self, text: str) -> None:
        """Raises `ContextExceeded` only for a text that can't fit. One that passes may still be too long."""
        if len(text) <= max(_CHUNK, _USUAL_CHARACTERS * self._context_length):
            return
        count, margin = 0, self._margin
        for chunk in self._chunks(text):
            count += max(0, self._count(chunk) - self._count(chunk[:margin]) - self._count(chunk[-margin:]))
            if count > _TOLERANCE * self._context_length:
                raise ContextExceeded(f"the text has far more tokens than the context of {self._context_length}")

    def _chunks(self, text: str) -> Iterator[str]:
        size = _CHUNK * self._margin // _MARGIN
        if self._stripping:
            text = self._without_stripped_space(text)
        return (text[start : start + size] for start in range(0, len(text), size))

    def _without_stripped_space(self, text: str) -> str:
        """Some added tokens, such as Phi's, take in all the white space beside them."""
        parts = re.split(f"({'|'.join(map(re.escape, self._stripping))})", text)
        for at in range(1, len(parts), 2):
            if (token := self._stripping[parts[at]]).lstrip:
                parts[at - 1] = parts[at - 1].rstrip()
            if token.rstrip:
                parts[at + 1] = parts[at + 1].lstrip()
        return "".join(parts)

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    @cached_property
    def _margin(self) -> int:
        """The characters at each end of a chunk that are not counted, since a cut may have split a token there."""
        return max(_MARGIN, *map(len, self._tokenizer.get_vocab()))

    @cached_property
    def _stripping(self) -> dict[str, Any]:
        return {
            each.content: each for each in self._tokenizer.added_tokens_decoder.values() if each.lstrip or each.rstrip
        }
