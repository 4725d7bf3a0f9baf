from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidemill.rollout.config import SchedulerConfig
from tidemill.rollout.scheduler.time_limit import TimeLimit


class Batches:
    """Runs batches of tasks at once, with two retries. Timeouts come after the successes, as they do."""

    def __init__(self, ratio=3, enable=True):
        dynamic = {"enable": enable, "ratio": ratio, "warmup_tasks": 4}
        self.limit, self._numbers = TimeLimit(SchedulerConfig(max_timeout=1000, dynamic_timeout=dynamic)), count()

    def run(self, times):
        """Returns how many failed."""
        tasks = {next(self._numbers): seconds for seconds in times}
        for _ in range(3):
            limit = self.limit.seconds
            for task in [task for task in tasks if tasks[task] <= limit]:
                self.limit.succeeded(task, tasks.pop(task))
            for task in tasks:
                self.limit.timed_out(task, limit)
        return len(tasks)


def test_the_limit_is_the_ratio_times_the_mean_once_warm_and_at_most_the_maximum():
    batches = Batches()
    batches.run([1, 2, 3])
    assert batches.limit.seconds == 1000
    batches.run([6])
    assert batches.limit.seconds == 9
    for other, expected in ((Batches(ratio=500), 1000), (Batches(enable=False), 1000)):
        other.run([3] * 4)
        assert other.limit.seconds == expected


def test_hung_tasks_among_good_ones_do_not_raise_the_limit():
    batches = Batches()
    for _ in range(20):
        assert batches.run([1e9, 1, 1, 1, 1] * 10) == 10
        assert batches.limit.seconds == 3


@given(st.floats(1.2, 10), st.floats(1, 500), st.integers(1, 50), st.integers(1, 10))
def test_the_limit_recovers_when_tasks_grow_slower_for_good(ratio, slower, size, history):
    batches = Batches(ratio)
    for _ in range(history):
        batches.run([1] * 100)
    failures = [batches.run([slower] * size) for _ in range(14)]
    assert failures[-1] == 0
    assert failures == sorted(failures, reverse=True)
    batches.run([slower] * 256)
    assert batches.limit.seconds == pytest.approx(min(1000, ratio * slower))


@pytest.mark.parametrize("size", [2, 20])
def test_the_limit_recovers_while_a_few_tasks_stay_quick(size):
    batches = Batches()
    batches.run([1] * 300)
    assert [batches.run([10, 10, 10, 10, 1] * size) for _ in range(16)][-3:] == [0] * 3
