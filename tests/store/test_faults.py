"""What the store promises when things die, stop or race. Every process here is a real one."""

import asyncio
import contextlib
import ctypes
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.store.processes import arena_of, child, controllers_of, resident_bytes, units_of, within
from tests.waiting import is_gone, until, until_async
from tidemill import store
from tidemill.store.client import copying

pytestmark = pytest.mark.slow

MIB = 2**20
dies_or_stops = pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])


@pytest.fixture(scope="module")
def server(ray_cluster):
    with store.serve(units=2, capacity_bytes=64 * MIB, lease_s=2) as running:
        yield running


@contextlib.contextmanager
def struck(process, fault):
    process.send_signal(fault)
    try:
        yield
    finally:
        with contextlib.suppress(Exception):
            process.kill()


def consume(pipe, address, step, busy_s=0):
    client = store.connect(address)
    pipe.send(meta := client.get_meta(["n"], 2, step, "train"))
    ctypes.PyDLL(None).sleep(busy_s)  # with the GIL held
    pipe.recv()
    try:
        pipe.send(client.ack(meta))
    except store.StoreError as error:
        pipe.send(error)


def test_a_dead_consumers_rows_are_delivered_again_without_waiting_for_its_lease(ray_cluster):
    with store.serve(lease_s=3600) as server, store.connect(server.address) as client:
        client.put({"n": [1, 2]}, global_step=0)
        with child(consume, server.address, 0) as (consumer, pipe):
            rows = pipe.recv().rows
            with pytest.raises(TimeoutError, match="2 are leased"):
                client.get_meta(["n"], 2, 0, "train", timeout=0)
            consumer.kill()
            assert client.get_meta(["n"], 2, 0, "train", timeout=10).rows == rows
        assert client.stats().redelivered_rows == 2


def test_a_consumer_that_dies_waiting_takes_nothing_with_it(server, client, step):
    with child(consume, server.address, step):
        until(lambda: client.stats().waiting_consumers)
    rows = client.put({"n": [1, 2]}, global_step=step).rows
    assert client.get_meta(["n"], 2, step, "train", timeout=10).rows == rows


def test_a_stopped_consumer_loses_its_lease_and_is_told_so(server, client, step):
    client.put({"n": [1, 2]}, global_step=step)
    with child(consume, server.address, step) as (consumer, pipe):
        rows = pipe.recv().rows
        consumer.suspend()
        assert client.get_meta(["n"], 2, step, "train", timeout=20).rows == rows
        consumer.resume()
        pipe.send("acknowledge")
        assert isinstance(pipe.recv(), store.StaleRowsError)


def test_an_ack_that_meets_a_closed_connection_is_sent_on_a_new_one(client, step, monkeypatch):
    client.put({"n": [1, 2]}, global_step=step)
    meta = client.get_meta(["n"], 2, step, "train")
    client.release(meta)

    def send(connection, *request):
        monkeypatch.undo()
        connection.fail()
        connection.send(*request)

    monkeypatch.setattr("tidemill.store.protocol.connection.Connection.send", send)
    with pytest.raises(store.StaleRowsError):
        client.ack(meta)


def test_a_live_consumer_holds_its_rows_for_many_leases_though_it_holds_the_gil(server, client, step):
    client.put({"n": [1, 2]}, global_step=step)
    with child(consume, server.address, step, 7) as (_, pipe):
        pipe.recv()
        with pytest.raises(TimeoutError):
            client.get_meta(["n"], 2, step, "train", timeout=6)
        pipe.send("acknowledge")
        assert pipe.recv() is None


@dies_or_stops
def test_a_dead_units_rows_are_reported_lost_and_puts_go_to_the_others(ray_cluster, fault):
    with store.serve(units=2) as server, store.connect(server.address) as client, ThreadPoolExecutor() as threads:
        parts = [client.put({"n": [n], "x": torch.zeros(1, MIB)}, global_step=0) for n in range(4)]
        doomed, spared = (store.BatchMeta.concat(parts[first::2]) for first in (0, 1))
        waiting = threads.submit(client.get_meta, ["n"], 5, 0, "train")
        until(lambda: client.stats().waiting_consumers)

        with struck(units_of(server)[0], fault), within(60):  # by heartbeats, and not a reply's two minutes
            # Both are meant for the unit that has just gone.
            puts = [threads.submit(client.put, {"x": torch.ones(1, size)}, global_step=size) for size in (1, MIB)]
            with pytest.raises(store.LostRowsError) as reading:
                client.get_data(store.BatchMeta.concat(parts))
            assert reading.value.rows == waiting.exception().rows == client.lost_rows(0) == doomed.rows
            assert all(client.get_data(put.result())["x"].all() for put in puts)

        with pytest.raises(store.LostRowsError):
            client.put({"score": [1, 2]}, metadata=doomed)
        assert client.get_columns(spared)["n"] == [1, 3]
        client.put({"n": [0, 2]}, global_step=0)
        assert client.get_columns(client.get_meta(["n"], 4, 0, "train", 0))["n"] == [1, 3, 0, 2]
        assert (client.stats().lost_rows, [unit.alive for unit in client.stats().units]) == (2, [False, True])
        client.clear(global_step=0)
        assert client.lost_rows(0) == []


