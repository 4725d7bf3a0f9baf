"""TCP keep-alive: a NAT or firewall keeps an idle connection, and one to a dead machine closes in two minutes."""

import socket

IDLE_S, INTERVAL_S, PROBES = 30, 15, 6
# TCP_KEEPALIVE is macOS's name for TCP_KEEPIDLE.
_OPTIONS = {"TCP_KEEPIDLE": IDLE_S, "TCP_KEEPALIVE": IDLE_S, "TCP_KEEPINTVL": INTERVAL_S, "TCP_KEEPCNT": PROBES}


def keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
