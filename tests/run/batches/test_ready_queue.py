from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tidemill.run.batches.plan import TaskCursor
from tidemill.run.batches.ready_queue import Completion, ReadyQueue
from tidemill.run.config import LoopConfig


def queue_of(size, bound, steps=100):
    queue = ReadyQueue(LoopConfig(steps=steps, tasks_per_step=size, max_staleness=bound))
    queue.start(range(queue.room(1)))
    return queue


def take(queue, step):
    assert not queue.restart_expired(step)
    queue.remove((chosen := queue.choose(step)) or [])
    return chosen


@given(st.integers(1, 12), st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), st.randoms(use_true_random=True))
def test_however_tasks_finish_each_is_taken_once_with_a_token_in_the_bound(steps, size, bound, rounds, random):
    queue = ReadyQueue(LoopConfig(steps=steps, tasks_per_step=size, max_staleness=bound))
    cursor, running, complete, starts, ended = TaskCursor(0, []), {}, {}, Counter(), []
    for step in range(1, steps + 1):
        dropped = []
        while True:
            dropped += queue.drop_filtered(rounds * size - len(dropped))
            started = [*queue.restart_expired(step), *(fresh := cursor.take(queue.room(step)))]
            queue.start(fresh)
            running |= dict.fromkeys(started, step - 1)
            starts.update(started)
            assert len(queue) <= (bound + 1) * size
            if chosen := queue.choose(step):
                break
            for number in random.sample(list(running), random.randint(1, len(running))):
                newest, is_ok = random.randint(running.pop(number), step - 1), random.random() < 0.8
                is_filtered = is_ok and rounds > 0 and random.random() < 0.3
                complete[number] = Completion(is_ok, newest if is_ok else None, is_filtered)
                queue.finish(number, complete[number])
            if running and random.random() < 0.1:
                queue.hold(rerun := random.choice(list(running)), step)
                running[rerun] = step - 1
        trained = [complete[number] for number in chosen if complete[number].is_ok and not complete[number].is_filtered]
        assert len(chosen) == size and all(each.newest_version >= step - 1 - bound for each in trained)
        queue.remove(chosen)
        ended += chosen + dropped
    assert sorted(ended) == list(range(cursor.position)) and not len(queue)
    assert max(starts.values()) <= 2


def test_a_step_does_not_wait_for_a_slow_task_even_past_the_bound():
    queue, cursor = queue_of(1, 1), TaskCursor(2, [])
    for step in range(1, 6):
        queue.finish(step, Completion(True, step - 1))
        assert take(queue, step) == [step]
        queue.start(cursor.take(queue.room(step + 1)))
    queue.finish(0, Completion(True, 4))
    assert take(queue, 6) == [0]


def test_a_task_with_no_token_left_is_sampled_again_and_only_its_last_step_waits():
    queue = queue_of(1, 1)
    queue.finish(0, Completion(True, 0))
    queue.finish(1, Completion(True, 2))
    assert queue.restart_expired(3) == {0: 4}
    assert take(queue, 3) == [1]
    queue.start([2])
    queue.finish(2, Completion(True, 3))
    assert take(queue, 4) is None
    queue.finish(0, Completion(True, 2))
    assert take(queue, 4) == [0]


def test_a_group_in_its_last_step_goes_before_an_older_task():
    queue = queue_of(1, 2)
    queue.finish(0, Completion(True, 3))
    queue.finish(1, Completion(True, 1))
    assert take(queue, 4) == [1]


def test_quick_failures_do_not_fill_a_step():
    queue = queue_of(2, 1)
    for number in (0, 1):
        queue.finish(number, Completion(False, None))
    assert take(queue, 1) is None
    queue.finish(3, Completion(True, 0))
    assert take(queue, 1) == [0, 3]
