"""A client's side of `get_data`: ask the units where the cells are, copy them, and verify that they have not moved.

The result is always a copy, so nothing that happens in the store can change it.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from tidemill.store.client import copying
from tidemill.store.client.context import ClientContext
from tidemill.store.client.copying import CellMatrix, Piece, Transfer
from tidemill.store.codec.columns import Cells
from tidemill.store.errors import StoreError
from tidemill.store.meta import BatchMeta, pick, positions_by_key
from tidemill.store.protocol import wire
from tidemill.store.protocol.transport import Operation
from tidemill.store.protocol.wire import Buffer, Response

# Up to these sizes, a second call costs more than sending the values with the first reply.
_INLINE_BYTES, _REMOTE_INLINE_BYTES = 128 * 2**10, 2**20


def read(context: ClientContext, meta: BatchMeta) -> Operation[dict[str, Cells]]:
    context.check(meta)
    if not len(meta):
        return {}
    wire.check_cells(len(meta.fields), len(meta))
    while (cells := (yield from _attempt(context, meta))) is None:
        pass  # if the rows were cleared and not just moved, the next attempt raises
    return cells


def _attempt(context: ClientContext, meta: BatchMeta) -> Operation[dict[str, Cells] | None]:
    """Returns None if the cells were moved or cleared while they were being copied."""
    by_unit, fields = positions_by_key(meta._units), tuple(meta.fields)
    inline_bytes = {
        unit: _INLINE_BYTES if context.mapped_units.may_share(unit) else _REMOTE_INLINE_BYTES for unit in by_unit
    }
    reads = [(unit, wire.Read(pick(meta.rows, at), fields, inline_bytes[unit])) for unit, at in by_unit.items()]
    responses = yield [context.to_unit(unit, call) for unit, call in reads]
    context.check_units(list(by_unit), responses, meta)
    types = responses[0].reply.types
    if any(response.reply.types != types for response in responses):
        raise StoreError("These rows can't be read together: their fields have different types.")

    if len(responses) == 1 and not responses[0].reply.blocks:
        table, values = responses[0].payload
        sizes, joined = wire.unpack_table(table, len(fields), len(meta)), np.frombuffer(values, np.uint8)
        columns = [joined[start:end].copy() for start, end in pairwise(accumulate(map(sum, sizes), initial=0))]
    else:
        all_sizes = np.empty((len(fields), len(meta)), np.int64)
        for positions, response in zip(by_unit.values(), responses, strict=True):
            all_sizes[:, positions] = _matrix(response.payload[0], len(fields))
        sizes, columns = all_sizes.tolist(), [context.buffers.take(size) for size in all_sizes.sum(1).tolist()]
        yield from _gather(context, meta, columns, all_sizes, by_unit, responses)
        checks = {unit: r.reply.blocks for unit, r in zip(by_unit, responses, strict=True) if r.reply.blocks}
        checked = yield [context.to_unit(unit, wire.Verify(blocks)) for unit, blocks in checks.items()]
        if any(response.reply.error == "stale" for response in checked):
            return None
        context.check_units(list(checks), checked, meta)
    return {name: Cells(types[name], sizes[field], columns[field]) for field, name in enumerate(fields)}


def _matrix(frame: wire.Bytes, fields: int) -> CellMatrix:
    return np.frombuffer(frame, np.int64).reshape(fields, -1)


def _gather(
    context: ClientContext,
    meta: BatchMeta,
    columns: list[Buffer],
    sizes: CellMatrix,
    by_unit: dict[int, Sequence[int]],
    responses: list[Response],
) -> Operation[None]:
    """Fill `columns` from each unit: from its reply if that has the values, or else from shared memory or over TCP."""
    offsets, remote = copying.offsets_of(sizes), []
    for (unit, positions), (reply, (_, frame)) in zip(by_unit.items(), responses, strict=True):
        unit_sizes = sizes[:, positions]
        addresses = _matrix(frame, len(columns)) if reply.blocks else copying.packed(unit_sizes)
        parts = copying.pieces(columns, offsets[:, positions], addresses, unit_sizes)
        if not reply.blocks:
            copying.copy_out(parts, np.frombuffer(frame, np.uint8))
        elif file := context.mapped_units.file(unit):
            memory = file.view(int((addresses + unit_sizes).max()))
            yield from copying.run_copy(partial(copying.copy_out, parts, memory), int(unit_sizes.sum()))
        else:
            remote.append(_fetches(context, meta, unit, parts))

    yield from copying.pipeline(remote)


def _fetches(context: ClientContext, meta: BatchMeta, unit: int, parts: list[Piece]) -> Iterator[Transfer]:
    def unpack(chunk: list[Piece], response: Response) -> None:
        context.check_units([unit], [response], meta)
        if not response.payload:  # it was received in place
            return
        values, at = np.frombuffer(response.payload[0], np.uint8), 0
        for part, _ in chunk:
            part[:] = values[at : at + len(part)]
            at += len(part)

    for chunk in copying.chunks(parts):
        call = wire.Fetch([address for _, address in chunk], [len(part) for part, _ in chunk])
        yield context.to_unit(unit, call, into=chunk[0][0].data if len(chunk) == 1 else None), partial(unpack, chunk)
