"""The serving side of a store socket: checks the token, decodes, and survives whatever it is sent."""

import asyncio
import hmac
from abc import ABC, abstractmethod

import zmq
import zmq.asyncio

from tidemill.store import wire
from tidemill.store.wire import Bytes, Reply, StoreError

_MAX_HEADER_BYTES = 64 * 2**20


class Endpoint(ABC):
    def __init__(self, token: str, capacity_bytes: int) -> None:
        self._token = token.encode()
        self._socket = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
        self._socket.sndhwm = 0  # a ROUTER would drop replies past the mark
        self._socket.maxmsgsize = max(capacity_bytes, _MAX_HEADER_BYTES)
        self._tasks: set[asyncio.Task[None]] = set()

    async def listen(self) -> str:
        """Start serving on this node's address. Returns `host:port`."""
        import ray

        host = ray.util.get_node_ip_address()
        port = self._socket.bind_to_random_port(f"tcp://{host}")
        self._serving = asyncio.create_task(self._serve())
        return f"{host}:{port}"

    @abstractmethod
    async def handle(self, call: wire.AnyCall, payload: list[bytes]) -> tuple[Reply, list[Bytes]]: ...

    async def _serve(self) -> None:
        while True:
            # A task each, so that a call that waits holds up no other.
            task = asyncio.create_task(self._answer(await self._socket.recv_multipart()))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _answer(self, frames: list[bytes]) -> None:
        sender, token, number, header, *payload = frames + [b""] * (4 - len(frames))
        try:
            if not hmac.compare_digest(token, self._token):
                raise StoreError("The store refuses this token.")
            if len(header) > _MAX_HEADER_BYTES:
                raise StoreError(f"A header may have at most {_MAX_HEADER_BYTES:,} bytes.")
            reply, data = await self.handle(wire.decode_call(header), payload)
        except Exception as error:  # whatever the message did, its sender is told and the others are served
            reply, data = Reply.failure(error), []
        await self._socket.send_multipart([sender, number, wire.encode(reply), *data], copy=False)
