"""The store's client, which any threads and event loops may share.

Each call is written once, as an operation that does no I/O (see `protocol.transport`). `_blocking` makes the method of
that name from it, which returns the operation's result, and `_async_twin` makes the coroutine.
"""

import inspect
import math
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial, wraps
from numbers import Real
from typing import Any, Concatenate, ParamSpec, Self

from tidemill.store.client import leasing, reading, writing
from tidemill.store.client.context import ClientContext, checked_name, integer
from tidemill.store.client.transport_pool import TransportPool
from tidemill.store.client.writing import Group, NewRows
from tidemill.store.codec.columns import Cells, Column, from_cells, to_tensordict
from tidemill.store.errors import StoreError, UnavailableError
from tidemill.store.meta import BatchMeta, pick
from tidemill.store.protocol import wire
from tidemill.store.protocol.address import Address
from tidemill.store.protocol.connection import StoreRequest
from tidemill.store.protocol.transport import Operation, Result
from tidemill.store.samplers import Sampler
from tidemill.store.stats import Stats, total

_Arguments = ParamSpec("_Arguments")
_Method = Callable[Concatenate["Client", _Arguments], Result]


def _blocking(operation: _Method[_Arguments, Operation[Result]]) -> _Method[_Arguments, Result]:
    """Turn a method that returns an operation into one that runs it and returns its result."""

    @wraps(operation)
    def method(self: "Client", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Result:
        return self._transports.run(operation(self, *args, **kwargs))

    return method


def _async_twin(blocking: _Method[_Arguments, Result]) -> _Method[_Arguments, Coroutine[Any, Any, Result]]:
    """The method that runs the same operation as a `_blocking` one, on the caller's event loop."""
    operation = inspect.unwrap(blocking)

    @wraps(operation)
    async def method(self: "Client", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Result:
        return await self._transports.run_async(operation(self, *args, **kwargs))

    method.__name__ += "_async"  # a bound method is pickled by its name
    method.__qualname__ += "_async"
    return method


class Client:
    def __init__(self, address: str, shared_memory: bool) -> None:
        self._reconnect = partial(connect, address, shared_memory=shared_memory)
        self._context = ClientContext(Address.parse(address), shared_memory=shared_memory)
        self._transports = TransportPool(self._context.address.token)
        weakref.finalize(self, self._transports.close)

    @_blocking
    def put(
        self,
        data: Mapping[str, Any],
        *,
        global_step: int | None = None,
        metadata: BatchMeta | None = None,
        group: Group | Sequence[Group] | None = None,
        policy_version: int | Sequence[int] | None = None,
        timeout: float | None = 60,
    ) -> Operation[BatchMeta]:
        """Write new rows of `global_step`, or fields of the rows of `metadata`: all of it or nothing.

        `data` is a TensorDict, or a mapping from field names to tensors and lists. New rows may be given a `group` and
        a `policy_version` for the samplers, one for all or one each. A full store makes it wait, up to `timeout`.
        """
        new = NewRows(global_step, group, policy_version)
        return writing.put(self._context, data, new, metadata, _seconds(timeout))

    @_blocking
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
    ) -> Operation[BatchMeta]:
        """Wait for `batch_size` rows that have all the fields and are new to `task_name`, and lease them.

        The lease lasts until the rows are acknowledged or released, or this client closes, dies or stops responding.
        """
        query = leasing.row_query(data_fields, batch_size, sampler, (min_version, max_version))
        step, task_name = integer(global_step, "global_step"), checked_name(task_name, "task_name")
        if callable(sampler):
            offer = wire.Offer(_seconds(timeout), step, task_name, query)
            reply = yield from leasing.sample(self._context, offer, sampler)
        else:
            lease = wire.Lease(_seconds(timeout), step, task_name, query)
            reply = (yield from self._context.call(step, lease)).checked()
        return self._context.meta(step, reply, list(query.fields), task_name)

    @_blocking
    def get_data(self, meta: BatchMeta) -> Operation[Any]:
        """A copy of the rows as a TensorDict, in the order of `meta`."""
        return to_tensordict((yield from reading.read(self._context, meta)), len(meta))

    @_blocking
    def get_columns(self, meta: BatchMeta) -> Operation[dict[str, Column]]:
        """As `get_data`, but a plain dict, in which ragged fields and plain values are lists."""
        return from_cells((yield from reading.read(self._context, meta)), nested=False)

    @_blocking
    def _get_cells(self, meta: BatchMeta) -> Operation[dict[str, Cells]]:
        """The rows as the store keeps them, which `put` takes too. Neither then imports torch."""
        return reading.read(self._context, meta)

    @_blocking
    def ack(self, meta: BatchMeta) -> Operation[None]:
        """Acknowledge leased rows, so that their task name never gets them again. Any client may do it."""
        return leasing.settle(self._context, meta, finished=True)

    @_blocking
    def release(self, meta: BatchMeta) -> Operation[None]:
        """End the leases that are still held on these rows, so that they go to the next consumer."""
        return leasing.settle(self._context, meta, finished=False)

    @_blocking
    def clear(self, meta: BatchMeta | None = None, *, global_step: int | None = None) -> Operation[None]:
        """Remove some rows, or all those of a step."""
        if (global_step is None) == (meta is None):
            raise StoreError("Give clear either some rows' metadata or a global_step.")
        if meta is None:
            calls = [wire.Clear(integer(global_step, "global_step"))]
        else:
            calls = [wire.Clear(step, pick(meta.rows, at)) for step, at in self._context.by_step(meta).items()]
        return self._context.call_all(calls)

    @_blocking
    def lost_rows(self, global_step: int) -> Operation[list[int]]:
        """The rows of a step that were lost with a dead unit, and have not been cleared since."""
        step = integer(global_step, "global_step")
        return (yield from self._context.call(step, wire.ListLost(step))).checked().rows

    @_blocking
    def stats(self) -> Operation[Stats]:
        """The store's counts of rows, bytes and waiting calls."""
        responses = yield [StoreRequest(each, wire.GetStats()) for each in self._context.address.controllers]
        return total([part for response in responses if (part := response.checked().stats)])

    @_blocking
    def _probe(self) -> Operation[None]:
        """Raises `UnavailableError` unless every process answers, and no controller has lost a unit."""
        address = self._context.address
        requests = [StoreRequest(each, wire.GetStats()) for each in address.controllers]
        for response in (yield [*requests, *(StoreRequest(each, wire.Verify([])) for each in address.units)]):
            stats = response.checked().stats
            if stats and (lost := [unit.endpoint for unit in stats.units if not unit.alive]):
                raise UnavailableError(f"The store has lost its unit at {lost[0]}.")

    put_async = _async_twin(put)
    get_meta_async = _async_twin(get_meta)
    get_data_async = _async_twin(get_data)
    get_columns_async = _async_twin(get_columns)
    _get_cells_async = _async_twin(_get_cells)
    ack_async = _async_twin(ack)
    release_async = _async_twin(release)
    clear_async = _async_twin(clear)
    lost_rows_async = _async_twin(lost_rows)
    stats_async = _async_twin(stats)
    _probe_async = _async_twin(_probe)

    def close(self) -> None:
        """Disconnect, which ends this client's leases. No call may be in progress. A later call connects again."""
        self._transports.close()
        self._context.mapped_units.forget()
        self._context.buffers.clear()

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
        raise StoreError(f"timeout is a number of seconds, or None to wait forever, and not {timeout!r:.80}.")
    return math.inf if timeout is None else float(timeout)
