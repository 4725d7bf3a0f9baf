"""Moving cells between a client's columns and a unit's memory, in as few pieces as their layout allows."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest

import numpy as np
from numpy.typing import NDArray

from tidemill.store.protocol.connection import StoreRequest
from tidemill.store.protocol.transport import Operation, Pipelined
from tidemill.store.protocol.wire import CHUNK_BYTES, Buffer, Response

CellMatrix = NDArray[np.int64]
"""One number for each cell, by field and then by row."""
Piece = tuple[Buffer, int]
"""A part of a column's buffer, and its address in a unit."""
Transfer = tuple[StoreRequest, Callable[[Response], None]]
"""The request that moves one chunk, and the handler of its response."""

_CHUNKS_IN_FLIGHT = 8
_ALONE_BYTES = 2**19
_LONG_COPY_BYTES = 8 * 2**20


def offsets_of(sizes: CellMatrix) -> CellMatrix:
    """Where each cell starts in its own column."""
    return sizes.cumsum(1) - sizes


def packed(sizes: CellMatrix, start: int = 0) -> CellMatrix:
    """Where each cell starts when all are contiguous, field after field."""
    return sizes.cumsum().reshape(sizes.shape) - sizes + start


def pieces(columns: Sequence[Buffer], offsets: CellMatrix, addresses: CellMatrix, sizes: CellMatrix) -> list[Piece]:
    """The ranges to copy. Cells that are adjacent both in their column and in the unit are merged into one piece."""
    begins = np.ones(sizes.shape, bool)
    begins[:, 1:] = (np.diff(offsets) != sizes[:, :-1]) | (np.diff(addresses) != sizes[:, :-1])
    fields, rows = where = begins.nonzero()
    lengths = np.add.reduceat(sizes.ravel(), fields * sizes.shape[1] + rows)
    ranges = zip(fields.tolist(), offsets[where].tolist(), lengths.tolist(), addresses[where].tolist(), strict=True)
    return [(columns[field][offset : offset + length], address) for field, offset, length, address in ranges if length]


def copy_in(parts: list[Piece], memory: Buffer) -> None:
    for part, address in parts:
        memory[address : address + len(part)] = part


def copy_out(parts: list[Piece], memory: Buffer) -> None:
    for part, address in parts:
        part[:] = memory[address : address + len(part)]


def run_copy(copy: Callable[[], None], size: int) -> Operation[None]:
    """A long copy is yielded to the transport, which keeps it off the event loop."""
    if size > _LONG_COPY_BYTES:
        yield copy
    else:
        copy()


def chunks(parts: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Chunks of at most `CHUNK_BYTES`, in order. Small pieces are grouped. Large ones go alone, which needs no copy."""
    chunk: list[Piece] = []
    free_bytes = CHUNK_BYTES
    for part, address in parts:
        for at in range(0, len(part), CHUNK_BYTES):
            cut = part[at : at + CHUNK_BYTES]
            if (size := len(cut) if len(cut) < _ALONE_BYTES else CHUNK_BYTES) > free_bytes:
                yield chunk
                chunk, free_bytes = [], CHUNK_BYTES
            chunk.append((cut, address + at))
            free_bytes -= size
    if chunk:
        yield chunk


def pipeline(by_unit: Iterable[Iterable[Transfer]]) -> Operation[None]:
    """Send to the units round-robin, with a fixed window in flight: no side idles, and none buffers much."""
    interleaved = filter(None, chain.from_iterable(zip_longest(*by_unit)))
    in_flight = deque(islice(interleaved, _CHUNKS_IN_FLIGHT))
    if in_flight:
        yield Pipelined([request for request, _ in in_flight])
    while in_flight:
        request, on_response = in_flight.popleft()
        (response,) = yield [request]
        if following := next(interleaved, None):
            in_flight.append(following)
            yield Pipelined([following[0]])
        on_response(response)
