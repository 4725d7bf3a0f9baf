from hypothesis import given
from hypothesis import strategies as st

from tidemill.run.config import LoopConfig
from tidemill.run.plan import plan_step


@given(st.integers(1, 30), st.integers(1, 12), st.floats(0, 0.99), st.randoms())
def test_every_task_is_trained_once_and_none_is_left_behind_twice(steps, size, ratio, random):
    config, left_behind, trained, ever_left = LoopConfig(steps=steps, tasks_per_step=size), {}, [], []
    for step in range(1, steps + 1):
        plan = plan_step(step, (step - 1) * size, left_behind, config, ratio)
        assert plan.wait_for >= max(1, size * (1 - ratio) - 1e-6) and len(plan.numbers) < 3 * size
        finished = random.sample(plan.numbers, random.randint(plan.wait_for, len(plan.numbers)))
        left_behind = plan.left_behind_after(left_behind, set(plan.numbers) - set(finished))
        trained += finished
        ever_left += set(plan.numbers) - set(finished)
    assert sorted(trained) == list(range(steps * size))
    assert len(ever_left) == len(set(ever_left))


def test_the_share_is_not_lost_to_rounding():
    assert plan_step(1, 0, {}, LoopConfig(tasks_per_step=100), 0.29).wait_for == 71
