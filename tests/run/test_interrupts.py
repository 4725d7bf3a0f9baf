import asyncio
import faulthandler
import signal

import pytest

from tests.waiting import signal_without_waking, until_async
from tidemill.run.interrupts import run_stoppable


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_hears_each_signal_whichever_thread_takes_it(number):
    """As after Ctrl-Z and `kill`, when the first thread to go on takes it."""

    async def work(stop, _):
        async with asyncio.timeout(30):
            await asyncio.to_thread(signal_without_waking, number)
            await stop.wait()
            await asyncio.to_thread(signal_without_waking, number)
            await asyncio.Event().wait()

    stops = []
    with pytest.raises(KeyboardInterrupt):
        run_stoppable(work, on_stop=lambda: stops.append(number))
    assert stops == [number]


def test_a_warning_never_cuts_a_save_short(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    heard, saved = [], []

    async def work(stop, _):
        for count in (1, 2):
            signal.raise_signal(signal.SIGUSR1)
            await until_async(lambda count=count: len(heard) == count)
        await stop.wait()
        await asyncio.to_thread(saved.append, True)

    run_stoppable(work, lambda: None, heard.append)
    assert saved and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_outside_slurm_the_warnings_signal_stays_with_faulthandler(monkeypatch, tmp_path):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)

    async def work(*_):
        assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
        signal.raise_signal(signal.SIGUSR1)

    with (tmp_path / "stacks").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False)
        try:
            run_stoppable(work, lambda: None)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert "in work" in (tmp_path / "stacks").read_text()
