"""A small built-in environment: follow a trail of notes from room to room, to the treasure."""

import random
import re
from collections.abc import Mapping
from typing import Any

from tidemill.core.experience import Message

_ROOMS = ("attic", "cellar", "garden", "kitchen", "library", "garage", "barn", "chapel", "tower", "studio", "office")
_NOTES = (
    "Try the {right}, not the {wrong}.",
    "Not the {wrong}, but the {right}.",
    "Skip the {wrong} and search the {right}.",
    "Search the {right} and skip the {wrong}.",
    "The {wrong} is empty. Look in the {right}.",
    "Look in the {right}. The {wrong} is empty.",
)


class Treasure:
    """Each note names the next room, and a decoy. After a wrong move there is no note, so the model must look back.

    A row's `seed` decides the trail. Only the treasure earns anything, and `moves` moves end the hunt.
    """

    def __init__(self, notes: int = 3, moves: int = 4) -> None:
        if not 1 <= notes <= moves:
            raise ValueError("notes must be from 1 to moves")
        self._length, self._moves = notes, moves

    def reset(self, row: Mapping[str, Any], seed: int | None = None) -> str:
        rng = random.Random(str(row.get("seed", seed)))
        self._trail, self._notes, self._found, self._made = [""], [], 0, 0
        for _ in range(self._length):
            right, wrong = rng.sample([room for room in _ROOMS if room != self._trail[-1]], 2)
            self._trail.append(right)
            self._notes.append(rng.choice(_NOTES).format(right=right, wrong=wrong))
        return self._notes[0]

    def step(self, action: str, message: Message | None = None) -> tuple[str, float, bool, bool, dict[str, float]]:
        """An action names one room, after any thinking."""
        answer = message["content"] if message else action
        is_right = set(re.findall(r"[a-z]+", answer.lower())) & set(_ROOMS) == {self.expert()}
        self._found, self._made = self._found + is_right, self._made + 1
        is_won = self._found == self._length
        seen = "The treasure!" if is_won else self._notes[self._found] if is_right else "Nothing here."
        return seen, float(is_won), is_won, self._made >= self._moves, {"progress": self._found / self._length}

    def expert(self) -> str:
        """The best action now."""
        return self._trail[self._found + 1]
