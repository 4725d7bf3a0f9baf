import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

from tests.waiting import until_async
from tidemill.serving import engine_pool
from tidemill.serving.actors.shell import Placement


async def test_an_engine_that_comes_during_an_update_gets_the_weights_after_those_that_serve(monkeypatch):
    """Otherwise the step would wait for it, and publishing would remove the folder that a server has just read."""

    async def call(method):
        if method == "watch":
            await asyncio.Event().wait()

    async def prepare(*_):
        pass

    async def send(_, version, *, is_first):
        sent.append((version, is_first))

    monkeypatch.setattr(engine_pool, "start_model", lambda *_: SimpleNamespace(call=SimpleNamespace(remote=call)))
    monkeypatch.setattr(engine_pool.ray, "kill", lambda _: None)
    sent, sync = [], SimpleNamespace(model_class="", prepare=prepare, send=send)
    pool = engine_pool.EnginePool(sync, lambda _: None, print, print)
    pool.load()
    async with AsyncExitStack() as stack:
        await pool.publish()
        await (await stack.enter_async_context(pool.running([Placement(None)])))
        async with pool.weights_changing(1):
            second = await stack.enter_async_context(pool.running([Placement(None)]))
            await until_async(lambda: pool.states()[-1]["state"] == "waiting for the trainer's weights")
        await pool.publish()
        await second
    assert sent == [(0, True), (1, False), (1, True)]
