"""The store's messages over a Unix socket, between a controller and a unit on one Linux host.

Every small put takes this hop, and ZeroMQ would pass it through two more threads each way. A message is a length of
4 bytes, and then its frames as a MessagePack array.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from tidemill.store.protocol import wire
from tidemill.store.protocol.address import derive
from tidemill.store.protocol.wire import MAX_MESSAGE_BYTES, Bytes

_decode = msgspec.msgpack.Decoder(list[bytes]).decode


def stream_name(token: str, unit: int) -> str:
    return f"\0tidemill-store-{derive(token, f'commands {unit}')}"


class UnixStream(asyncio.Protocol):
    def __init__(
        self, on_message: Callable[["UnixStream", list[bytes]], None], on_close: Callable[["UnixStream"], None]
    ) -> None:
        self._on_message = on_message
        self._on_close = on_close
        self._unread = bytearray()

    def send(self, frames: Sequence[Bytes]) -> None:
        if not self._transport.is_closing():
            message = wire.encode(frames)
            self._transport.write(len(message).to_bytes(4, "little") + message)

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def connection_lost(self, _: Exception | None) -> None:
        self._on_close(self)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= 4 and not self._transport.is_closing():
            if (end := 4 + int.from_bytes(unread[:4], "little")) > MAX_MESSAGE_BYTES:
                self.close()
            if len(unread) < end:
                return
            try:
                frames = _decode(unread[4:end])
            except msgspec.DecodeError:  # raising would print a traceback on the user's terminal
                self.close()
                return
            del unread[:end]
            self._on_message(self, frames)
