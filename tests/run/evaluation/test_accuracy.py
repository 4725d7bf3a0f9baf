import random

import pytest

from tidemill.run.evaluation.accuracy import compare, pass_rates, wilson


def test_the_interval_is_wilsons():
    # The roots of (0.8 - p)^2 = 1.96^2 p (1 - p) / 10, and of the same for a rate of 0.
    assert wilson(0.8, 10) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
    assert wilson(0.0, 10) == pytest.approx((0, 0, 0.2775), abs=1e-4)


def test_the_interval_holds_the_truth_where_a_tasks_answers_are_alike():
    source, held = random.Random(0), 0
    for _ in range(400):
        chances = [0.95 if source.random() < 0.3 else 0.05 for _ in range(50)]
        rate = pass_rates([[source.random() < chance for _ in range(8)] for chance in chances], 1)[1]
        held += rate.low <= 0.3 * 0.95 + 0.7 * 0.05 <= rate.high
    assert held >= 380


def test_a_comparison_pairs_the_tasks_that_both_have_scored_and_puts_the_largest_changes_first():
    before = {"a": [0], "b": [0.5], "c": [1, 1], "d": [0.1, 0.2, 0.3], "failed": [], "gone": [1]}
    after = {"b": [1], "a": [1], "c": [1, 0], "d": [0.3, 0.1 + 0.1, 0.1], "failed": [1], "new": [1]}
    comparison = compare(before, after)
    assert (comparison.won, comparison.lost, comparison.tied) == (["a", "b"], ["c"], ["d"])
    assert comparison.difference.value == pytest.approx((1 + 0.5 - 0.5) / 4)
    assert compare({"a": [1]}, {"a": [], "b": [1]}) is None


@pytest.mark.parametrize("scale", [1, 100])
def test_the_paired_interval_is_agresti_and_mins(scale):
    # With 12 won, 3 lost and 35 tied: (9 ± 1.96 sqrt(16 - 81 / 52)) / 52.
    pairs = [(0, scale)] * 12 + [(scale, 0)] * 3 + [(0, 0)] * 35
    comparison = compare(*({task: [pair[side]] for task, pair in enumerate(pairs)} for side in (0, 1)))
    assert comparison.difference == pytest.approx([scale * each for each in (0.18, 0.02984, 0.31632)], rel=1e-3)


@pytest.mark.parametrize(("tasks", "won", "lost"), [(10, 0.1, 0.0), (50, 0.2, 0.05), (200, 0.02, 0.02)])
def test_the_paired_interval_holds_the_truth_also_with_few_tasks_that_differ(tasks, won, lost):
    source, held = random.Random(0), 0
    for _ in range(400):
        pairs = source.choices([(0, 1), (1, 0), (1, 1)], [won, lost, 1 - won - lost], k=tasks)
        found = compare(*({task: [pair[side]] for task, pair in enumerate(pairs)} for side in (0, 1))).difference
        held += found.low <= won - lost <= found.high
    assert held >= 372
