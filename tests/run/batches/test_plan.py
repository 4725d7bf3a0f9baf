from hypothesis import given
from hypothesis import strategies as st

from tidemill.run.batches.plan import TaskCursor, left_behind_after, plan_step
from tidemill.run.config import LoopConfig


@given(st.integers(1, 30), st.integers(1, 12), st.floats(0, 0.99), st.randoms())
def test_every_task_is_trained_once_and_none_is_left_behind_twice(steps, size, ratio, random):
    config, left_behind, trained, ever_left = LoopConfig(steps=steps, tasks_per_step=size), {}, [], []
    numbers = TaskCursor(0, [])
    for step in range(1, steps + 1):
        plan = plan_step(step, numbers.take(size), left_behind, config, ratio)
        assert plan.wait_for >= max(1, size * (1 - ratio) - 1e-6) and len(plan.numbers) < 3 * size
        finished = random.sample(plan.numbers, random.randint(plan.wait_for, len(plan.numbers)))
        left_behind = left_behind_after(step, left_behind, finished, set(plan.numbers) - set(finished))
        trained += finished
        ever_left += set(plan.numbers) - set(finished)
    assert sorted(trained) == list(range(steps * size))
    assert len(ever_left) == len(set(ever_left))


def test_the_share_is_not_lost_to_rounding():
    assert plan_step(1, list(range(100)), {}, LoopConfig(tasks_per_step=100), 0.29).wait_for == 71


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 4)), max_size=30), st.integers(0, 3))
def test_after_a_crash_just_the_tasks_of_unrecorded_steps_come_again(takings, recorded_steps):
    handed_out, by_step = TaskCursor(0, []), [[], [], []]
    for step, count in takings:  # three steps at once, each of which may need replacements
        by_step[step] += handed_out.take(count)
    saved, done = TaskCursor(0, []), [number for step in by_step[:recorded_steps] for number in step]
    for step in by_step[:recorded_steps]:
        saved.remove(step)
    assert sorted(done + TaskCursor(saved.position, saved.skipped).take(200 - len(done))) == list(range(200))
