"""A client's side of a put.

A small put brings its values with it. A larger one is told where they go, writes them there and commits. The units
show nothing before that, so either kind is all or nothing.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tidemill.core.errors import quote
from tidemill.store import copying, wire
from tidemill.store.arena import SharedFile
from tidemill.store.codec.cells import Cells
from tidemill.store.codec.columns import to_cells
from tidemill.store.errors import LostRowsError, StoreError
from tidemill.store.link import Request
from tidemill.store.meta import BatchMeta, places_by
from tidemill.store.route import Route, cancelling, integer, short_text
from tidemill.store.transport import Exchange
from tidemill.store.wire import FieldType, Reply, Response

_INLINE_BYTES = 128 * 2**10

Group = str | int


@dataclass(frozen=True)
class NewRows:
    step: int | None
    group: Group | Sequence[Group] | None
    policy_version: int | Sequence[int] | None


def put(
    route: Route, data: Mapping[str, Any], new: NewRows, metadata: BatchMeta | None, timeout_s: float
) -> Exchange[BatchMeta]:
    if (new.step is None) == (metadata is None):
        raise StoreError("Give put either global_step, for new rows, or metadata, for more fields of existing ones.")
    cells = _encode(data, {})
    call = _header(route, cells, new, metadata)
    deadline = time.monotonic() + timeout_s
    call.timeout_s, has_adapted = timeout_s, False
    while True:
        call.types = {name: each.type for name, each in cells.items()}
        response = yield from _attempt(route, call, list(cells.values()), metadata)
        call.timeout_s = max(0.0, round(deadline - time.monotonic(), 3))
        if response.reply.types and not has_adapted:  # the rows may fit the ragged axis that the step already has
            cells, has_adapted = _encode(data, response.reply.types), True
        elif response.reply.error != "lost" or metadata is not None:  # new rows go to another unit
            break
    reply = response.checked()
    if metadata is not None:
        return metadata.select(fields=cells)
    return route.meta(call.step, reply, list(cells))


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


def _header(route: Route, cells: dict[str, Cells], new: NewRows, metadata: BatchMeta | None) -> wire.Put:
    count = len(next(iter(cells.values())).sizes)
    if metadata is None:
        step = route.step(new.step)
        groups = None if new.group is None else _labels(new.group, count, "group")
        versions = step if new.policy_version is None else _labels(new.policy_version, count, "policy_version")
        return wire.Put(0, step, {}, count, None, groups, versions, [])
    if new.group is not None or new.policy_version is not None:
        raise StoreError("A row gets its group and its policy_version when it is made, and not with later fields.")
    if len(metadata) != count:
        raise StoreError(f"There are values for {count} rows, but the metadata names {len(metadata)}.")
    if len(steps := route.by_step(metadata)) > 1:
        raise StoreError("One put adds fields to the rows of one step, and these are of several.")
    return wire.Put(0, next(iter(steps)), {}, count, metadata.rows)


def _labels(given: Any, count: int, name: str) -> list[Any]:
    """One for each row."""
    given = given.tolist() if hasattr(given, "tolist") else given
    labels = list(given) if isinstance(given, list | tuple | range) else [given] * count
    if len(labels) != count:
        raise StoreError(f"{name} has {len(labels)} entries for {count} rows.")
    return [
        short_text(each, name) if name == "group" and isinstance(each, str) else integer(each, name) for each in labels
    ]


def _attempt(route: Route, call: wire.Put, cells: list[Cells], metadata: BatchMeta | None) -> Exchange[Response]:
    is_small = sum(len(each.values) for each in cells) <= _INLINE_BYTES
    is_inline = is_small and (metadata is None or len(set(metadata._units)) == 1)
    values = [b"".join([each.values.data for each in cells])] if is_inline else []
    request = Request(route.address.controller_of(call.step), call, [wire.table(each.sizes for each in cells), *values])

    def steps() -> Exchange[Response]:
        (response,) = yield [request]
        if is_inline or response.reply.error:
            return response
        shared = yield from _write(route, response.reply, cells, check)
        (response,) = yield [Request(request.to, wire.Commit(request.number))]
        for file, start, stop in shared if response.reply.error == "stale" else ():
            file.release(start, stop)  # we may have written these pages after the unit had freed them for good
        return response

    def check(unit: int, response: Response) -> None:
        if response.reply.error == "unavailable":
            call.avoid = [*call.avoid, unit]
        route.check_units([unit], [response], metadata or BatchMeta())

    try:
        return (yield from cancelling(request, steps()))
    except LostRowsError as error:
        return Response.failure(error)


def _write(
    route: Route, placed: Reply, cells: list[Cells], check: Callable[[int, Response], None]
) -> Exchange[list[tuple[SharedFile, int, int]]]:
    """Returns the ranges of shared memory that it has written."""
    shared = []
    sizes = np.array([each.sizes for each in cells], np.int64)
    columns, offsets, remote = [each.values for each in cells], copying.offsets_of(sizes), []
    for unit, places in places_by(placed.units).items():
        start, its_sizes = placed.starts[unit], sizes[:, places]
        parts = copying.pieces(columns, offsets[:, places], copying.packed(its_sizes, start), its_sizes)
        if file := route.attachments.file(unit):
            size = int(its_sizes.sum())
            shared.append((file, start, start + size))
            yield from copying.copying(partial(copying.copy_in, parts, file.view(start + size)), size)
        else:
            remote.append(_writes(route, unit, placed, parts))
    yield from copying.stream(remote, check)
    return shared


def _writes(route: Route, unit: int, placed: Reply, parts: list[copying.Piece]) -> Iterator[tuple[Request, int]]:
    for packet in copying.packets(parts):
        values = packet[0][0] if len(packet) == 1 else np.concatenate([part for part, _ in packet])
        call = wire.Write(placed.number, packet[0][1] - placed.starts[unit])
        yield Request(route.address.units[unit], call, [values.data]), unit
