"""Continuous batching: which tokens the next forward pass computes. No tensors.

Every request is either waiting, with no slots, or running. Requests run in the order they came. When the cache is
full, the newest running one is preempted (it releases its slots and waits again), so the oldest always advances.

A model with recurrent layers computes again the cached tokens that follow the last slot with a state.
"""

from collections import deque
from dataclasses import dataclass, field

from tidemill.engine.prefix_cache import PrefixCache
from tidemill.engine.request import Request
from tidemill.engine.state_cache import StateCache, StateMoves
from tidemill.model.attention.spans import Span


@dataclass
class ScheduledBatch:
    """The work of one forward pass."""

    tokens: list[int] = field(default_factory=list)
    """The rows of the pass, span after span."""
    spans: list[Span] = field(default_factory=list)
    ready: list[Request] = field(default_factory=list)
    """Requests with every token in the cache once the pass has run, so that their next can be sampled."""
    states: StateMoves = field(default_factory=StateMoves)


@dataclass(frozen=True)
class SlotReservation:
    """Slots for the tokens of a burst, which are yet to be sampled."""

    slots: dict[Request, list[int]]
    """Every request has the same number."""
    padding_slot: int
    """A slot that a CUDA graph's padding rows write to, and that nothing reads."""
    states: list[tuple[int, int]]
    """With recurrent layers, the state that each request starts from and the one that it ends in."""


class Batcher:
    """A request must fit in the cache on its own. `states` is how many are stored, and 0 without recurrent layers."""

    def __init__(self, cache_tokens: int, max_sequences: int, max_step_tokens: int, states: int = 0) -> None:
        self._start_caches(cache_tokens, states)
        self._max_sequences = min(max_sequences, self._states.max_sequences) if self._states else max_sequences
        self._max_step_tokens = max_step_tokens
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def remove(self, request: Request) -> None:
        (self._running if request in self._running else self._waiting).remove(request)
        self._release(request)

    def clear_cache(self) -> None:
        """Empty the cache. Running requests will compute their tokens again."""
        while self._running:
            self._preempt_newest()
        self._start_caches(self._cache.capacity, self._states.capacity if self._states else 0)

    def enlarge_cache(self, tokens: int) -> None:
        self._cache.capacity = tokens

    def schedule(self) -> ScheduledBatch:
        batch = ScheduledBatch()
        if self._states:
            self._states.settle()
        index = 0
        while index < len(self._running) or self._admit(batch):
            if not self._advance(self._running[index], batch):
                break
            index += 1
        return batch

    def reserve(self, batch: ScheduledBatch, most: int) -> SlotReservation | None:
        """Reserve up to `most` slots for each request. None if fewer than two fit, or a prefill is pending."""
        if not batch.ready or len(batch.ready) < len(self._running) or (self._waiting and not self._budget(batch)):
            return None
        if (count := min(most, (self._cache.available - 1) // len(batch.ready))) < 2:
            return None
        slots = {request: self._cache.allocate(count) for request in batch.ready}
        (padding_slot,), states = self._cache.allocate(1), []
        if self._states:
            self._states.settle()
            states = [self._states.reserve(request) for request in batch.ready]
        return SlotReservation(slots, padding_slot, states)

    def commit(self, reservation: SlotReservation, tokens: list[list[int]]) -> None:
        """Record the tokens that the reserved slots hold. A request must take all of its own, or be removed."""
        for (request, slots), own in zip(reservation.slots.items(), tokens, strict=True):
            request.path = self._cache.insert(request.path, own, slots)
        self._cache.free(reservation.padding_slot)
        if self._states:
            for request, (_, target) in zip(reservation.slots, reservation.states, strict=True):
                self._states.commit(request, target)

    def _start_caches(self, tokens: int, states: int) -> None:
        self._states = StateCache(states) if states else None
        self._cache = PrefixCache(tokens, self._states.forget) if self._states else PrefixCache(tokens)

    def _match(self, request: Request, batch: ScheduledBatch) -> int:
        """Take the request's path as far as it can go on from. Returns how many of its tokens have slots."""
        found = self._cache.look_up(request.path, request.tokens)
        cached = len(request.path) + len(found)
        usable = found[: self._states.resumable(found, batch.states)] if self._states and found else found
        request.path = self._cache.take(request.path, usable)
        return cached

    def _admit(self, batch: ScheduledBatch) -> bool:
        if not self._waiting or len(self._running) >= self._max_sequences:
            return False
        request = self._waiting[0]
        self._match(request, batch)
        missing = request.tokens[len(request.path) :]
        # The running requests each need a slot for their next token.
        needed = self._cache.needed(request.path, missing) + len(self._running)
        if needed > self._cache.available or (missing and not self._budget(batch)):
            self._release(request)
            return False
        self._running.append(self._waiting.popleft())
        return True

    def _advance(self, request: Request, batch: ScheduledBatch) -> bool:
        """Add the request's uncached tokens to the batch, within the token budget. False if it was preempted."""
        # This also finds slots given out earlier in this batch: every layer writes all its rows before it reads.
        cached, start = self._match(request, batch), len(request.path)
        tokens = request.tokens[start : start + self._budget(batch)]
        while self._cache.needed(request.path, tokens) > self._cache.available:
            if self._preempt_newest() is request:
                return False
        if tokens:
            request.path = self._cache.extend(request.path, tokens)
            batch.tokens += tokens
            batch.spans.append(Span(request.path, len(tokens)))
        if self._states:
            self._states.follow(request, start, cached, batch.states)
        if len(request.path) == len(request.tokens):
            batch.ready.append(request)
        return True

    def _budget(self, batch: ScheduledBatch) -> int:
        return self._max_step_tokens - len(batch.tokens)

    def _preempt_newest(self) -> Request:
        request = self._running.pop()
        self._release(request)
        self._waiting.appendleft(request)
        return request

    def _release(self, request: Request) -> None:
        if self._states:
            self._states.release(request)
        self._cache.release(request.path)
        request.path = request.path[:0]
