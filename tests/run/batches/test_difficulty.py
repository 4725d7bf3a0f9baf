import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import project
from tidemill.core.errors import InputError
from tidemill.run.batches.difficulty import LEAST_CHANCE, DifficultyFilter, SpreadRate
from tidemill.run.batches.plan import TaskCursor
from tidemill.run.batches.tasks import training_rows
from tidemill.run.inputs.read import read_inputs

ON = ["train.difficulty_filter=true", "data.eval="]


@pytest.fixture
def config(tmp_path):
    config = project.make(tmp_path, "model")
    rows = [{"prompt": f"task {row}", "answer": "", "about": {"level": row % 4}} for row in range(40)]
    project.write_lines(tmp_path / "train.jsonl", rows)
    return config


def simulate(sources, steps, has_spread):
    """Each step's tasks, eight at a time."""
    difficulty = DifficultyFilter(sources, 0)
    cursor = TaskCursor(0, [], difficulty.skips)
    for step in steps:
        yield (tasks := training_rows(sources, cursor.take(8), 0))
        difficulty.observe(
            {"step": step, "source": each.source.name, "row": each.row, "has_spread": has_spread(step, each)}
            for each in tasks
        )


def test_a_rate_weighs_a_group_of_three_steps_ago_half():
    first = SpreadRate().after(7, False)
    assert first.value == pytest.approx(0.25 / 1.25)
    assert first.after(10, True).value == pytest.approx((0.25 / 2 + 1) / (1.25 / 2 + 1))
    assert first.after(1000, True).value == pytest.approx(1)


@given(st.lists(st.tuples(st.integers(0, 10_000), st.booleans())))
def test_a_rate_is_a_share(groups):
    rate = SpreadRate()
    for step, has_spread in sorted(groups):
        rate = rate.after(step, has_spread)
        assert 0 <= rate.value <= 1


def test_most_groups_come_to_have_a_spread_and_the_other_rows_are_revisited(config):
    steps = [*simulate(read_inputs(config, ON).sources, range(1, 201), lambda _, task: task.row < 10)]
    assert sorted(task.row for tasks in steps[:5] for task in tasks) == list(range(40))
    later = Counter(task.row for tasks in steps[20:] for task in tasks)
    share = sum(later[row] for row in range(10)) / later.total()
    assert share == pytest.approx(10 / (10 + 30 * LEAST_CHANCE), abs=0.03) and len(later) == 40


def test_rows_that_the_policy_has_grown_into_are_found_again(config):
    steps = simulate(read_inputs(config, ON).sources, range(1, 101), lambda step, task: (task.row < 20) == (step < 30))
    assert sum(task.row >= 20 for tasks in [*steps][-20:] for task in tasks) > 0.85 * 160


def test_a_row_has_its_category_s_rate_until_it_has_its_own(config):
    difficulty = DifficultyFilter(read_inputs(config, [*ON, "data.category_column=about.level"]).sources, 0)
    groups = {0: True, 4: False, 8: False, 12: False}
    difficulty.observe({"step": 1, "row": row, "has_spread": has_spread} for row, has_spread in groups.items())
    difficulty.observe([{"step": 1, "row": 1, "outcome": "failed"}])
    chances = [difficulty.chance("", row) for row in (0, 4, 16, 1)]
    assert chances == pytest.approx([1, 0.2, 1.25 / 4.25, 1])


def test_the_files_of_a_mixture_share_no_rates(config):
    files = [f"mixture.{label}.data.train=train.jsonl" for label in "ab"]
    sources = read_inputs(config, [*ON, "data.train=", "data.category_column=about.level", *files]).sources
    steps = [*simulate(sources, range(1, 41), lambda _, task: task.source.name == "a")]
    assert sum(task.source.name == "a" for tasks in steps for task in tasks) > 0.85 * 320


@pytest.mark.parametrize(
    ("table", "name"),
    [
        ("prompt,Skill Level\nA,1\nB, 2\nC,1\n", "Skill Level"),
        ('prompt,info\nA,"{""level"": 1}"\nB,"{""level"": 2}"\nC,"{""level"": 1}"\n', "info.level"),
    ],
)
def test_a_category_is_read_from_a_table(config, table, name):
    (config.parent / "tasks.csv").write_text(table)
    options = [*ON, "data.train=tasks.csv", "reward.name=reward.py:score", f"data.category_column={name}"]
    (config.parent / "reward.py").write_text("def score(response): return 1")
    assert read_inputs(config, options).sources[0].categories == ["1", "2", "1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([*ON, "data.category_column=level"], 'line 1: "level" is missing or empty'),
        ([*ON, "data.category_column=about.name"], 'line 1: "about.name" is missing or empty'),
        (["data.category_column=about.level"], "is for train.difficulty_filter, which is not set"),
        ([*ON, "train.algorithm=sft"], "train.difficulty_filter acts on rewards"),
    ],
)
def test_what_would_have_no_effect_is_refused(config, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_inputs(config, options)
