"""Which replica of a model takes a request."""

import hashlib
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

# A request stays with its prefix until that engine has this much more to do than the least busy one.
_SPARE_SHARE, _SPARE_ANSWERS = 0.25, 4
AVOID_S = 1.0
"""How long an engine that seems dead is passed over. If it is, the run withdraws it meanwhile."""


class Choice(NamedTuple):
    name: str
    actor: Any


def choose(prefix: bytes, loads: Mapping[str, int], home: str | None = None) -> str:
    """Of the engines that aren't overloaded: `home`, or else the prefix's favourite.

    Favourites are by rendezvous hashing, so runners agree on them without a word, and an engine that comes or goes
    moves no prefix between the others.
    """
    most = min(loads.values()) * (1 + _SPARE_SHARE) + _SPARE_ANSWERS
    names = [name for name, load in loads.items() if load <= most]
    if home in names:
        return str(home)
    return max(names, key=lambda name: hashlib.blake2b(name.encode() + prefix, digest_size=8).digest())


class Pool:
    """A run's engines as one runner knows them, with the answers that it awaits from each. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._actors: Mapping[str, Any] = {}
        self._loads: Counter[str] = Counter()
        self._avoided_until: dict[str, float] = {}
        self.change: Future[None] = Future()
        """Done once there are other engines."""

    def replace(self, actors: Mapping[str, Any]) -> None:
        with self._lock:
            self._actors, self._avoided_until = actors, {}
            change, self.change = self.change, Future()
        change.set_result(None)

    def take(self, prefix: bytes, answers: int, home: str | None, failed: Sequence[str]) -> Choice | None:
        """None while there is no engine."""
        with self._lock:
            now = time.monotonic()
            loads = {name: self._loads[name] for name in self._actors if self._avoided_until.get(name, 0) < now}
            if not loads:
                return None
            self._loads[name := choose(prefix, loads, home)] += answers
            return Choice(name, self._actors[name])

    def give_back(self, name: str, answers: int, *, has_died: bool) -> None:
        with self._lock:
            self._loads -= Counter({name: answers})
            if has_died:
                self._avoided_until[name] = time.monotonic() + AVOID_S


class Preferred:
    """A fixed list, in order of preference. One that dies goes to its end, for all who share the list."""

    change = None

    def __init__(self, actors: Sequence[Any]) -> None:
        self._choices = [Choice(str(number), actor) for number, actor in enumerate(actors)]

    def take(self, prefix: bytes, answers: int, home: str | None, failed: Sequence[str]) -> Choice | None:
        """None once all have failed."""
        return next((choice for choice in self._choices if choice.name not in failed), None)

    def give_back(self, name: str, answers: int, *, has_died: bool) -> None:
        if has_died:
            self._choices = sorted(self._choices, key=lambda choice: choice.name == name)


Replicas = Pool | Preferred
