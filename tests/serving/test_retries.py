import asyncio
import threading

import pytest

from tidemill.serving.retries import ServerUnavailable, retry


@pytest.fixture
def waits(monkeypatch):
    async def sleep(seconds, real=asyncio.sleep):
        if threading.current_thread() is threading.main_thread():
            slept.append(seconds)
        else:  # such as another test's HTTP server
            await real(seconds)

    slept = []
    monkeypatch.setattr(asyncio, "sleep", sleep)
    return slept


def failing(*errors):
    async def call():
        if error := next(left, None):
            raise error
        return "answer"

    left = iter(errors)
    return lambda: call()


async def test_waits_double_up_to_the_limit_with_jitter(waits):
    assert await retry(failing(*[ServerUnavailable()] * 5), max_wait_s=4) == "answer"
    assert all(least <= wait <= 1.5 * least for wait, least in zip(waits, [0.5, 1, 2, 4, 4], strict=True))


@pytest.mark.parametrize(("asked", "least"), [(7, 7), (86_400, 60)])
async def test_a_server_may_ask_for_a_wait_of_up_to_a_minute(waits, asked, least):
    (error := ServerUnavailable()).retry_after_s = asked
    await retry(failing(error))
    assert least <= sum(waits) <= 1.5 * least


async def test_the_last_attempt_s_error_is_raised_and_any_other_kind_at_once(waits):
    with pytest.raises(ServerUnavailable, match="second"):
        await retry(failing(ServerUnavailable("first"), ServerUnavailable("second")), attempts=2)
    with pytest.raises(ValueError):
        await retry(failing(ValueError()))
    assert len(waits) == 1
