"""A group's rows as the driver scores them, with no store."""

from types import SimpleNamespace

from tidemill.run.batches.advantages import compute_advantages
from tidemill.run.batches.batch import Batch, Group, TeacherScores
from tidemill.store import BatchMeta
from tidemill.trainer.choice import choose_algorithm


def scored(turns, config, log_ratios=()):
    """A row's id is its index in `turns`."""
    indexes = list(range(len(turns)))
    status = SimpleNamespace(rows=BatchMeta(rows=indexes, _steps=indexes, _units=indexes, _leases=indexes))
    group = Group("train/0", 0, "", 0, "", status, turns, [TeacherScores(each, {}) for each in log_ratios])
    return compute_advantages(Batch(1, "train", [group], True, 0, 0), choose_algorithm(config.train), config)
