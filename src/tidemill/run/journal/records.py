"""What the journal records, and which of its records a run can still use. No I/O.

A step's record holds all that decided its update. So from the same weights, it gives the same weights again, and the
groups that those had sampled are still good.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import msgspec

from tidemill.run.folder.run_folder import Progress
from tidemill.store.protocol.wire import FieldType


class _OfTask(msgspec.Struct, frozen=True):
    id: str
    """A task that is sampled again gets another."""
    task: str
    number: int | None
    """None for a held-out task."""
    step: int
    """The step that it was scheduled for."""
    versions: tuple[int, int] | None
    """The oldest and the newest policy version of its tokens, if any is known."""


class GroupRecord(_OfTask, frozen=True, tag="group"):
    """A task's finished group. Its frame's body has the values of its `fields`, one after another."""

    resampled: int
    status: dict[str, Any]
    fields: dict[str, tuple[FieldType, list[int]]]
    """The type of each field in the store, and its size in each row."""


class EpisodeRecord(_OfTask, frozen=True, tag="episode"):
    """An episode that has finished before its group. Its frame's body is a `FinishedEpisode`'s data."""

    rollout: int


class Member(msgspec.Struct, frozen=True, array_like=True):
    """What a step has made of a group."""

    id: str
    is_filtered: bool
    min_version: int | None
    left_behind_at: int | None


class StepRecord(msgspec.Struct, frozen=True, tag="step"):
    step: int
    steps: int
    """`train.steps` at the time."""
    learning_rate: float
    max_staleness: int
    members: list[Member]
    left_behind: list[int]
    replacements: list[int]
    timeout_s: float
    replaced_runners: int

    @property
    def id(self) -> str:
        return f"step {self.step}"


Record = EpisodeRecord | GroupRecord | StepRecord


def encode(record: Record) -> bytes:
    # The standard library's JSON keeps what a user's code may give: NaN, and text that is not valid Unicode.
    return json.dumps(msgspec.to_builtins(record)).encode()


def decode(head: bytes) -> Record:
    return msgspec.convert(json.loads(head), Record)


def not_covered(records: Iterable[Record], checkpoint: Progress) -> Iterator[Record]:
    """Those that a resume from the checkpoint might need."""
    unfinished = {*checkpoint.in_flight, *checkpoint.left_behind}
    evaluated = checkpoint.step if "eval/reward" in checkpoint.metrics else checkpoint.step - 1
    for record in records:
        if isinstance(record, StepRecord):
            is_needed = record.step > checkpoint.step
        elif record.number is None:
            is_needed = record.step > evaluated
        else:
            is_needed = record.number >= checkpoint.position or record.number in unfinished
        if is_needed:
            yield record


def usable(records: Iterable[Record], checkpoint: Progress, steps: int) -> list[Record]:
    """The steps that can be trained again from the checkpoint, and the groups of weights that they come to.

    A task that has failed runs again, unless a step has recorded it so.
    """
    by_id = {record.id: record for record in not_covered(records, checkpoint)}
    recorded = {record.step: record for record in by_id.values() if isinstance(record, StepRecord)}
    replayed, last = set[str](), checkpoint.step
    for step in map(recorded.get, count(checkpoint.step + 1)):
        # The last step has to wait for every task, so a step that has only now become the last is taken anew.
        if (
            not step
            or (step.step >= steps and step.steps != steps)
            or any(each.id not in by_id for each in step.members)
        ):
            break
        replayed |= {step.id, *(each.id for each in step.members)}
        last = step.step

    def is_usable(record: Record) -> bool:
        if record.id in replayed or isinstance(record, StepRecord):
            return record.id in replayed
        newest = record.step if record.number is None else (record.versions or [0])[-1]
        return newest <= last and (isinstance(record, EpisodeRecord) or record.status["ok"])

    return list(filter(is_usable, by_id.values()))
