import asyncio

import pytest

from tidemill import TidemillError
from tidemill.run.monitor import live


def test_a_run_that_was_killed_on_another_machine_hides_no_live_one(tmp_path):
    going, killed = tmp_path / "going", tmp_path / "a killed one"
    going.mkdir(), killed.mkdir()

    async def report():
        return {"run": "going"}

    async def ask():
        async with live.answering(going, "127.0.0.1", report):
            (killed / live.FILE).write_text("another-" + (going / live.FILE).read_text())
            return await asyncio.to_thread(live.ask_all, live.candidates(tmp_path))

    assert asyncio.run(ask()) == {going: {"run": "going"}}
    with pytest.raises(TidemillError, match="started on another-"):
        live.ask_all(live.candidates(tmp_path))
