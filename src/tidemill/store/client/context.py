"""The state and the checks that all of a client's operations share."""

from collections.abc import Sequence
from operator import index
from typing import Any

from tidemill.store.client.buffers import BufferPool
from tidemill.store.errors import LostRowsError, StaleRowsError, StoreError
from tidemill.store.meta import BatchMeta, positions_by_key
from tidemill.store.protocol import wire
from tidemill.store.protocol.address import Address
from tidemill.store.protocol.connection import StoreRequest
from tidemill.store.protocol.shared_memory import MappedUnits
from tidemill.store.protocol.transport import Operation, Result
from tidemill.store.protocol.wire import ReplyHeader, Response


class ClientContext:
    def __init__(self, address: Address, *, shared_memory: bool) -> None:
        self.address = address
        self.mapped_units = MappedUnits(address.token, enabled=shared_memory)
        self.buffers = BufferPool()

    def check(self, meta: BatchMeta) -> None:
        if not isinstance(meta, BatchMeta):
            raise StoreError(f"Rows are named by what put or get_meta returned, and not by {meta!r:.80}.")
        if len(meta) and meta._store != self.address.store_id:
            raise StaleRowsError("These rows are of another store, or this client has the wrong token.")

    def by_step(self, meta: BatchMeta) -> dict[int, Sequence[int]]:
        self.check(meta)
        wire.check_cells(1, len(meta))
        return positions_by_key(meta._steps)

    def meta(self, step: int, reply: ReplyHeader, fields: list[str], task_name: str | None = None) -> BatchMeta:
        count = len(reply.rows)
        return BatchMeta(
            rows=reply.rows,
            fields=fields,
            task_name=task_name,
            _steps=[step] * count,
            _units=reply.units,
            _leases=[reply.number] * count,
            _store=self.address.store_id,
        )

    def call(self, step: int, call: wire.CallHeader, *, reconnects: bool = False) -> Operation[Response]:
        """Call the step's controller. If the call is interrupted, the controller undoes it."""
        request = StoreRequest(self.address.controller_of(step), call, reconnects=reconnects)
        return cancel_on_error(request, _send(request))

    def call_all(self, calls: Sequence[wire.Settle | wire.Clear], *, reconnects: bool = False) -> Operation[None]:
        """Send each call to its step's controller, and raise the first failure."""
        requests = [StoreRequest(self.address.controller_of(call.step), call, reconnects=reconnects) for call in calls]
        for response in (yield requests):
            response.checked()

    def to_unit(
        self, unit: int, call: wire.CallHeader, *payload: wire.Bytes, into: memoryview | None = None
    ) -> StoreRequest:
        return StoreRequest(self.address.units[unit], call, payload, into)

    def check_units(self, units: Sequence[int], responses: Sequence[Response], meta: BatchMeta) -> None:
        """Raise the first failure among the units' responses. If a unit is unavailable, its rows of `meta` are lost."""
        if unavailable := {
            unit for unit, each in zip(units, responses, strict=True) if each.reply.error == "unavailable"
        }:
            for unit in unavailable:
                self.mapped_units.forget(unit)
            rows = [row for row, unit in zip(meta.rows, meta._units, strict=True) if unit in unavailable]
            where = " and ".join(self.address.units[unit] for unit in sorted(unavailable))
            cause = f"the storage unit at {where} has died, or can't be reached"
            raise LostRowsError(f"{len(rows)} of these {len(meta)} rows are lost: {cause}.", rows)
        for response in responses:
            response.checked()


def integer(value: Any, name: str) -> int:
    try:
        if abs(number := index(value)) < 2**63:
            return number
    except TypeError:
        pass
    raise StoreError(f"{name} must be an integer of at most 64 bits, and not {value!r:.80}.")


def checked_name(value: Any, name: str) -> str:
    if not isinstance(value, str) or len(value) > wire.MAX_NAME:
        raise StoreError(f"{name} must be a string of at most {wire.MAX_NAME} characters, and not {value!r:.80}.")
    return str(value)


def _send(request: StoreRequest) -> Operation[Response]:
    return (yield [request])[0]


def cancel_on_error(request: StoreRequest, operation: Operation[Result]) -> Operation[Result]:
    """If the operation is interrupted or fails, the store undoes `request`, even one that it has just granted."""
    try:
        return (yield from operation)
    except GeneratorExit:
        raise
    except BaseException:
        yield [StoreRequest(request.to, wire.Cancel(request.number))]
        raise
