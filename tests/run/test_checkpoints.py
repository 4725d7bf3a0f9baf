"""When the `Checkpointer` saves, and what it leaves if the ranks never finish. The ranks are stand-ins."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from tidemill.core.errors import RunError
from tidemill.run.checkpoints import Checkpointer
from tidemill.run.config import LoopConfig
from tidemill.run.folder.run_folder import Progress, RunFolder
from tidemill.run.monitor.display import Display


def checkpointer(path, **options):
    """It is at step 1. The ranks have written once `written` has a result."""
    folder, progress, written, saved = RunFolder(path), Progress(), asyncio.Future(), []
    (path / "checkpoints").mkdir(exist_ok=True)
    for record in (folder.ledger, folder.metrics):
        record.truncate(0)
    learners = mock.AsyncMock(until_saved=lambda: written, **{"find_divergence.return_value": None})
    components = SimpleNamespace(learners=learners, engines=mock.AsyncMock())
    checkpoints = Checkpointer(LoopConfig(**options), components, folder, progress, Display(), saved.append)
    progress.step = 1
    return SimpleNamespace(checkpoints=checkpoints, folder=folder, written=written, saved=saved, learners=learners)


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        ({}, 1800),
        ({"checkpoint_every": 0}, None),
        ({"checkpoint_every_s": 0}, None),
        ({"checkpoint_every": 0, "checkpoint_every_s": 60}, 60),
    ],
)
async def test_one_is_due_by_time_but_not_while_another_is_written(tmp_path, monkeypatch, options, seconds):
    def is_due_at(now):
        clock.monotonic = lambda: now
        return run.checkpoints.is_interim_due(False)

    monkeypatch.setattr("tidemill.run.checkpoints.time", clock := SimpleNamespace(monotonic=lambda: 0))
    run = checkpointer(tmp_path, **options)
    assert not is_due_at((seconds or 1e6) - 1) and is_due_at(seconds or 1e6) == bool(seconds)
    assert run.checkpoints.is_interim_due(True)
    await run.checkpoints.save()
    await run.checkpoints.before_record()
    assert not (is_due_at(1e9) or run.checkpoints.is_interim_due(True) or run.saved or run.folder.checkpoints())
    run.written.set_result({})
    await run.checkpoints.until_written()
    assert [each.step for each in run.saved] == [run.folder.checkpoint_step()] == [1]
    assert is_due_at(1e9) == bool(seconds)


async def test_a_cancelled_run_gives_up_the_checkpoint_that_is_being_written(tmp_path):
    async def train():
        try:
            await run.checkpoints.save()
            has_begun.set()
            await asyncio.Future()
        finally:
            await run.checkpoints.until_written()

    run, has_begun = checkpointer(tmp_path), asyncio.Event()
    training = asyncio.create_task(train())
    await has_begun.wait()
    training.cancel()
    await asyncio.wait([training], timeout=60)
    assert training.cancelled() and not run.saved and not any((tmp_path / "checkpoints").iterdir())


async def test_weights_that_fail_the_probe_are_saved_neither_as_a_checkpoint_nor_as_a_model(tmp_path):
    run = checkpointer(tmp_path)
    run.learners.find_divergence.return_value = 50.0
    for save in (run.checkpoints.save(), run.checkpoints.save_model(merges=False)):
        with pytest.raises(RunError, match="after step 1, the weights are too large to train, at 50 on average"):
            await save
    assert not (run.folder.model.exists() or any((tmp_path / "checkpoints").iterdir()))