def test_with_no_unit_left_a_put_is_a_typed_error(ray_cluster):
    with store.serve() as server, store.connect(server.address) as client:
        units_of(server)[0].kill()
        with within(10), pytest.raises(store.UnavailableError, match="Every storage unit"):
            client.put({"n": [1]}, global_step=0)


@dies_or_stops
def test_a_dead_controller_is_a_typed_error_and_the_others_steps_go_on(ray_cluster, fault):
    with (
        store.serve(controllers=2) as server,
        store.connect(server.address) as client,
        ThreadPoolExecutor(5) as threads,
    ):
        meta = client.put({"n": [1]}, global_step=0)
        calls = [threads.submit(client.get_meta, ["n"], 2, 0, "train", timeout=None)]
        until(lambda: client.stats().waiting_consumers)
        with struck(controllers_of(server)[0], fault), within(10):
            calls += [
                threads.submit(client.clear, meta),
                threads.submit(store.connect(server.address).put, {"n": [1]}, global_step=0),
                threads.submit(asyncio.run, client.get_meta_async(["n"], 2, 0, "train", timeout=None)),
            ]
            assert [type(call.exception()) for call in calls] == [store.UnavailableError] * 4
        assert client.get_columns(client.put({"n": [2]}, global_step=1)) == {"n": [2]}


def put_half(pipe, address, fault, where):
    """Writes the first unit's share of a put, and then is struck."""
    client, copy_in = store.connect(address), copying.copy_in

    def copy_and_falter(parts, memory):
        copying.copy_in = lambda *more: (pipe.send("half"), os.kill(os.getpid(), fault), copy_in(*more))
        copy_in(parts, memory)

    copying.copy_in = copy_and_falter
    try:
        client.put({"x": torch.ones(24, MIB, dtype=torch.uint8)}, **where)
    except store.StoreError as error:
        pipe.send(error)


@pytest.mark.parametrize("adds", [False, True], ids=["new rows", "a field"])
def test_a_put_whose_client_dies_half_way_leaves_nothing(server, client, step, adds):
    meta = store.BatchMeta.concat(client.put({"n": [n]}, global_step=step) for n in range(24))
    before, where = client.stats(), {"metadata": meta} if adds else {"global_step": step}
    with child(put_half, server.address, signal.SIGKILL, where) as (_, pipe):
        assert pipe.recv() == "half"
        until(lambda: client.stats().bytes == before.bytes)
    with pytest.raises(TimeoutError, match=r'0 of 1 rows.*fields are "n"\.'):
        client.get_meta(["x"], 1, step, "train", timeout=0)
    for row in (0, 1):
        with pytest.raises(store.StoreError, match='no field "x"'):
            client.get_data(meta.select([row], fields=["x"]))


def test_a_writer_that_wakes_after_its_put_was_aborted_damages_nothing(server, client, step):
    with child(put_half, server.address, signal.SIGSTOP, {"global_step": step}) as (writer, pipe):
        pipe.recv()
        until(lambda: client.stats().bytes == 0)
        meta = client.put({"x": torch.zeros(56, MIB, dtype=torch.uint8)}, global_step=step)
        writer.resume()
        assert isinstance(pipe.recv(), store.StoreError)
    assert not client.get_columns(meta)["x"].any() and client.stats().rows == 56


async def test_puts_that_are_cancelled_while_they_copy_leave_no_pages(ray_cluster, monkeypatch):
    copy_in, copying_now, cancelled = copying.copy_in, threading.Event(), threading.Event()
    monkeypatch.setattr(copying, "copy_in", lambda *more: (copying_now.set(), cancelled.wait(), copy_in(*more)))
    with store.serve() as server, store.connect(server.address) as client:
        putting = asyncio.create_task(client.put_async({"x": torch.ones(16, MIB)}, global_step=0))
        await until_async(copying_now.is_set)
        putting.cancel()
        await asyncio.wait([putting], timeout=0.5)
        cancelled.set()
        await asyncio.wait([putting])
        await asyncio.get_running_loop().shutdown_default_executor()
        assert putting.cancelled()
        await until_async(lambda: resident_bytes(arena_of(units_of(server)[0].pid)) == 0, 10)


