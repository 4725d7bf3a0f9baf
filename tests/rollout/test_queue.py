from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tidemill.core.experience import EID, Experience
from tidemill.rollout.config import SchedulerConfig
from tidemill.rollout.queue import Queue
from tidemill.rollout.results import Outcome


def queue(runners=1, **options):
    made = Queue(SchedulerConfig(**options))
    for runner in range(runners):
        made.runner_ready(runner)
    return made


def outcome(attempt, failed=()):
    runs = [run for run in attempt.piece.runs if run not in failed]
    experiences = [Experience(tokens=[], eid=EID(task=attempt.piece.task.number, run=run)) for run in runs]
    return Outcome(list(failed), "failed" if failed else None, False, [{}] * len(runs), experiences)


EVENTS = st.tuples(
    st.sampled_from(["add", "add", "succeed", "fail", "lose", "cancel", "take"]), st.integers(0, 20), st.integers(1, 4)
)


@given(st.lists(EVENTS, max_size=60), st.sampled_from([None, 1, 3]), st.integers(0, 2))
def test_each_task_gets_one_status_or_is_cancelled_and_no_run_comes_twice(events, split, retries):
    tasks = queue(2, max_concurrent_tasks=3, max_repeat_times_per_runner=split, max_retry_times=retries)
    added, attempts, statuses, delivered, cancelled_up_to = [], [], [], Counter(), {0: 0, 1: 0}

    def take(batch):
        taken, experiences = tasks.take(batch)
        statuses.extend(taken)
        delivered.update((each.eid.task, each.eid.run) for each in experiences)

    for event, pick, runs in events:
        if event == "add":
            tasks.add(pick % 2, None, runs, is_async=pick % 3 > 0)
            added.append((pick % 2, runs))
        elif event in ("succeed", "fail") and attempts:
            attempt = attempts[-1 - pick % len(attempts)]  # it may have ended long ago
            is_live = attempt.id in tasks.running
            failed = attempt.piece.runs[::runs] if event == "fail" else ()
            assert tasks.finish(attempt.id, outcome(attempt, failed)) == is_live
        elif event == "lose":
            tasks.runner_lost(pick % 2, "lost")
            tasks.runner_ready(pick % 2)
        elif event == "cancel":
            tasks.cancel([pick % 2])
            cancelled_up_to[pick % 2] = len(added)
        elif event == "take":
            take(pick % 2)
        attempts += tasks.assign()
        loads = Counter(each.runner for each in tasks.running.values())
        assert all(loads[each.runner] <= (1 if each.piece.alone else 3) for each in tasks.running.values())
        assert not tasks.waiting or len(loads) == 2  # nothing waits while a runner is idle

    while tasks.assign() or tasks.running:
        for attempt in list(tasks.running.values()):
            tasks.finish(attempt.id, outcome(attempt))
    take(0)
    take(1)
    ended = Counter(status.task for status in statuses)
    assert set(ended.values()) <= {1}
    assert all(number in ended for number, (batch, _) in enumerate(added) if number >= cancelled_up_to[batch])
    assert delivered == Counter((each.task, run) for each in statuses if each.ok for run in range(added[each.task][1]))
    assert all(1 <= status.attempts <= retries + 1 for status in statuses)


def test_the_lowest_batch_goes_first_and_in_order_within_it():
    tasks = queue()
    for batch in ["warm-up", 10, "3/eval", 3, 10]:
        tasks.add(batch, None, 1, is_async=True)
    assert [attempt.piece.task.number for attempt in tasks.assign()] == [3, 2, 1, 4, 0]


def test_tasks_that_shared_a_dead_runner_run_apart_so_that_only_the_killer_fails():
    tasks = queue(max_retry_times=0)
    for _ in range(3):
        tasks.add(0, None, 1, is_async=True)
    while attempts := tasks.assign():
        if any(attempt.piece.task.number == 1 for attempt in attempts):
            tasks.runner_lost(0, "killed")
            tasks.runner_ready(0)
        else:
            tasks.finish(attempts[0].id, outcome(attempts[0]))
    assert [(status.ok, status.attempts) for status in tasks.take(0)[0]] == [(True, 1), (False, 1), (True, 1)]
