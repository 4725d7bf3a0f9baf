"""From a group's rows to the driver's view of it, and between that and the journal's records. No I/O."""

import uuid
from collections.abc import Mapping
from itertools import accumulate

import numpy as np

from tidemill.rollout.results import Status
from tidemill.rollout.runner.rows import SUMMARY_FIELDS
from tidemill.run.batches.batch import Batch, Group, Split
from tidemill.run.batches.tasks import TaskRow, group_of
from tidemill.run.config import LoopConfig
from tidemill.run.journal.records import GroupRecord, Member, StepRecord
from tidemill.store.codec.columns import Cells, from_cells
from tidemill.store.meta import BatchMeta


def group_from(row: TaskRow, split: Split, status: Status, cells: Mapping[str, Cells]) -> Group:
    """`cells` are all of `status.rows`. With no rows, the store gives none."""
    if not cells:
        return group_of(row, split, status, [])
    columns = from_cells({name: cells[name] for name in SUMMARY_FIELDS}, nested=False)
    turns = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    group, mask = group_of(row, split, status, turns), cells["action_mask"]
    versions = np.where(mask.values, cells["versions"].values.view(np.int32), -1)
    for its in np.split(versions, list(accumulate(mask.sizes[:-1]))):
        known, counts = np.unique(its[its >= 0], return_counts=True)
        group.versions.append(dict(zip(known.tolist(), counts.tolist(), strict=True)))
    return group


def group_record(group: Group, step: int, cells: Mapping[str, Cells]) -> GroupRecord:
    status = {name: value for name, value in vars(group.status).items() if name != "rows"}
    fields = {name: (each.type, each.sizes) for name, each in cells.items()}
    versions = group.version_range
    return GroupRecord(uuid.uuid4().hex, group.task, group.number, step, versions, group.resampled, status, fields)


def status_from(record: GroupRecord, rows: BatchMeta) -> Status:
    return Status(**record.status, rows=rows)


def step_record(batch: Batch, config: LoopConfig, learning_rate: float) -> StepRecord:
    members = [Member(each.record_id, each.is_filtered, each.min_version, each.left_behind_at) for each in batch.groups]
    return StepRecord(
        batch.step,
        config.steps,
        learning_rate,
        config.max_staleness,
        members,
        batch.left_behind,
        batch.replacements,
        batch.timeout_s,
        batch.replaced_runners,
    )
