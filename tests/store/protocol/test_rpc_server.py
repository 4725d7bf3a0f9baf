"""A unit in this process, so that a test can see its state."""

import asyncio
import contextlib
import secrets
import socket

import pytest

from tests.store.protocol.raw_client import RawClient
from tests.waiting import until_async
from tidemill.core.process import clock
from tidemill.store import StoreError
from tidemill.store.protocol import heartbeats, rpc_server, wire
from tidemill.store.protocol.connection import StoreRequest
from tidemill.store.protocol.transport import AsyncTransport
from tidemill.store.unit.actor import Unit

OPEN = wire.encode(wire.Open(0, [0], {"x": wire.FieldType("values")})), wire.pack_table([[8]])


@pytest.fixture
def unit(monkeypatch):
    monkeypatch.setattr(rpc_server.gc, "freeze", lambda: None)
    monkeypatch.setattr("tidemill.store.unit.actor.serve_descriptor", lambda *_: None)
    return Unit(secrets.token_hex(), 0, 2**20)


async def test_a_put_that_is_aborted_while_its_values_arrive_gets_no_more_of_them(unit):
    with RawClient(await unit.listen("127.0.0.1"), unit._token) as writer:
        start = (await asyncio.to_thread(writer.ask, *OPEN)).number
        block, header = unit._arena.memory[start : start + 8], wire.encode(wire.Write(0, 0))
        writer.announce(2, len(header), 8)
        writer.sendall(header + b"abcd")
        await until_async(lambda: block[3])
        unit._table.discard(0)
        writer.sendall(b"efgh")
        assert (await asyncio.to_thread(writer.reply))[1].error == "stale" and not block[4:].any()
        assert (await asyncio.to_thread(writer.ask, *OPEN)).error is None
    await unit.stop()


async def test_a_peer_whose_heartbeats_never_begin_is_disconnected_and_others_are_not(unit, monkeypatch):
    unit._heartbeat_timeout_s = 60
    endpoint, transport = await unit.listen("127.0.0.1"), AsyncTransport(unit._token)
    await transport.call(StoreRequest(endpoint, wire.Verify([])))
    await until_async(lambda: unit._heartbeats._alive)
    assert not unit._heartbeats._expected

    monkeypatch.setattr(heartbeats, "_TIMEOUT_MS", 0)
    unit._heartbeats._timeout_s = 0.01
    with RawClient(endpoint, unit._token) as silent:
        assert await asyncio.to_thread(silent.recv, 1) == b""
    assert unit._streams.keys() == unit._heartbeats._alive.keys()
    transport.close()
    await unit.stop()


@pytest.mark.parametrize("was_suspended", [False, True])
async def test_heartbeats_that_fail_end_a_connection_unless_its_process_was_suspended(unit, monkeypatch, was_suspended):
    monkeypatch.setattr(clock, "suspended_s", lambda: 0)
    unit._heartbeat_timeout_s = 60
    endpoint, transport = await unit.listen("127.0.0.1"), AsyncTransport(unit._token)
    await transport.call(StoreRequest(endpoint, wire.Verify([])))
    connection, before = transport._connections[endpoint], dict(await until_async(lambda: unit._heartbeats._alive))

    monkeypatch.setattr(clock, "suspended_s", lambda: 100 * was_suspended)
    monkeypatch.setattr(clock, "has_just_resumed", lambda: was_suspended)
    connection._heartbeats._socket.unsubscribe(unit._proof + next(iter(before)))
    await until_async(lambda: unit._heartbeats._expected)
    connection._heartbeats.has_failed = lambda: True
    connection._check_heartbeats()

    await until_async(lambda: not unit._heartbeats._expected)
    assert connection.is_usable() == was_suspended
    assert unit._streams.keys() == unit._heartbeats._alive.keys() == (before.keys() if was_suspended else set())
    transport.close()
    await unit.stop()


async def test_a_server_whose_second_port_is_taken_tries_another_pair(unit, monkeypatch):
    tried = []

    def take_the_first(host, port, *arguments):
        if not tried:
            with contextlib.suppress(OSError):  # then another program has it
                squatter.bind((host, port + 1))
                squatter.listen()
        tried.append(port)
        return heartbeats.HeartbeatServer(host, port, *arguments)

    monkeypatch.setattr(rpc_server, "HeartbeatServer", take_the_first)
    with socket.socket() as squatter:
        endpoint, transport = await unit.listen("127.0.0.1"), AsyncTransport(unit._token)
        assert len(tried) > 1 and endpoint == f"127.0.0.1:{tried[-1]}"
        (await transport.call(StoreRequest(endpoint, wire.Verify([])))).checked()
        await until_async(lambda: unit._heartbeats._alive)
    transport.close()
    await unit.stop()


async def test_a_host_that_is_not_this_machine_is_named(unit):
    with pytest.raises(StoreError, match=r"can't listen on 192\.0\.2\.9: "):
        await unit.listen("192.0.2.9")


async def test_both_ends_of_a_stream_are_kept_alive(unit):
    endpoint, transport = await unit.listen("127.0.0.1"), AsyncTransport(unit._token)
    await transport.call(StoreRequest(endpoint, wire.Verify([])))
    (accepted,) = unit._streams.values()
    for end in (accepted.socket, transport._connections[endpoint].stream.socket):
        assert end.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        options = getattr(socket, "TCP_KEEPIDLE", 0) or socket.TCP_KEEPALIVE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT
        assert [end.getsockopt(socket.IPPROTO_TCP, option) for option in options] == [30, 15, 6]
    transport.close()
    await unit.stop()


async def test_a_stream_that_does_not_prove_the_token_in_time_is_closed_and_others_are_not(unit, monkeypatch):
    monkeypatch.setattr(rpc_server, "_TOKEN_TIMEOUT_S", 0.05)
    monkeypatch.setattr(rpc_server, "_SLOW_STREAMS", 0)
    endpoint = await unit.listen("127.0.0.1")
    with (
        RawClient(endpoint, unit._token) as known,
        RawClient(endpoint, "wrong") as refused,
        socket.create_connection(known.getpeername(), 30) as silent,
    ):
        for stranger in (refused, silent):
            assert await asyncio.to_thread(stranger.recv, 1) == b""
        assert (await asyncio.to_thread(known.ask, *OPEN)).error is None
    await unit.stop()


async def test_the_heartbeat_port_ignores_subscriptions_without_the_token_and_hangs_up_on_long_ones(unit):
    host, port = (await unit.listen("127.0.0.1")).split(":")
    peer = bytes(wire.PEER_BYTES)
    client = heartbeats.HeartbeatClient(host, int(port), unit._proof, peer)
    await until_async(lambda: unit._heartbeats._alive)
    for topic in (b"", b"a" * 16, b"b" * 48, unit._proof + b"c" * 16):
        client._socket.subscribe(topic)
    await until_async(lambda: b"c" * 16 in unit._heartbeats._alive)
    assert unit._heartbeats._alive.keys() == {peer, b"c" * 16}

    client._socket.subscribe(b"d" * 100)
    await until_async(client.has_failed)
    client.close()
    await unit.stop()
