"""What a client says to whom, for each of its calls. No I/O, so that plain and async clients share all of it.

An exchange is a generator. It yields requests that may be sent together, and is sent their replies, or has the
first failure raised in it.
"""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from tidemill.store import wire
from tidemill.store.columns import Column, from_cells, to_cells
from tidemill.store.meta import BatchMeta
from tidemill.store.wire import Bytes, FieldType, Reply, StaleRowsError, StoreError

CONTROLLER = -1


class Request(NamedTuple):
    to: int
    """A unit's number, or `CONTROLLER`."""
    call: wire.Call
    payload: Sequence[Bytes] = ()


Response = tuple[Reply, list[bytes]]
Result = TypeVar("Result")
Exchange = Generator[list[Request], list[Response], Result]


def put(data: Mapping[str, Any], step: int | None, metadata: BatchMeta | None) -> Exchange[BatchMeta]:
    """Reserve, write, commit: nothing is visible before the last, so a put is all or nothing."""
    if (step is None) == (metadata is None):
        raise StoreError("Give put either global_step, for new rows, or metadata, for more fields of existing ones.")
    types, columns = {}, []
    for name, column in data.items():
        types[name], cells = to_cells(name, column)
        columns.append(cells)
    if len({len(cells) for cells in columns}) > 1:
        counts = ", ".join(f'"{name}" has {len(cells)}' for name, cells in zip(types, columns, strict=True))
        raise StoreError(f"Every field needs the same number of rows, but {counts}.")

    sizes = [sum(map(len, row)) for row in zip(*columns, strict=True)]
    meta = yield from _ask(wire.Reserve(types, sizes, step, None if metadata is None else metadata.rows))
    yield [
        Request(
            unit,
            wire.Write(meta.select(places).rows, types),
            [frame for cells in columns for frame in wire.join_cells([cells[place] for place in places])],
        )
        for unit, places in meta.places_by_unit().items()
    ]
    try:
        yield from _ask(wire.Commit(meta.rows, meta.fields))
    except StaleRowsError:
        # Rows were cleared while we wrote. New rows are ours to take back, or the units would keep them for good.
        if metadata is None:
            yield from _drop(meta)
        raise
    return meta


def get_meta(fields: Sequence[str], count: int, step: int, task_name: str, timeout_s: float) -> Exchange[BatchMeta]:
    if count < 1 or not fields or isinstance(fields, str):
        raise StoreError("get_meta needs a list of data_fields, and a batch_size of at least 1.")
    return (yield from _ask(wire.Lease(list(fields), count, step, task_name, timeout_s)))


def get(meta: BatchMeta) -> Exchange[tuple[dict[str, FieldType], dict[str, Column]]]:
    if not len(meta):
        return {}, {}
    by_unit = meta.places_by_unit()
    responses = yield [Request(unit, wire.Read(meta.select(at).rows, meta.fields)) for unit, at in by_unit.items()]
    types = responses[0][0].fields
    ordered: list[list[Bytes]] = [[b""] * len(meta) for _ in meta.fields]
    for places, (reply, payload) in zip(by_unit.values(), responses, strict=True):
        if reply.fields != types:
            raise StoreError("These rows can't be read together: their fields have different types.")
        for column, cells in zip(ordered, wire.split_cells(payload, len(meta.fields), len(places)), strict=True):
            for place, cell in zip(places, cells, strict=True):
                column[place] = cell
    return types, {name: from_cells(types[name], cells) for name, cells in zip(meta.fields, ordered, strict=True)}


def ack(meta: BatchMeta) -> Exchange[None]:
    if meta.task_name is None:
        raise StoreError("Only rows that came from get_meta can be acknowledged.")
    yield from _ask(wire.Acknowledge(meta.rows, meta.task_name))


def clear(meta: BatchMeta | None, step: int | None) -> Exchange[None]:
    if (step is None) == (meta is None):
        raise StoreError("Give clear either some rows' metadata or a global_step.")
    cleared = yield from _ask(wire.Clear(step, meta.rows if meta else []))
    yield from _drop(cleared)


def _drop(meta: BatchMeta) -> Exchange[None]:
    yield [Request(unit, wire.Drop(meta.select(places).rows)) for unit, places in meta.places_by_unit().items()]


def _ask(call: wire.Call) -> Exchange[BatchMeta]:
    ((reply, _),) = yield [Request(CONTROLLER, call)]
    return reply.meta
