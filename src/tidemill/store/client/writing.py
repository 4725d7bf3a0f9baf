"""A client's side of a put.

A small put sends its values inline. A larger one gets addresses from the controller, writes its values there and
commits. The units expose nothing before that, so both kinds are atomic.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tidemill.core.errors import quote
from tidemill.store.client import copying
from tidemill.store.client.context import ClientContext, cancel_on_error, checked_name, integer
from tidemill.store.client.copying import Piece, Transfer
from tidemill.store.codec.columns import Cells, to_cells
from tidemill.store.errors import LostRowsError, StoreError
from tidemill.store.meta import BatchMeta, positions_by_key
from tidemill.store.protocol import wire
from tidemill.store.protocol.connection import StoreRequest
from tidemill.store.protocol.shared_memory import SharedFile
from tidemill.store.protocol.transport import Operation
from tidemill.store.protocol.wire import FieldType, ReplyHeader, Response

_INLINE_BYTES = 128 * 2**10

Group = str | int


class NewRows(NamedTuple):
    """The arguments of a put that apply only to new rows."""

    step: int | None
    group: Group | Sequence[Group] | None
    policy_version: int | Sequence[int] | None


def put(
    context: ClientContext, data: Mapping[str, Any], new: NewRows, metadata: BatchMeta | None, timeout_s: float
) -> Operation[BatchMeta]:
    if (new.step is None) == (metadata is None):
        raise StoreError("Give put either global_step, for new rows, or metadata, for more fields of existing ones.")
    cells = _encode(data, {})
    call = _header(context, cells, new, metadata)
    deadline = time.monotonic() + timeout_s
    call.timeout_s, has_adapted = timeout_s, False
    while True:
        call.types = {name: each.type for name, each in cells.items()}
        response = yield from _attempt(context, call, list(cells.values()), metadata)
        call.timeout_s = max(0.0, round(deadline - time.monotonic(), 3))
        if response.reply.types and not has_adapted:  # the rows may fit the ragged axis that the step already has
            cells, has_adapted = _encode(data, response.reply.types), True
        elif response.reply.error != "lost" or metadata is not None:  # new rows go to another unit
            break
    reply = response.checked()
    if metadata is not None:
        return metadata.select(fields=cells)
    return context.meta(call.step, reply, list(cells))


def _encode(data: Mapping[str, Any], known: dict[str, FieldType]) -> dict[str, Cells]:
    if not hasattr(data, "items"):
        raise StoreError(f"put takes a TensorDict, or a dict of columns, and not a {type(data).__name__}.")
    cells = {name: to_cells(name, column, known.get(name)) for name, column in data.items()}
    if len(counts := {len(each.sizes) for each in cells.values()}) > 1:
        each_has = ", ".join(f"{quote(name)} has {len(each.sizes)}" for name, each in cells.items())
        raise StoreError(f"Every field needs the same number of rows, but {each_has}.")
    if counts <= {0}:
        raise StoreError("A put needs at least one field and one row.")
    wire.check_cells(len(cells), counts.pop())
    return cells


def _header(context: ClientContext, cells: dict[str, Cells], new: NewRows, metadata: BatchMeta | None) -> wire.Put:
    count = len(next(iter(cells.values())).sizes)
    if metadata is None:
        step = integer(new.step, "global_step")
        groups = None if new.group is None else _labels(new.group, count, "group")
        versions = step if new.policy_version is None else _labels(new.policy_version, count, "policy_version")
        return wire.Put(0, step, {}, count, None, groups, versions, [])
    if new.group is not None or new.policy_version is not None:
        raise StoreError("A row gets its group and its policy_version when it is made, and not with later fields.")
    if len(metadata) != count:
        raise StoreError(f"There are values for {count} rows, but the metadata names {len(metadata)}.")
    if len(steps := context.by_step(metadata)) > 1:
        raise StoreError("One put adds fields to the rows of one step, and these are of several.")
    return wire.Put(0, next(iter(steps)), {}, count, metadata.rows)


def _labels(given: Any, count: int, name: str) -> list[Any]:
    """Broadcast `given` to one label for each row, and validate the labels."""
    given = given.tolist() if hasattr(given, "tolist") else given
    labels = list(given) if isinstance(given, list | tuple | range) else [given] * count
    if len(labels) != count:
        raise StoreError(f"{name} has {len(labels)} entries for {count} rows.")
    return [
        checked_name(each, name) if name == "group" and isinstance(each, str) else integer(each, name)
        for each in labels
    ]


def _attempt(
    context: ClientContext, call: wire.Put, cells: list[Cells], metadata: BatchMeta | None
) -> Operation[Response]:
    is_small = sum(len(each.values) for each in cells) <= _INLINE_BYTES
    is_inline = is_small and (metadata is None or len(set(metadata._units)) == 1)
    values = [b"".join([each.values.data for each in cells])] if is_inline else []
    sizes = wire.pack_table(each.sizes for each in cells)
    request = StoreRequest(context.address.controller_of(call.step), call, [sizes, *values])

    def send_and_commit() -> Operation[Response]:
        (response,) = yield [request]
        if is_inline or response.reply.error:
            return response
        shared = yield from _write(context, response.reply, cells, check)
        # A writer that was suspended has lost its connection, and only the reply "stale" lets it free its pages.
        (response,) = yield [StoreRequest(request.to, wire.Commit(request.number), reconnects=bool(shared))]
        for file, start, stop in shared if response.reply.error == "stale" else ():
            file.release(start, stop)  # this client may have written to the pages after the unit retired them
        return response

    def check(unit: int, response: Response) -> None:
        if response.reply.error == "unavailable":
            call.avoid = [*call.avoid, unit]
        context.check_units([unit], [response], metadata or BatchMeta())

    try:
        return (yield from cancel_on_error(request, send_and_commit()))
    except LostRowsError as error:
        return Response.failure(error)


def _write(
    context: ClientContext, placed: ReplyHeader, cells: list[Cells], check: Callable[[int, Response], None]
) -> Operation[list[tuple[SharedFile, int, int]]]:
    """Write the values to the units. Returns the ranges that were written through shared memory."""
    shared = []
    sizes = np.array([each.sizes for each in cells], np.int64)
    columns, offsets, remote = [each.values for each in cells], copying.offsets_of(sizes), []
    for unit, positions in positions_by_key(placed.units).items():
        start, unit_sizes = placed.starts[unit], sizes[:, positions]
        parts = copying.pieces(columns, offsets[:, positions], copying.packed(unit_sizes, start), unit_sizes)
        if file := context.mapped_units.file(unit):
            size = int(unit_sizes.sum())
            shared.append((file, start, start + size))
            yield from copying.run_copy(partial(copying.copy_in, parts, file.view(start + size)), size)
        else:
            remote.append(_writes(context, unit, placed, parts, partial(check, unit)))
    yield from copying.pipeline(remote)
    return shared


def _writes(
    context: ClientContext, unit: int, placed: ReplyHeader, parts: list[Piece], check: Callable[[Response], None]
) -> Iterator[Transfer]:
    for chunk in copying.chunks(parts):
        values = chunk[0][0] if len(chunk) == 1 else np.concatenate([part for part, _ in chunk])
        yield context.to_unit(unit, wire.Write(placed.number, chunk[0][1] - placed.starts[unit]), values.data), check
