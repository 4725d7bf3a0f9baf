"""The store's client. Every call has an async twin, and any thread or event loop may use the same client."""

import math
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, Self

from tidemill.store import consuming, reading, writing
from tidemill.store.address import Address
from tidemill.store.codec.columns import Column, from_cells, to_tensordict
from tidemill.store.errors import StoreError
from tidemill.store.meta import BatchMeta
from tidemill.store.pool import Pool
from tidemill.store.route import Route
from tidemill.store.samplers import Sampler
from tidemill.store.stats import Stats
from tidemill.store.writing import Group, NewRows


class Client:
    def __init__(self, address: str, shared_memory: bool) -> None:
        self._reconnect = partial(connect, address, shared_memory=shared_memory)
        self._route = Route(Address.parse(address), shared_memory=shared_memory)
        self._pool = Pool(self._route.address)
        weakref.finalize(self, self._pool.close)

    def put(
        self,
        data: Mapping[str, Any],
        *,
        global_step: int | None = None,
        metadata: BatchMeta | None = None,
        group: Group | Sequence[Group] | None = None,
        policy_version: int | Sequence[int] | None = None,
        timeout: float | None = 60,
    ) -> BatchMeta:
        """Write new rows of `global_step`, or fields of the rows of `metadata`: all of it or nothing.

        `data` is a TensorDict, or a mapping from field names to tensors and lists. New rows may be given a `group` and
        a `policy_version` for the samplers, one for all or one each. A full store makes it wait, up to `timeout`.
        """
        new = NewRows(global_step, group, policy_version)
        return self._pool.run(writing.put(self._route, data, new, metadata, _seconds(timeout)))

    def get_meta(
        self,
        data_fields: Sequence[str],
        batch_size: int,
        global_step: int,
        task_name: str,
        timeout: float | None = 60,
        *,
        sampler: Sampler | None = None,
        min_version: int | None = None,
        max_version: int | None = None,
    ) -> BatchMeta:
        """Wait for `batch_size` rows that have all the fields and are new to `task_name`, and lease them.

        They stay this client's until they are acknowledged or released, or the client is closed, dies or falls silent.
        """
        wish = consuming.wish_for(data_fields, batch_size, sampler, (min_version, max_version))
        return self._pool.run(consuming.get_meta(self._route, wish, global_step, task_name, _seconds(timeout), sampler))

    def get_data(self, meta: BatchMeta) -> Any:
        """The rows as a TensorDict of the caller's own, in the order of `meta`."""
        return to_tensordict(self._pool.run(reading.read(self._route, meta)), len(meta))

    def get_columns(self, meta: BatchMeta) -> dict[str, Column]:
        """As `get_data`, but a plain dict, in which ragged fields and plain values are lists."""
        return from_cells(self._pool.run(reading.read(self._route, meta)), nested=False)

    def ack(self, meta: BatchMeta) -> None:
        """Finish rows that `get_meta` gave, so that their task name never gets them again. Any client may."""
        self._pool.run(consuming.settle(self._route, meta, finished=True))

    def release(self, meta: BatchMeta) -> None:
        """Give back those of the rows that are still leased, for the next consumer."""
        self._pool.run(consuming.settle(self._route, meta, finished=False))

    def clear(self, meta: BatchMeta | None = None, *, global_step: int | None = None) -> None:
        """Remove some rows, or all those of a step."""
        self._pool.run(consuming.clear(self._route, meta, global_step))

    def lost_rows(self, global_step: int) -> list[int]:
        """The rows of a step that went with a dead unit, and have not been cleared since."""
        return self._pool.run(consuming.lost_rows(self._route, global_step))

    def stats(self) -> Stats:
        """Counts, bytes and waits."""
        return self._pool.run(consuming.stats(self._route))

    async def put_async(
        self,
        data: Mapping[str, Any],
        *,
        global_step: int | None = None,
        metadata: BatchMeta | None = None,
        group: Group | Sequence[Group] | None = None,
        policy_version: int | Sequence[int] | None = None,
        timeout: float | None = 60,
    ) -> BatchMeta:
        new = NewRows(global_step, group, policy_version)
        return await self._pool.run_async(writing.put(self._route, data, new, metadata, _seconds(timeout)))

    async def get_meta_async(
        self,
        data_fields: Sequence[str],
        batch_size: int,
        global_step: int,
        task_name: str,
        timeout: float | None = 60,
        *,
        sampler: Sampler | None = None,
        min_version: int | None = None,
        max_version: int | None = None,
    ) -> BatchMeta:
        wish = consuming.wish_for(data_fields, batch_size, sampler, (min_version, max_version))
        exchange = consuming.get_meta(self._route, wish, global_step, task_name, _seconds(timeout), sampler)
        return await self._pool.run_async(exchange)

    async def get_data_async(self, meta: BatchMeta) -> Any:
        return to_tensordict(await self._pool.run_async(reading.read(self._route, meta)), len(meta))

    async def get_columns_async(self, meta: BatchMeta) -> dict[str, Column]:
        return from_cells(await self._pool.run_async(reading.read(self._route, meta)), nested=False)

    async def ack_async(self, meta: BatchMeta) -> None:
        await self._pool.run_async(consuming.settle(self._route, meta, finished=True))

    async def release_async(self, meta: BatchMeta) -> None:
        await self._pool.run_async(consuming.settle(self._route, meta, finished=False))

    async def clear_async(self, meta: BatchMeta | None = None, *, global_step: int | None = None) -> None:
        await self._pool.run_async(consuming.clear(self._route, meta, global_step))

    async def lost_rows_async(self, global_step: int) -> list[int]:
        return await self._pool.run_async(consuming.lost_rows(self._route, global_step))

    async def stats_async(self) -> Stats:
        return await self._pool.run_async(consuming.stats(self._route))

    def close(self) -> None:
        """Disconnect, once no call is in progress. That ends this client's leases. A later call connects again."""
        self._pool.close()
        self._route.attachments.forget()
        self._route.buffers.free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reconnect, ()


def connect(address: str, *, shared_memory: bool = True) -> Client:
    """A client of the store whose server has this `address`. Without `shared_memory`, all goes over TCP."""
    return Client(address, shared_memory)


def _seconds(timeout: float | None) -> float:
    if timeout is not None and not (isinstance(timeout, int | float | Real) and float(timeout) >= 0):
        raise StoreError(f"timeout is a number of seconds, or None to wait for good, and not {timeout!r:.80}.")
    return math.inf if timeout is None else float(timeout)
