"""The `Unit` actor, which serves its allocation table to controllers and clients."""

import contextlib

from tidemill.store.errors import StaleRowsError, StoreError
from tidemill.store.protocol import wire
from tidemill.store.protocol.rpc_server import DEFERRED, CallId, HandlerResult, RpcServer
from tidemill.store.protocol.shared_memory import serve_descriptor
from tidemill.store.protocol.stream import Reader, Stream
from tidemill.store.protocol.wire import DONE, Bytes, ReplyHeader, Response
from tidemill.store.unit.allocation_table import AllocationTable
from tidemill.store.unit.arena import Arena


class Unit(RpcServer):
    def __init__(self, token: str, number: int, share_bytes: int) -> None:
        super().__init__(token)
        self._arena = Arena(kept_bytes=share_bytes)
        self._table = AllocationTable(self._arena)
        serve_descriptor(self._arena.file, token, number)

    async def stop(self) -> None:
        """Free the memory now, even if clients that were never closed still have it mapped."""
        await super().stop()  # first, so that no reader can verify a copy of the freed pages
        self._arena.file.release(0, len(self._arena.memory))

    def _read_payload(self, stream: Stream, call: wire.AnyCall, sizes: list[int]) -> Reader[list[Bytes]]:
        if isinstance(call, wire.Write) and len(sizes) == 1:
            return self._read_into_block(stream, call, sizes[0])
        return stream.read_frames(sizes)

    def _read_into_block(self, stream: Stream, call: wire.Write, size: int) -> Reader[list[Bytes]]:
        def destination() -> memoryview | None:
            with contextlib.suppress(StoreError):  # the put may be aborted while its values arrive
                return self._table.writable(call.block, call.offset, size)
            return None

        yield from stream.read_into(size, destination)
        return [self._table.writable(call.block, call.offset, size)]

    def _handle(self, call: wire.AnyCall, payload: list[Bytes], call_id: CallId) -> HandlerResult:
        table = self._table
        match call:
            case wire.Open():
                sizes, _ = wire.unpack_sizes(payload, len(call.types), len(call.rows))
                start = table.open(call.block, call.rows, call.types, sizes)
                # The controller need not wait for the rest, which can't fail and precedes any other call.
                self._reply(call_id, Response(ReplyHeader(number=start)))
                if len(payload) == 2:
                    table.writable(call.block, 0, len(payload[1]))[:] = payload[1]
                    table.publish(call.block)
                return DEFERRED
            case wire.Read():
                return self._read(call)
            case wire.Write() if len(payload) == 1:
                pass  # the values were received in place
            case wire.Fetch():
                return Response(ReplyHeader(), [table.fetch(call.starts, call.sizes)])
            case wire.Verify():
                if not table.holds(call.blocks):
                    raise StaleRowsError("These rows have moved, or have been cleared.")
            case wire.Publish():
                table.publish(call.block)
            case wire.Discard():
                table.discard(call.block)
            case wire.Drop():
                table.drop(call.rows, call.fields)
            case _:
                raise StoreError(f"A storage unit takes no such {type(call).__name__} call.")
        return DONE

    def _read(self, call: wire.Read) -> Response:
        wire.check_cells(len(call.fields), len(call.rows))
        types, blocks = {}, set()
        starts: list[int] = []
        sizes: list[int] = []
        for name in call.fields:
            types[name], more_starts, more_sizes, more_blocks = self._table.locate(call.rows, name)
            starts += more_starts
            sizes += more_sizes
            blocks |= more_blocks
        size_table = wire.pack_table([sizes])
        if sum(sizes) <= call.inline_bytes:
            return Response(ReplyHeader(types=types), [size_table, bytes(self._table.fetch(starts, sizes))])
        return Response(ReplyHeader(types=types, blocks=list(blocks)), [size_table, wire.pack_table([starts])])
