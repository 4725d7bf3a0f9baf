"""The store's client. Every call has an async twin, and any thread or event loop may use the same client."""

import asyncio
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tidemill.store import exchanges, wire
from tidemill.store.columns import Column, to_tensordict
from tidemill.store.meta import BatchMeta
from tidemill.store.transport import AsyncTransport, BlockingTransport


class Client:
    def __init__(self, address: str) -> None:
        wire.parse_address(address)
        self._address = address
        self._by_thread: dict[int, BlockingTransport] = {}
        self._by_loop: dict[asyncio.AbstractEventLoop, AsyncTransport] = {}

    def put(
        self, data: Mapping[str, Any], *, global_step: int | None = None, metadata: BatchMeta | None = None
    ) -> BatchMeta:
        """Write new rows of `global_step`, or more fields of the rows of `metadata`: all of it or nothing.

        `data` is a TensorDict, or a mapping from field names to tensors and lists.
        """
        return self._blocking().run(exchanges.put(data, global_step, metadata))

    def get_meta(
        self, data_fields: Sequence[str], batch_size: int, global_step: int, task_name: str, timeout: float = 60
    ) -> BatchMeta:
        """Wait for `batch_size` rows that have all the fields and are new to `task_name`, and lease them."""
        return self._blocking().run(exchanges.get_meta(data_fields, batch_size, global_step, task_name, timeout))

    def get_data(self, meta: BatchMeta) -> Any:
        """The rows as a TensorDict of the caller's own, in the order of `meta`."""
        return to_tensordict(*self._blocking().run(exchanges.get(meta)), len(meta))

    def get_columns(self, meta: BatchMeta) -> dict[str, Column]:
        """As `get_data`, but a plain dict, in which ragged fields and plain values are lists."""
        return self._blocking().run(exchanges.get(meta))[1]

    def ack(self, meta: BatchMeta) -> None:
        """End the lease of rows that `get_meta` gave."""
        self._blocking().run(exchanges.ack(meta))

    def clear(self, meta: BatchMeta | None = None, *, global_step: int | None = None) -> None:
        """Remove some rows, or all those of a step."""
        self._blocking().run(exchanges.clear(meta, global_step))

    async def put_async(
        self, data: Mapping[str, Any], *, global_step: int | None = None, metadata: BatchMeta | None = None
    ) -> BatchMeta:
        return await self._async().run(exchanges.put(data, global_step, metadata))

    async def get_meta_async(
        self, data_fields: Sequence[str], batch_size: int, global_step: int, task_name: str, timeout: float = 60
    ) -> BatchMeta:
        return await self._async().run(exchanges.get_meta(data_fields, batch_size, global_step, task_name, timeout))

    async def get_data_async(self, meta: BatchMeta) -> Any:
        return to_tensordict(*await self._async().run(exchanges.get(meta)), len(meta))

    async def get_columns_async(self, meta: BatchMeta) -> dict[str, Column]:
        return (await self._async().run(exchanges.get(meta)))[1]

    async def ack_async(self, meta: BatchMeta) -> None:
        await self._async().run(exchanges.ack(meta))

    async def clear_async(self, meta: BatchMeta | None = None, *, global_step: int | None = None) -> None:
        await self._async().run(exchanges.clear(meta, global_step))

    def close(self) -> None:
        """Close the sockets, once no call is in progress. A later call opens new ones."""
        for transport in [*self._by_thread.values(), *self._by_loop.values()]:
            transport.close()
        self._by_thread.clear()
        self._by_loop.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _blocking(self) -> BlockingTransport:
        if (thread := threading.get_ident()) not in self._by_thread:
            self._by_thread[thread] = BlockingTransport(self._address)
        return self._by_thread[thread]

    def _async(self) -> AsyncTransport:
        if (loop := asyncio.get_running_loop()) not in self._by_loop:
            for closed in [each for each in self._by_loop if each.is_closed()]:
                self._by_loop.pop(closed).close()
            self._by_loop[loop] = AsyncTransport(self._address)
        return self._by_loop[loop]


def connect(address: str) -> Client:
    """A client of the store whose server has this `address`."""
    return Client(address)
