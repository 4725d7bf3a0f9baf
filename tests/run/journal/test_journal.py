"""What a journal gives back when it is opened again."""

import asyncio
import math
import threading

import numpy as np
import pytest

from tidemill.run.folder.run_folder import Progress
from tidemill.run.journal import journal as module
from tidemill.run.journal.file import JournalFile
from tidemill.run.journal.journal import Journal
from tidemill.run.journal.records import GroupRecord, Member, StepRecord
from tidemill.store.codec.columns import Cells
from tidemill.store.protocol.wire import FieldType

TOKENS = FieldType("ragged", "int32", (-1,), 4)


def cells_of(name):
    return {"tokens": Cells(TOKENS, [8, 192], np.frombuffer(name.encode().ljust(200, b"."), np.uint8))}


def add_group(journal, number, version, *, ok=True, step=1, name=None, **status):
    name = name or f"train/{number}"
    fields = {"tokens": (TOKENS, [8, 192])}
    record = GroupRecord(f"{name}@{version}", name, number, step, (0, version), 0, {"ok": ok} | status, fields)
    journal.add_group(record, cells_of(name))
    return record.id


def add_step(journal, step, *groups):
    journal.add_step(StepRecord(step, 10, 1e-3, 2, [Member(each, False, None, None) for each in groups], [], [], 60, 0))


@pytest.fixture
def said():
    return []


@pytest.fixture
async def path(tmp_path):
    """Steps 1 and 2, of a task each. Tasks 2 and 3 have finished since, and so has one of step 2's held-out tasks."""
    await (journal := Journal(tmp_path / "journal.bin", print)).open(Progress(), 10)
    add_step(journal, 1, add_group(journal, 0, 0))
    add_group(journal, 2, 1)
    add_step(journal, 2, add_group(journal, 1, 1, ok=False))
    add_group(journal, None, 2, step=2, name="eval/2/0")
    add_group(journal, 4, 2, ok=False)
    add_group(journal, 3, 2)
    await journal.close()
    return journal.path


@pytest.fixture
def contents(path, said):
    async def contents(checkpoint=None, steps=10):
        await (journal := Journal(path, said.append)).open(checkpoint or Progress(), steps)
        tasks = [name for name in (*(f"train/{number}" for number in range(5)), "eval/2/0") if journal.latest(name)]
        for name in tasks:
            found, written = (await journal.cells(journal.latest(name)))["tokens"], cells_of(name)["tokens"]
            assert (*found[:2], bytes(found.values)) == (*written[:2], bytes(written.values))
        await journal.close()
        return [step for step in range(5) if journal.step(step)], " ".join(tasks).replace("train/", "")

    return contents


async def test_all_comes_back_but_a_failure_that_no_step_has_recorded(contents, said):
    assert await contents() == ([1, 2], "0 1 2 3 eval/2/0") and not said


async def test_a_torn_end_loses_one_group_and_is_named_once(path, contents, said):
    path.write_bytes(path.read_bytes()[:-1])
    assert await contents() == await contents() == ([1, 2], "0 1 2 eval/2/0")
    assert len(said) == 1 and str(path) in said[0]


async def test_a_step_that_has_lost_a_group_takes_along_what_its_weights_have_sampled(path, contents):
    path.write_bytes(path.read_bytes().replace(b"train/1...", bytes(10)))
    assert await contents() == ([1], "0 2")


async def test_a_step_that_has_become_the_last_is_not_replayed(contents):
    assert await contents(steps=2) == ([1], "0 2")


async def test_groups_of_lost_weights_stay_lost_when_their_step_is_trained_anew(path, contents):
    path.write_bytes(path.read_bytes().replace(b"train/0...", bytes(10)))
    await (journal := Journal(path, print)).open(Progress(), 10)
    add_step(journal, 1, add_group(journal, 0, 0))
    await journal.close()
    assert await contents() == ([1], "0")


@pytest.mark.parametrize(
    ("checkpoint", "left"),
    [
        (Progress(1, 1), ([2], "1 2 3 eval/2/0")),
        (Progress(2, 2), ([], "2 3 eval/2/0")),
        (Progress(2, 4, in_flight=[2], metrics={"eval/reward": 1}), ([], "2")),
        (Progress(2, 4, left_behind={3: 2}, metrics={"eval/reward": 1}), ([], "3")),
        (Progress(3, 5), ([], "")),
    ],
)
async def test_a_checkpoint_removes_what_it_covers(path, contents, checkpoint, left):
    await (journal := Journal(path, print)).open(Progress(), 10)
    size = path.stat().st_size
    journal.trim(checkpoint)
    await journal.close()
    assert path.stat().st_size < size if left[1] else not path.exists()
    assert await contents(checkpoint) == left
    assert await contents() == ([], "")  # from an older checkpoint, all of it is of other weights


async def test_it_is_large_until_it_has_been_trimmed(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_LARGE_BYTES", 300)
    journal, sizes = Journal(tmp_path / "journal.bin", print), []
    for number in range(2):
        add_group(journal, number, 0)
        sizes.append(journal.is_large)
    journal.trim(Progress(1, 1))
    await journal.close()
    assert [*sizes, journal.is_large] == [False, True, False]


async def test_a_record_that_is_damaged_later_is_not_used(path, said):
    await (journal := Journal(path, said.append)).open(Progress(), 10)
    assert await journal.cells(record := journal.latest("train/2"))
    path.write_bytes(path.read_bytes().replace(b"train/2...", bytes(10)))
    assert (await journal.cells(record), journal.latest("train/2"), len(said)) == (None, None, 1)
    await journal.close()


async def test_a_status_keeps_what_a_user_s_code_has_given(tmp_path):
    add_group(journal := Journal(tmp_path / "journal.bin", print), 0, 0, message="\udcff", metrics=[{"a": math.inf}])
    await journal.close()
    await (journal := Journal(journal.path, print)).open(Progress(), 1)
    await journal.close()
    assert journal.latest("train/0").status == {"ok": True, "message": "\udcff", "metrics": [{"a": math.inf}]}


async def test_only_a_full_queue_waits_for_the_disk_and_a_failed_write_is_raised(tmp_path, monkeypatch):
    def full_disk(*_):
        assert may_write.wait(60)
        raise OSError("No space left")

    may_write, journal = threading.Event(), Journal(tmp_path / "journal.bin", print)
    monkeypatch.setattr(JournalFile, "append", full_disk)
    monkeypatch.setattr(module, "_MOST_QUEUED_BYTES", 300)
    add_group(journal, 0, 0)
    await journal.until_room()
    add_group(journal, 1, 0)
    waiting = asyncio.create_task(journal.until_room())
    await asyncio.sleep(0)
    assert not waiting.done()
    may_write.set()
    with pytest.raises(OSError, match="No space left"):
        await waiting
    await journal.close()
