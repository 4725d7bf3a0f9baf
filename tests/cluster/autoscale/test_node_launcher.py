import asyncio

from tidemill.cluster.autoscale import node_launcher
from tidemill.cluster.runtime.port import listening


async def test_a_node_waits_for_a_driver_that_is_suspended(monkeypatch):
    async def answer_late(reader, writer):
        await reader.readline()
        await asyncio.sleep(2 * node_launcher._CONNECT_TIMEOUT_S)
        writer.write(node_launcher.ACCEPTED)

    monkeypatch.setattr(node_launcher, "_CONNECT_TIMEOUT_S", 0.2)
    async with listening("127.0.0.1", answer_late) as driver:
        monkeypatch.setenv(node_launcher.DRIVER_VARIABLE, driver.text())
        with await asyncio.to_thread(node_launcher._connect, "block-1") as connection:
            assert connection.gettimeout() is None
