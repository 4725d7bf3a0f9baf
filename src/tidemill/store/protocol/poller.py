"""The loop of a blocking call: it waits for descriptors in the calling thread, and runs their callbacks."""

import math
import select
from collections.abc import Callable

from tidemill.core.process.waiting import SIGNAL_CHECK_S


class Poller:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._writers: dict[int, Callable[[], object]] = {}

    def add_reader(self, descriptor: int, callback: Callable[[], object]) -> None:
        self._readers[descriptor] = callback
        self._register(descriptor)

    def add_writer(self, descriptor: int, callback: Callable[[], object]) -> None:
        self._writers[descriptor] = callback
        self._register(descriptor)

    def remove_reader(self, descriptor: int) -> None:
        if self._readers.pop(descriptor, None):
            self._register(descriptor)

    def remove_writer(self, descriptor: int) -> None:
        if self._writers.pop(descriptor, None):
            self._register(descriptor)

    def run_once(self, timeout_s: float) -> None:
        """It may return early with nothing done."""
        for descriptor, events in self._poll.poll(math.ceil(1000 * min(timeout_s, SIGNAL_CHECK_S))):
            if events & ~select.POLLOUT and descriptor in self._readers:
                self._readers[descriptor]()
            if events & ~select.POLLIN and descriptor in self._writers:
                self._writers[descriptor]()

    def _register(self, descriptor: int) -> None:
        if events := select.POLLIN * (descriptor in self._readers) | select.POLLOUT * (descriptor in self._writers):
            self._poll.register(descriptor, events)
        else:
            self._poll.unregister(descriptor)
