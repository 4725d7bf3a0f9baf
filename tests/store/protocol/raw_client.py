"""A connection that sends whatever a test gives it, as the wire format's page describes. It has no heartbeats."""

import os
import socket
import struct

from tidemill.store.protocol import wire
from tidemill.store.protocol.address import derive


class RawClient(socket.socket):
    def __init__(self, endpoint, token):
        super().__init__()
        host, _, port = endpoint.rpartition(":")
        self.settimeout(30)
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.connect((host, int(port)))
        self.sendall(derive(token, "connect").encode() + os.urandom(16))

    def announce(self, number, *sizes):
        self.sendall(struct.pack("<Qqqq", number, *[*sizes, -1, -1][:3]))

    def request(self, number, *frames):
        self.announce(number, *map(len, frames))
        self.sendall(b"".join(frames))

    def reply(self):
        """Returns its number and its header."""
        number, *sizes = struct.unpack("<Qqqq", self._read(32))
        header, *_ = [self._read(size) for size in sizes if size >= 0]
        return number, wire.decode_reply(header)

    def ask(self, *frames):
        self.request(1, *frames)
        return self.reply()[1]

    def _read(self, size):
        data = b""
        while len(data) < size:
            data += (more := self.recv(size - len(data)))
            assert more, "the store has closed the connection"
        return data
