import asyncio
import gc
import threading

import pytest

from tidemill.core.process.waiting import in_thread, shielded, unless_raised, unless_set


async def test_a_cancelled_call_on_a_thread_ends_only_once_the_function_has():
    started, may_end = threading.Event(), threading.Event()
    call = asyncio.create_task(in_thread(lambda: started.set() or may_end.wait(60)))
    await asyncio.to_thread(started.wait)
    call.cancel()
    assert not (await asyncio.wait([call], timeout=0.05))[0]
    may_end.set()
    with pytest.raises(asyncio.CancelledError):
        await call


async def fail():
    await asyncio.sleep(0)
    raise KeyError


async def test_work_that_is_a_gather_gives_way_to_a_watcher_s_error_and_to_an_event():
    with pytest.raises(KeyError):
        await unless_raised(asyncio.gather(asyncio.Event().wait()), fail())
    (event := asyncio.Event()).set()
    assert await unless_set(asyncio.gather(asyncio.Event().wait()), event) is None


async def test_the_error_of_shielded_work_is_not_logged_once_its_caller_has_gone(caplog):
    shielded(fail()).cancel()
    for _ in range(5):
        await asyncio.sleep(0)
    gc.collect()
    assert not caplog.records
