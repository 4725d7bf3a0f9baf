"""Which tasks a step takes under `train.take_ready`. No I/O.

Every task that has been started is running or complete, until a step takes or drops it. There are at most
`max_staleness + 1` steps' worth, and never more than the steps that are left can take, so none is left over.

A complete group can be trained on while any of its tokens is within the bound. One that has none left is sampled again,
and is then *held*: the last step for which its new tokens are certain to be good waits for it.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tidemill.run.config import LoopConfig


class Completion(NamedTuple):
    is_ok: bool
    newest_version: int | None
    """Of its tokens. None if it has none that can grow stale."""
    is_filtered: bool = False
    """Its rewards are all equal, and dynamic sampling is on."""


class ReadyQueue:
    """Tasks are known by their numbers, and the lowest is the oldest.

    A waiting step asks again whenever a group finishes, so those calls avoid going through every group.
    """

    def __init__(self, config: LoopConfig) -> None:
        self._size, self._bound, self._last_step = config.tasks_per_step, config.max_staleness, config.steps
        self._running: set[int] = set()
        self._complete: dict[int, Completion] = {}
        self._held: dict[int, int] = {}  # with the step that waits for it
        self._due: defaultdict[int, set[int]] = defaultdict(set)  # the same, by step
        self._filtered: set[int] = set()
        self._checked_step, self._unchecked = 0, set[int]()  # for expiry: the groups that have finished since
        self._has_succeeded = False

    def __len__(self) -> int:
        return len(self._running) + len(self._complete)

    def room(self, step: int) -> int:
        """How many further tasks to start, while the engines have the weights that the step begins with."""
        return max(0, (self._horizon(step) - step + 1) * self._size - len(self))

    def start(self, numbers: Iterable[int]) -> None:
        self._running.update(numbers)

    def finish(self, number: int, completion: Completion) -> None:
        self._running.remove(number)
        self._complete[number] = completion
        self._unchecked.add(number)
        if completion.is_filtered:
            self._filtered.add(number)
        if completion.is_filtered or not completion.is_ok:
            self._release(number)

    def hold(self, number: int, step: int) -> int:
        """For a task that starts again as that step begins, or later. Returns the step that waits for it."""
        if number not in self._held:
            steps = range(step, self._horizon(step) + 1)
            self._held[number] = due = max(it for it in steps if len(self._due.get(it, ())) < self._size)
            self._due[due].add(number)
        return self._held[number]

    def is_held(self, number: int) -> bool:
        return number in self._held

    def drop_filtered(self, most: int) -> list[int]:
        """Remove some of the filtered groups, which makes room for other tasks."""
        dropped = heapq.nsmallest(most, self._filtered)
        for number in dropped:
            self._pop(number)
        return dropped

    def restart_expired(self, step: int) -> dict[int, int]:
        """The tasks to sample again, each with the step that waits for it."""
        candidates = self._unchecked if step == self._checked_step else self._complete
        expired = sorted(number for number in candidates if self._steps_left(number, step) < 0)
        self._checked_step, self._unchecked = step, set()
        for number in expired:
            self._pop(number)
        self.start(expired)
        return {number: self.hold(number, step) for number in expired}

    def choose(self, step: int) -> list[int] | None:
        """The step's tasks, or None if it has to wait. Call `restart_expired` first."""

        def urgency(number: int) -> tuple[bool, bool, bool, int]:
            is_due = self._held.get(number) == step
            return not is_due, self._complete[number].is_filtered, self._steps_left(number, step) > 0, number

        if len(self._complete) < self._size or not self._running.isdisjoint(self._due.get(step, ())):
            return None
        chosen = (order := sorted(self._complete, key=urgency))[: self._size]
        # Failures are quick, and a step of nothing else may end the run.
        if not any(self._complete[each].is_ok for each in chosen) and (self._size > 1 or not self._has_succeeded):
            if successes := [number for number in order if self._complete[number].is_ok]:
                chosen[-1] = successes[0]
            elif self._running:
                return None
        return sorted(chosen)

    def remove(self, chosen: Iterable[int]) -> None:
        for number in chosen:
            self._has_succeeded |= self._pop(number).is_ok
            self._release(number)

    def _pop(self, number: int) -> Completion:
        self._filtered.discard(number)
        self._unchecked.discard(number)
        return self._complete.pop(number)

    def _release(self, number: int) -> None:
        if number in self._held:
            self._due[due := self._held.pop(number)].remove(number)
            if not self._due[due]:
                del self._due[due]

    def _horizon(self, step: int) -> int:
        """The last step that can use all the tokens which are sampled as this one begins."""
        return min(step + self._bound, self._last_step)

    def _steps_left(self, number: int, step: int) -> float:
        """How many steps after this one could still use any token of a complete group."""
        _, newest, is_filtered = self._complete[number]
        if newest is None or is_filtered or number in self._held:
            return float("inf")
        return newest + 1 + self._bound - step
