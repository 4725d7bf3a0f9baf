"""Backpressure: which puts are admitted to the store, and which wait for capacity. No I/O and no clock.

The bytes held never exceed the capacity. Additions, which add fields to existing rows, have priority, and new rows
leave a sixteenth of the capacity free for them. Otherwise producers could fill the store with rows that no stage can
finish. A put may overtake the first in the queue only with bytes that were already free when that one became first, so
a large put can't starve.
"""

from collections import OrderedDict
from collections.abc import Hashable
from itertools import islice
from typing import Generic, TypeVar

from tidemill.store.errors import StoreError

Ticket = TypeVar("Ticket", bound=Hashable)

# How many waiting puts are checked for one that fits, so that a clear costs the same however many wait.
_LOOK_AHEAD = 64


class AdmissionQueue(Generic[Ticket]):
    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.held = 0
        self._additions: dict[Ticket, int] = OrderedDict()
        self._new_rows: dict[Ticket, int] = OrderedDict()
        self._first: Ticket | None = None
        self._spare = 0

    def try_acquire(self, size: int, is_addition: bool) -> bool:
        """Acquire the bytes if that needs no wait. Returns whether it did."""
        if size > self.capacity_bytes:
            raise StoreError(
                f"This put has {size:,} bytes, and the store holds at most {self.capacity_bytes:,}. "
                "Put fewer rows at once, or raise capacity_bytes."
            )
        return self._admit(size, is_addition, is_first=self._first is None)

    def acquire_or_enqueue(self, ticket: Ticket, size: int, is_addition: bool) -> bool:
        """Returns True if the bytes were acquired, and False if the ticket now waits for them."""
        if self.try_acquire(size, is_addition):
            return True
        (self._additions if is_addition else self._new_rows)[ticket] = size
        self._update_first()
        return False

    def withdraw(self, ticket: Ticket) -> list[Ticket]:
        """Remove a ticket from the queue. Returns the tickets that are admitted as a result."""
        self._additions.pop(ticket, None)
        self._new_rows.pop(ticket, None)
        return self._advance() if ticket == self._first else []

    def release(self, size: int) -> list[Ticket]:
        """Returns the tickets that are admitted as a result."""
        self.held -= min(size, self.held)
        return self._advance()

    def _advance(self) -> list[Ticket]:
        admitted: list[Ticket] = []
        self._update_first()
        for waiting in (self._additions, self._new_rows):
            while tickets := [
                ticket for ticket in list(islice(waiting, _LOOK_AHEAD)) if self._admit_from(waiting, ticket)
            ]:
                admitted += tickets
        return admitted

    def _admit_from(self, waiting: dict[Ticket, int], ticket: Ticket) -> bool:
        if is_admitted := self._admit(waiting[ticket], waiting is self._additions, is_first=ticket == self._first):
            del waiting[ticket]
            self._update_first()
        return is_admitted

    def _admit(self, size: int, is_addition: bool, *, is_first: bool) -> bool:
        limit = self.capacity_bytes - (self.capacity_bytes // 16 if self.held and not is_addition else 0)
        if self.held + size > limit or not (is_first or is_addition or size <= self._spare):
            return False
        self.held += size
        self._spare -= size
        return True

    def _update_first(self) -> None:
        if (first := next(iter(self._additions or self._new_rows), None)) != self._first:
            self._first, self._spare = first, self.capacity_bytes - self.held