def test_six_rows_for_four_leave_nothing(client, step):
    meta = client.put({"n": torch.arange(4)}, global_step=step)
    with pytest.raises(store.StoreError, match="6 rows, but the metadata names 4"):
        client.put({"more": torch.arange(6)}, metadata=meta)
    with pytest.raises(store.StoreError, match='"n" has 4, "more" has 6'):
        client.put({"n": torch.arange(4), "more": torch.arange(6)}, global_step=step)
    with pytest.raises(TimeoutError, match=r'4 of 5 rows.*fields are "n"\.'):
        client.get_meta(["n"], 5, step, "train", timeout=0)


def test_floats_are_refused_by_a_field_of_ints(client, step):
    meta = client.put({"n": torch.tensor([1])}, global_step=step)
    for where in ({"global_step": step}, {"metadata": meta}):
        with pytest.raises(store.StoreError, match=r'"n" holds dense int64.*float32'):
            client.put({"other": [1], "n": torch.tensor([0.5])}, **where)
    assert client.get_columns(meta)["n"].tolist() == [1] and client.stats().rows == 1


@pytest.mark.parametrize("width", [1, MIB], ids=["small", "large"])
def test_cleared_rows_are_a_typed_error_and_what_was_read_stays(client, step, width):
    client.put({"n": torch.ones(3, width)}, global_step=step)
    meta = client.get_meta(["n"], 3, step, "train")
    first, second = client.get_data(meta), client.get_data(meta)
    second["n"].zero_()
    assert client.get_data(meta)["n"].all()
    client.clear(meta)
    newer = client.put({"n": torch.full([3, width], 7.0)}, global_step=step)
    for call in (client.get_data, client.ack, lambda meta: client.put({"n": torch.zeros(3, width)}, metadata=meta)):
        with pytest.raises(store.StaleRowsError, match="cleared"):
            call(meta)
    assert (first["n"] == 1).all() and (client.get_data(newer)["n"] == 7).all()


def test_a_clear_in_the_middle_of_a_read_gives_the_error_and_a_move_gives_the_data(client, step, monkeypatch):
    def reading(meta, meanwhile):
        def copy_late(parts, memory):
            monkeypatch.undo()
            meanwhile()
            for _ in range(2):  # into the memory that the rows had
                client.put({"n": torch.zeros(4, MIB // 4)}, global_step=step)
            copying.copy_out(parts, memory)

        monkeypatch.setattr(copying, "copy_out", copy_late)
        return client.get_data(meta)["n"]

    meta = client.put({"n": torch.ones(4, MIB // 4)}, global_step=step)
    assert reading(meta.select([0]), lambda: client.clear(meta.select([1, 2, 3]))).all()
    with pytest.raises(store.StaleRowsError):
        reading(meta.select([0]), lambda: client.clear(meta))


def churn(pipe, address, step):
    client = store.connect(address)
    for number in range(1, 150):
        pipe.send((number, meta := client.put({"n": torch.full([8, MIB // 8], number)}, global_step=step)))
        pipe.recv()
        if number % 2:
            client.put({"other": torch.zeros(1, number * 2000)}, global_step=step + 10**6)
        client.clear(meta)
        client.clear(client.put({"n": torch.zeros(8, MIB // 8, dtype=torch.int64)}, global_step=step))
        client.clear(global_step=step + 10**6)
    pipe.send(None)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_clear_that_races_a_read_gives_the_original_data_or_the_error(server, step, shared_memory):
    reads = 0
    with (
        store.connect(server.address, shared_memory=shared_memory) as client,
        child(churn, server.address, step) as (_, pipe),
    ):
        for number, meta in iter(pipe.recv, None):
            with pytest.raises(store.StaleRowsError):
                assert (client.get_columns(meta)["n"] == number).all()
                pipe.send("clear it")
                while True:
                    assert (client.get_columns(meta)["n"] == number).all()
            reads += 1
    assert reads == 149


def test_closing_the_server_frees_its_memory_though_a_client_is_left_open(ray_cluster):
    with store.serve() as server:
        client = store.connect(server.address)
        meta = client.put({"x": torch.ones(8, MIB)}, global_step=0)
        arena = Path(f"/proc/self/fd/{client._context.mapped_units.file(0).descriptor}")
        assert resident_bytes(arena) >= 32 * MIB
    assert resident_bytes(arena) == 0
    with within(10), pytest.raises(store.UnavailableError):
        client.get_data(meta)


def test_closing_a_frozen_store_leaves_no_process(ray_cluster):
    with store.serve() as server:
        frozen = [*units_of(server), *controllers_of(server)]
        for process in frozen:
            process.suspend()
    until(lambda: all(is_gone(process.pid) for process in frozen), 60)
