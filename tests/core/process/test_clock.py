import asyncio
import signal
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidemill.core.process import clock

RUNNING = st.tuples(st.just("running"), st.floats(0, 0.9))
BUSY = st.tuples(st.just("busy"), st.floats(0, 600))
SUSPENDED = st.tuples(st.just("suspended"), st.floats(2, 10**5))


@given(st.lists(RUNNING | BUSY | SUSPENDED))
def test_time_counts_while_the_process_runs_or_holds_the_gil_but_not_while_it_is_suspended(spans):
    made, system_s, cpu_s = clock.Clock(), 100.0, 0.0
    last = made.read(system_s, cpu_s)
    for kind, seconds in spans:
        system_s, cpu_s = system_s + seconds, cpu_s + seconds * (kind == "busy")
        passed, last = made.read(system_s, cpu_s) - last, made.read(system_s, cpu_s)
        assert passed == pytest.approx(0.2 if kind == "suspended" else seconds, abs=1e-6)


def test_a_process_that_is_still_stopped_after_a_suspension_gets_longer(monkeypatch):
    monkeypatch.setattr(clock, "_clock", made := clock.Clock())
    made.read(0, 0), made.read(500, 0)
    monkeypatch.setattr(clock, "now", lambda: 15)
    assert [clock.is_frozen(since) for since in (-10, 0, 1, 10, 14)] == [True, False, False, True, False]


async def test_a_timeout_expires_and_leaves_no_timer():
    async with clock.timeout(0.01):
        pass
    async with clock.timeout(None):
        await asyncio.sleep(0.03)
    with pytest.raises(TimeoutError):
        async with clock.timeout(0):
            await asyncio.Event().wait()


SUSPENDS_ITSELF = """
import asyncio, os, signal
from tidemill.core.process import clock

async def work(timeout):
    async with timeout(1.5):
        print(flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        await asyncio.sleep(0.01)

{}
"""


@pytest.mark.slow
def test_no_timeout_expires_in_a_suspension():
    ways = "asyncio.run(work(clock.timeout))", "clock.EventLoop().run_until_complete(work(asyncio.timeout))"
    commands = [[sys.executable, "-c", SUSPENDS_ITSELF.format(way)] for way in ways]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    for process in processes:
        with process.stdout as output:
            output.readline()
    time.sleep(2)  # the suspension
    for process in processes:
        process.send_signal(signal.SIGCONT)
    assert [process.wait() for process in processes] == [0, 0]
