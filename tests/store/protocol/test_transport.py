"""Which connections a call opens. Each one to a silent host would cost a whole heartbeat timeout."""

import asyncio
import secrets
import time

import pytest

from tidemill import store
from tidemill.store.client import writing
from tidemill.store.controller.actor import Controller
from tidemill.store.protocol import connection, rpc_server, transport, wire
from tidemill.store.protocol.address import Address
from tidemill.store.protocol.connection import Connection, StoreRequest
from tidemill.store.unit.actor import Unit

LARGE = {"x": ["a" * 2**18]}
either_transport = pytest.mark.parametrize("blocks", [True, False], ids=["blocking", "async"])


@pytest.fixture
async def address(monkeypatch):
    monkeypatch.setattr(rpc_server.gc, "freeze", lambda: None)
    token = secrets.token_hex()
    unit, controller = Unit(token, 0, 2**22), Controller(token, 0, 1, 2**22, 60)
    address = Address(token, (await controller.listen("127.0.0.1"),), (await unit.listen("127.0.0.1"),))
    await controller.join(list(address.units), None)
    yield address
    await controller.stop()
    await unit.stop()


@pytest.fixture
def opened(monkeypatch):
    connections = []

    def connect(*arguments):
        connections.append(Connection(*arguments))
        return connections[-1]

    monkeypatch.setattr(transport, "Connection", connect)
    return connections


def call(client, name, blocks, *arguments, **options):
    if blocks:
        return asyncio.to_thread(getattr(client, name), *arguments, **options)
    return getattr(client, f"{name}_async")(*arguments, **options)


def fail_at_first(kind, connections, monkeypatch):
    """The connections fail as the first call of this kind is sent."""
    send = Connection.send

    def fail_and_send(own, request, on_response):
        if isinstance(request.call, kind):
            monkeypatch.setattr(Connection, "send", send)
            for each in connections:
                each.fail()
        send(own, request, on_response)

    monkeypatch.setattr(Connection, "send", fail_and_send)


@either_transport
async def test_a_put_that_loses_controller_and_unit_opens_no_more_connections(address, opened, blocks, monkeypatch):
    fail_at_first(wire.Write, opened, monkeypatch)
    with store.connect(address.text(), shared_memory=False) as client:
        with pytest.raises(store.UnavailableError, match=address.controllers[0]):
            await call(client, "put", blocks, LARGE, global_step=0)
        assert len(opened) == 2
        assert len(await call(client, "put", blocks, LARGE, global_step=0)) == 1


@either_transport
async def test_an_ack_whose_connection_fails_at_once_is_sent_on_another(address, opened, blocks, monkeypatch):
    with store.connect(address.text()) as client:
        await call(client, "put", blocks, {"n": [1]}, global_step=0)
        meta = await call(client, "get_meta", blocks, ["n"], 1, 0, "train")
        await call(client, "release", blocks, meta)
        fail_at_first(wire.Settle, opened, monkeypatch)
        with pytest.raises(store.StaleRowsError):
            await call(client, "ack", blocks, meta)


@either_transport
async def test_a_custom_sampler_claims_its_rows_though_the_connection_failed_meanwhile(address, opened, blocks):
    def sampler(candidates, count):
        opened[-1].fail()
        return candidates

    with store.connect(address.text()) as client:
        await call(client, "put", blocks, {"n": [1]}, global_step=0)
        assert len(await call(client, "get_meta", blocks, ["n"], 1, 0, "train", sampler=sampler)) == 1


async def test_a_call_survives_a_blocked_event_loop(address, monkeypatch):
    """The loop is blocked between the connect and the greeting, for longer than both timeouts."""

    async def put_and_block():
        with store.connect(address.text(), shared_memory=False) as client:
            put = asyncio.create_task(client.put_async(LARGE, global_step=0))
            await asyncio.sleep(0)
            time.sleep(2.1)
            return await put

    monkeypatch.setattr(rpc_server, "_TOKEN_TIMEOUT_S", 0.05)
    monkeypatch.setattr(connection, "_REPLY_TIMEOUT_S", 2)
    assert len(await asyncio.to_thread(asyncio.run, put_and_block())) == 1


@either_transport
async def test_a_process_that_answers_only_heartbeats_times_out(address, blocks, monkeypatch):
    monkeypatch.setattr(Controller, "_handle", lambda *_: rpc_server.DEFERRED)
    monkeypatch.setattr(connection, "_REPLY_TIMEOUT_S", 0.05)
    with store.connect(address.text()) as client, pytest.raises(store.UnavailableError, match=r"within 0\.05 s"):
        await call(client, "stats", blocks)


async def test_a_writer_to_shared_memory_that_lost_its_connection_frees_its_pages(address, opened, monkeypatch):
    write, released = writing._write, []

    def write_and_fail(*arguments):
        shared = yield from write(*arguments)
        opened[0].fail()
        return shared

    monkeypatch.setattr(writing, "_write", write_and_fail)
    with store.connect(address.text()) as client:
        if not (file := client._context.mapped_units.file(0)):
            pytest.skip("only Linux has the shared memory")
        monkeypatch.setattr(file, "release", lambda *pages: released.append(pages))
        with pytest.raises(store.StaleRowsError):
            await client.put_async(LARGE, global_step=0)
    assert released


async def test_a_cancel_opens_no_connection(address, opened):
    def cancel():
        yield [StoreRequest(address.controllers[0], wire.Cancel(1))]

    transport.BlockingTransport(address.token).run(cancel())
    await transport.AsyncTransport(address.token).run(cancel())
    assert not opened
