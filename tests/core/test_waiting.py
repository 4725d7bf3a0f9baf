import asyncio
import threading

import pytest

from tidemill.core.waiting import in_thread


async def test_a_cancelled_call_on_a_thread_ends_only_once_the_function_has():
    started, may_end = threading.Event(), threading.Event()
    call = asyncio.create_task(in_thread(lambda: started.set() or may_end.wait(60)))
    await asyncio.to_thread(started.wait)
    call.cancel()
    assert not (await asyncio.wait([call], timeout=0.05))[0]
    may_end.set()
    with pytest.raises(asyncio.CancelledError):
        await call
