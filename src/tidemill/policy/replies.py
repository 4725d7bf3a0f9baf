"""A policy's replies, to know them again in a later chat, as `SampledTurns` does for one rollout.

A policy outlives its rollouts, and doesn't know which a chat belongs to. So replies are found by the chat that they
answer, and are forgotten with their experience.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from tidemill.chat.turns import EarlierTurn, SampledTurns
from tidemill.core.experience import Experience, Message

_LATEST = 4096
"""So many replies are known even if the user has kept only their messages."""

_Answers = WeakKeyDictionary[Experience, Any]
"""The replies to one chat, each as `SampledTurns` holds it."""


class Replies(SampledTurns):
    def __init__(self) -> None:
        super().__init__()
        self._by_chat = WeakValueDictionary[int, _Answers]()
        self._held = WeakKeyDictionary[Experience, _Answers]()
        self._latest = deque[Experience](maxlen=_LATEST)

    def restore(self, messages: Sequence[Message]) -> tuple[list[Message], EarlierTurn | None]:
        self._by_position = defaultdict(list)
        for index, key in enumerate(_keys(messages)[:-1]):
            answers = [*self._by_chat.get(key, _Answers()).items()]
            # Two rollouts may have the same text in other ids. A `message` that is put back itself tells them apart.
            following = messages[index : index + 2]
            own = [turn for each, turn in answers if any(each.message is message for message in following)]
            for turn in own or [turn for _, turn in answers]:
                self._by_position[len(turn.before)].append(turn)
        try:
            return super().restore(copy.deepcopy(list(messages)))
        finally:
            self._by_position.clear()

    def remember(
        self, messages: Sequence[Message], chat: list[Message], completion: Experience, given: Message | None = None
    ) -> None:
        """`chat` is what `restore` has made of the `messages`."""
        self._by_position.clear()
        self.add(chat, completion, copy.deepcopy(given))
        _, (turn,) = self._by_position.popitem()
        answers = self._by_chat.setdefault(_keys(messages)[-2 if turn.started else -1], _Answers())
        answers[completion], self._held[completion] = turn, answers
        self._latest.append(completion)


def _keys(messages: Sequence[Message]) -> list[int]:
    """A hash of each start of the chat, from the empty one to the whole."""
    return [*accumulate(messages, lambda key, each: hash((key, each["role"], str(each.get("content")))), initial=0)]
