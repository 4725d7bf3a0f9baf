"""Which stored state of a model's recurrent layers follows which cache slot. No tensors.

A state takes as much memory as the keys of a thousand tokens, so few slots have one, and a request can continue only
from such a slot or from a row of the batch being scheduled. A running request holds the state at the end of its path,
and overwrites it if no other may want it. These stay cached, until they are evicted, least recently used first:

- the state that a request ends with, which the next turn of its episode takes over;
- *shared* states, which are never overwritten: at the end of a prompt, and where two requests have parted.

A request holds two states at most, the one it reads and the one it writes, so `max_sequences` of them always fit.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tidemill.engine.cache_size import RESERVED_STATES, sequences_with_states
from tidemill.engine.request import Request
from tidemill.model.recurrent.segments import NONE, ZERO_STATE

PADDING_STATE = 1
"""A CUDA graph's padding rows write to it."""
# Fewer tokens than this are computed again rather than given a state.
_WORTH_A_STATE = 16


@dataclass
class StateMoves:
    """What one forward pass reads and writes, as `Segments` takes it."""

    sources: list[int] = field(default_factory=list)
    targets: dict[int, int] = field(default_factory=dict)
    rows: set[int] = field(default_factory=set)
    """The slots that it computes."""
    extra: int = 0
    """How many of its targets no request holds."""


class StateCache:
    def __init__(self, capacity: int) -> None:
        self.capacity, self.max_sequences = capacity, sequences_with_states(capacity)
        self._states: dict[int, int] = {}  # by slot
        self._slots: dict[int, int] = {}  # by state
        self._shared: set[int] = set()
        self._pins = Counter[int]()
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._free = list(reversed(range(RESERVED_STATES, capacity)))
        self._held: dict[Request, int] = {}
        self._passed: defaultdict[Request, list[int]] = defaultdict(list)  # pinned until the pass has run

    def resumable(self, slots: Sequence[int], moves: StateMoves) -> int:
        """The most of these slots that a path can take on and still be continued."""
        ends = range(len(slots), 0, -1)
        return next((end for end in ends if slots[end - 1] in self._states or slots[end - 1] in moves.rows), 0)

    def follow(self, request: Request, start: int, cached: int, moves: StateMoves) -> None:
        """The pass computes the request's path from `start` on. Its first `cached` tokens had slots before."""
        path, held = request.path, self._held.pop(request, None)
        if not len(path):
            return
        origin, end = int(path[start - 1]) if start else None, int(path[-1])
        source = ZERO_STATE if origin is None else NONE if origin in moves.rows else self._states[origin]
        if source >= RESERVED_STATES:
            self._pin(source)
            self._passed[request].append(source)
        if held is not None:
            self._unpin(held, is_spent=True)
        if len(path) > start:
            moves.sources.append(source)
            moves.rows.update(path[start:].tolist())
            if self._pins[source] == 1 and source not in self._shared:
                del self._states[self._slots[source]]
                self._register(end, source)
                moves.targets[end] = source
        self._held[request] = self._pin_at(end, moves)

        # An earlier chunk of the prompt may have left only a few of the cached tokens.
        worth = 1 if held is not None and start < request.prompt_length else _WORTH_A_STATE
        is_parting = cached - start >= worth or (source == NONE and start == cached)
        for length in {request.prompt_length, cached} if is_parting else {request.prompt_length}:
            if max(1, start) <= length <= len(path):
                self._share(int(path[length - 1]), request, moves)

    def settle(self) -> None:
        """The last pass or burst has run, and its requests that remain go on."""
        for states in self._passed.values():
            for state in states:
                self._unpin(state, is_spent=True)
        self._passed.clear()

    def reserve(self, request: Request) -> tuple[int, int]:
        """The source and the target of a burst. They differ, since a burst may run past the completion's end."""
        self._passed[request].append(source := self._held.pop(request))
        return source, self._allocate()

    def commit(self, request: Request, target: int) -> None:
        """The burst has left in `target` the state at the end of the request's path."""
        if (slot := int(request.path[-1])) in self._states:
            self._free.append(target)
        else:
            self._register(slot, target)
        self._held[request] = self._pin(self._states[slot])

    def release(self, request: Request) -> None:
        """Of its states, the last one within its tokens stays."""
        beyond = len(request.path) - len(request.tokens)
        states = [(state, beyond < 0) for state in self._passed.pop(request, [])]
        states += [(self._held.pop(request), beyond > 0)] if request in self._held else []
        for state, is_spent in states:
            if not is_spent and self._pins[state] > sum(state == each for each, _ in states):
                self._shared.add(state)
            self._unpin(state, is_spent=is_spent and (state, False) not in states)

    def forget(self, slot: int) -> None:
        """The slot has been evicted."""
        if slot in self._states:
            self._drop(self._states[slot])

    def _share(self, slot: int, request: Request, moves: StateMoves) -> None:
        spare = self.capacity - RESERVED_STATES - 2 * self.max_sequences
        if slot not in self._states and slot in moves.rows and moves.extra < spare:
            self._passed[request].append(self._pin_at(slot, moves))
            moves.extra += 1
        if slot in self._states:
            self._shared.add(self._states[slot])

    def _pin_at(self, slot: int, moves: StateMoves) -> int:
        if slot not in self._states:
            moves.targets[slot] = self._allocate()
            self._register(slot, moves.targets[slot])
        return self._pin(self._states[slot])

    def _register(self, slot: int, state: int) -> None:
        self._states[slot], self._slots[state] = state, slot

    def _pin(self, state: int) -> int:
        self._pins[state] += 1
        self._evictable.pop(state, None)
        return state

    def _unpin(self, state: int, *, is_spent: bool) -> None:
        self._pins[state] -= 1
        if not self._pins[state]:
            self._evictable[state] = None
            if is_spent and state not in self._shared:
                self._drop(state)

    def _drop(self, state: int) -> None:
        del self._states[self._slots.pop(state)], self._evictable[state]
        self._shared.discard(state)
        self._free.append(state)

    def _allocate(self) -> int:
        if not self._free:
            self._drop(next(iter(self._evictable)))
        return self._free.pop()
