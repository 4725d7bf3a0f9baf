"""A client's side of `get_data`: ask the units where the cells lie, copy them, and ask whether they lay still.

What it returns is always a copy, so nothing that happens in the store can change it.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from tidemill.store import copying, wire
from tidemill.store.arena import Buffer
from tidemill.store.codec.cells import Cells
from tidemill.store.copying import Piece, Table
from tidemill.store.errors import StoreError
from tidemill.store.link import Request
from tidemill.store.meta import BatchMeta, pick, places_by
from tidemill.store.route import Route
from tidemill.store.transport import Exchange
from tidemill.store.wire import Response

# Up to here, a second call costs more than sending the values with the first.
_INLINE_BYTES, _REMOTE_INLINE_BYTES = 128 * 2**10, 2**20


def read(route: Route, meta: BatchMeta) -> Exchange[dict[str, Cells]]:
    route.check(meta)
    if not len(meta):
        return {}
    wire.check_cells(len(meta.fields), len(meta))
    while (cells := (yield from _attempt(route, meta))) is None:
        pass  # the cells have moved or have been cleared, and the next attempt says which
    return cells


def _attempt(route: Route, meta: BatchMeta) -> Exchange[dict[str, Cells] | None]:
    by_unit, fields = places_by(meta._units), tuple(meta.fields)
    inline_bytes = {
        unit: _INLINE_BYTES if route.attachments.may_share(unit) else _REMOTE_INLINE_BYTES for unit in by_unit
    }
    reads = [(unit, wire.Read(pick(meta.rows, at), fields, inline_bytes[unit])) for unit, at in by_unit.items()]
    responses = yield [Request(route.address.units[unit], call) for unit, call in reads]
    route.check_units(list(by_unit), responses, meta)
    types = responses[0].reply.types
    if any(response.reply.types != types for response in responses):
        raise StoreError("These rows can't be read together: their fields have different types.")

    if len(responses) == 1 and not responses[0].reply.blocks:
        table, values = responses[0].payload
        sizes, joined = wire.read_table(table, len(fields), len(meta)), np.frombuffer(values, np.uint8)
        columns = [joined[start:end].copy() for start, end in pairwise(accumulate(map(sum, sizes), initial=0))]
    else:
        all_sizes = np.empty((len(fields), len(meta)), np.int64)
        for places, response in zip(by_unit.values(), responses, strict=True):
            all_sizes[:, places] = _table(response.payload[0], len(fields))
        sizes, columns = all_sizes.tolist(), [route.buffers.take(size) for size in all_sizes.sum(1).tolist()]
        yield from _gather(route, meta, columns, all_sizes, by_unit, responses)
        checks = {unit: r.reply.blocks for unit, r in zip(by_unit, responses, strict=True) if r.reply.blocks}
        verdicts = yield [Request(route.address.units[unit], wire.Verify(blocks)) for unit, blocks in checks.items()]
        if any(verdict.reply.error == "stale" for verdict in verdicts):
            return None
        route.check_units(list(checks), verdicts, meta)
    return {name: Cells(types[name], sizes[field], columns[field]) for field, name in enumerate(fields)}


def _table(frame: wire.Bytes, fields: int) -> Table:
    return np.frombuffer(frame, np.int64).reshape(fields, -1)


def _gather(
    route: Route,
    meta: BatchMeta,
    columns: list[Buffer],
    sizes: Table,
    by_unit: dict[int, Sequence[int]],
    responses: list[Response],
) -> Exchange[None]:
    offsets, remote = copying.offsets_of(sizes), []
    for (unit, places), (reply, (_, second)) in zip(by_unit.items(), responses, strict=True):
        its_sizes = sizes[:, places]
        addresses = _table(second, len(columns)) if reply.blocks else copying.packed(its_sizes)
        parts = copying.pieces(columns, offsets[:, places], addresses, its_sizes)
        if not reply.blocks:
            copying.copy_out(parts, np.frombuffer(second, np.uint8))
        elif file := route.attachments.file(unit):
            memory = file.view(int((addresses + its_sizes).max()))
            yield from copying.copying(partial(copying.copy_out, parts, memory), int(its_sizes.sum()))
        else:
            remote.append(_fetches(route, unit, parts))

    def unpack(subject: tuple[int, list[Piece]], response: Response) -> None:
        route.check_units([subject[0]], [response], meta)
        values, at = np.frombuffer(response.payload[0], np.uint8), 0
        for part, _ in subject[1]:
            part[:] = values[at : at + len(part)]
            at += len(part)

    yield from copying.stream(remote, unpack)


def _fetches(route: Route, unit: int, parts: list[Piece]) -> Iterator[tuple[Request, tuple[int, list[Piece]]]]:
    for packet in copying.packets(parts):
        call = wire.Fetch([address for _, address in packet], [len(part) for part, _ in packet])
        yield Request(route.address.units[unit], call), (unit, packet)
