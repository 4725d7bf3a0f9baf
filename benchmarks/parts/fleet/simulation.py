"""The simulated cluster and loads of `fleet.py`. Nothing here is timed, and a seed fixes all of it.

Every side has the same inputs: the same episodes, the same delay for its n-th job, and a poll every `TICK_S`. An
episode goes to a free slot chosen at random. A node is paid for from the end of its wait in the queue.
"""

import heapq
import math
import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count

SLOTS = 16
TICK_S, BOOT_S, IDLE_S, TIMEOUT_S = 5.0, 20.0, 120.0, 1800.0
EPISODE_S, TRAINING_S = 120.0, 30.0
STALLED_S, LONGEST_S = 1800.0, 12 * 3600.0


@dataclass(frozen=True)
class Case:
    max_nodes: int
    queue_s: float
    """The median wait of a job. Like an episode's length, it is log-normal with a sigma of 0.5."""
    batches: list[int]
    """Each is submitted `TRAINING_S` after the one before it has ended."""
    in_flight: int | None = None
    """If given, there are always so many episodes outstanding, until the one batch's worth have ended."""


def _bursts(nodes: int) -> list[int]:
    """Three times over: eight episodes for every slot of the largest fleet, then eight steps that need a twentieth."""
    return [8 * nodes * SLOTS, *[nodes * SLOTS // 20] * 8] * 3


CASES = {
    "steady": Case(1000, 60, [100_000], in_flight=1590),
    "steps_slow_queue": Case(1000, 600, [800] * 30),
    "bursty_20": Case(20, 60, _bursts(20)),
    "bursty": Case(1000, 60, _bursts(1000)),
    "bursty_slow_queue": Case(1000, 600, _bursts(1000)),
}


@dataclass(eq=False)
class Node:
    id: str
    submitted_at: float
    starts_at: float
    serves: bool = False
    is_draining: bool = False
    idle_since: float | None = None
    episodes: dict[int, float] = field(default_factory=dict)


class Simulation:
    def __init__(self, case: Case, seed: int) -> None:
        self.case, self.now = case, 0.0
        self.nodes: dict[str, Node] = {}
        self.outstanding = 0
        self.on_batch: Callable[[], None] = lambda: None
        self._lengths, self._delays, self._choices = (random.Random(f"{seed} {each}") for each in range(3))
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order, self._numbers = count(), count()
        self._batches = deque(case.batches)
        self._waiting: deque[tuple[int, float]] = deque()
        self._free: list[Node] = []  # once for each free slot
        self._ended: set[int] = set()
        self._node_seconds = self._last_end = 0.0
        self._jobs = self._cancelled = self._run_again = 0

    def submit(self) -> str:
        self._jobs += 1
        node = Node(str(self._jobs), self.now, self.now + _around(self.case.queue_s, self._delays))
        self.nodes[node.id] = node
        if len(self.nodes) > self.case.max_nodes:
            raise RuntimeError("The fleet has passed its maximum.")
        self._at(node.starts_at + BOOT_S, lambda: self._serve(node))
        return node.id

    def cancel(self, name: str) -> None:
        """At once. Its episodes run again from their start."""
        if node := self.nodes.pop(name, None):
            node.serves = False
            self._node_seconds += max(0.0, self.now - node.starts_at)
            self._cancelled += 1
            self._run_again += len(node.episodes)
            self._waiting.extendleft(node.episodes.items())
            node.episodes = {}

    def drain(self, name: str) -> None:
        node = self.nodes[name]
        node.is_draining = True
        self._at(self.now + (TIMEOUT_S if node.episodes else 0), lambda: self.cancel(name))

    def run(self, scale: Callable[[], None]) -> dict[str, float]:
        """To the last episode's end, or until none has ended for `STALLED_S`, or for `LONGEST_S` in all."""

        def tick() -> None:
            scale()
            self._at(self.now + TICK_S, tick)

        self._add_episodes(self.case.in_flight or self._batches.popleft())
        tick()
        total = sum(self.case.batches)
        while len(self._ended) < total and self.now < min(self._last_end + STALLED_S, LONGEST_S):
            self.now, _, action = heapq.heappop(self._events)
            action()
            self._dispatch()
        held = sum(max(0.0, self.now - node.starts_at) for node in self.nodes.values())
        return {
            "percent_done": 100 * len(self._ended) / total,
            "node_hours": (self._node_seconds + held) / 3600,
            "minutes": self.now / 60,
            "jobs": self._jobs,
            "given_back": self._cancelled,
            "run_again": self._run_again,
        }

    def _add_episodes(self, episodes: int) -> None:
        self._waiting.extend((next(self._numbers), _around(EPISODE_S, self._lengths)) for _ in range(episodes))
        self.outstanding += episodes
        self.on_batch()

    def _serve(self, node: Node) -> None:
        if node.id in self.nodes:
            node.serves, node.idle_since = True, self.now
            self._free += [node] * SLOTS

    def _dispatch(self) -> None:
        slots = self._open_slots()
        while self._waiting and (node := next(slots, None)):
            number, length = self._waiting.popleft()
            node.episodes[number], node.idle_since = length, None
            self._at(self.now + length, lambda node=node, number=number: self._end(node, number))

    def _open_slots(self) -> Iterator[Node]:
        while free := self._free:
            index = self._choices.randrange(len(free))
            free[index], free[-1] = free[-1], free[index]
            if (node := free.pop()).serves and not node.is_draining:
                yield node

    def _end(self, node: Node, number: int) -> None:
        if node.episodes.pop(number, None) is None:
            return
        if number in self._ended:
            raise RuntimeError(f"Episode {number} has ended twice.")
        self._ended.add(number)
        self._last_end = self.now
        self._free.append(node)
        self.outstanding -= 1
        if not node.episodes:
            node.idle_since = self.now
            if node.is_draining:
                self.cancel(node.id)
        if self.case.in_flight:
            self._add_episodes(1)
        elif not self.outstanding and self._batches:
            self._at(self.now + TRAINING_S, lambda: self._add_episodes(self._batches.popleft()))

    def _at(self, when: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._order), action))


def _around(median: float, source: random.Random) -> float:
    return source.lognormvariate(math.log(median), 0.5)
