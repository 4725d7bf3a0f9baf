"""64 producers and 8 consumers, each a process, through a store that holds a tenth of their data."""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import torch

from tests.store.processes import arena_of, child, controllers_of, resident_bytes, units_of
from tests.waiting import is_gone, until
from tidemill import store

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")]

PRODUCERS, CONSUMERS, ROWS_EACH, BATCH = 64, 8, 80, 8
CAPACITY = 32 * 2**20
ROW_NUMBERS = CAPACITY * 10 // (PRODUCERS * ROWS_EACH) // 8


def row(number):
    """From half to one and a half times the mean size."""
    return torch.arange(ROW_NUMBERS // 2 + number * 997 % ROW_NUMBERS) + number


def produce(pipe, address, producer):
    client, size = store.connect(address, shared_memory=producer % 4 > 0), [1, 5, 16][producer % 3]
    pipe.recv()
    for first in range(producer * ROWS_EACH, (producer + 1) * ROWS_EACH, size):
        numbers = range(first, first + size)
        client.put({"n": list(numbers), "x": [row(number) for number in numbers]}, global_step=0, timeout=300)
    pipe.send("done")


def consume(pipe, address, dies):
    client = store.connect(address)
    while True:
        meta = client.get_meta(["n", "x"], BATCH, 0, "train", timeout=None)
        if dies:
            os.kill(os.getpid(), 9)
        rows = client.get_columns(meta)
        client.ack(meta)
        client.clear(meta)
        pipe.send([n for n, x in zip(rows["n"], rows["x"], strict=True) if x.equal(row(n))])


def own_bytes(processes):
    return sum(each.rss - each.shared for each in map(psutil.Process.memory_info, processes))


def holders_of_store_memory():
    """Among this process and its descendants, since other tests may be running."""
    holders, own = [], psutil.Process()
    for pid in (process.pid for process in [own, *own.children(recursive=True)]):
        with suppress(OSError):
            if arena_of(pid) or "memfd:tidemill-store" in Path(f"/proc/{pid}/maps").read_text():
                holders.append(pid)
    return holders


def shared_files():
    return set(Path("/dev/shm").iterdir())


def test_all_rows_arrive_once_in_bounded_memory_and_nothing_is_left():
    files, holders, arrived = shared_files(), set(holders_of_store_memory()), []
    with (
        store.serve(units=2, capacity_bytes=CAPACITY) as server,
        store.connect(server.address) as client,
        ExitStack() as stack,
    ):
        processes = units_of(server) + controllers_of(server)
        arenas, own_before = [arena_of(unit.pid) for unit in processes[:2]], own_bytes(processes)
        producers = [stack.enter_context(child(produce, server.address, each))[1] for each in range(PRODUCERS)]
        for pipe in producers:
            pipe.send("start")
        until(lambda: client.stats().waiting_puts >= PRODUCERS // 2)
        stack.enter_context(child(consume, server.address, True))
        until(lambda: client.stats().redelivered_rows == BATCH)
        consumers = [stack.enter_context(child(consume, server.address, False))[1] for _ in range(CONSUMERS)]

        def all_have_arrived():
            assert client.stats().bytes <= CAPACITY
            assert sum(map(resident_bytes, arenas)) < 3 * CAPACITY
            assert own_bytes(processes) - own_before < 3 * CAPACITY
            for pipe in consumers:
                while pipe.poll():
                    arrived.extend(pipe.recv())
            return len(arrived) >= PRODUCERS * ROWS_EACH

        until(all_have_arrived, 400)
        assert sorted(arrived) == list(range(PRODUCERS * ROWS_EACH))
        assert [pipe.recv() for pipe in producers] == ["done"] * PRODUCERS
        assert client.stats().bytes == 0
    until(lambda: set(holders_of_store_memory()) <= holders)
    until(lambda: shared_files() <= files)


PROGRAM = """
import torch
from tidemill import store
client = store.connect(store.serve(units=2, controllers=2, capacity_bytes=2**26).address)
while True:
    meta = client.put({"x": torch.ones(10, 2**20)}, global_step=0)
    print("running", flush=True)
    client.clear(meta)
"""


@pytest.mark.parametrize("victims", ["the program", "every process"])
def test_nothing_is_left_in_shared_memory_after_kill_9(victims):
    files, holders = shared_files(), set(holders_of_store_memory())
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, text=True) as program:
        try:
            assert program.stdout.readline() == "running\n"
            assert len(set(holders_of_store_memory()) - holders) == 3
            family = psutil.Process(program.pid).children(recursive=True)
            for process in family[:0:-1] if victims == "every process" else ():  # but the head, which tidies /tmp
                with suppress(psutil.Error):
                    process.kill()
        finally:
            program.kill()
    until(lambda: all(is_gone(process.pid) for process in family))
    until(lambda: shared_files() <= files)
