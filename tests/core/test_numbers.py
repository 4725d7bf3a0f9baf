"""No finite number from a user's code overflows in what is computed from it."""

import math
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tidemill.core.errors import TidemillError
from tidemill.core.numbers import as_float, mean
from tidemill.core.scores import read_score
from tidemill.rollout.results import mean_by_name, reward_statistics
from tidemill.run.evaluation.accuracy import compare
from tidemill.trainer.algorithms import ALGORITHMS, standardised
from tidemill.trainer.choice import choose_algorithm
from tidemill.trainer.config import TrainerConfig

LARGEST = 1.7976931348623157e308
REWARDS = st.lists(
    st.sampled_from([LARGEST, -LARGEST, 1e308, 1e39, 5e-324, 0.0]) | st.floats(allow_nan=False, allow_infinity=False),
    min_size=1,
    max_size=5,
)


@given(REWARDS, REWARDS)
@example([LARGEST, LARGEST, -LARGEST], [-LARGEST, -LARGEST, LARGEST])
@settings(max_examples=60)
def test_statistics_and_advantages_of_finite_rewards_are_finite(rewards, others):
    exact, largest = float(sum(map(Fraction, rewards)) / len(rewards)), max(map(abs, rewards))
    assert abs(mean(rewards) - exact) <= 1e-12 * largest + 5e-324
    results = [*reward_statistics(rewards).values(), *mean_by_name({"part": each} for each in rewards).values()]
    results += [each for algorithm in ALGORITHMS.values() for each in algorithm.group_advantages(rewards)]
    results += compare(*({row: [each] * 2 for row, each in enumerate(its)} for its in (rewards, others))).difference
    assert all(map(math.isfinite, results))


def test_huge_rewards_are_standardised_as_small_ones_are():
    assert standardised([LARGEST, -LARGEST]) == pytest.approx([0.5**0.5, -(0.5**0.5)])
    assert read_score({"a": 1e308, "b": 1e308, "c": -1e308}).reward == 1e308


@pytest.mark.parametrize(
    "value", [10**400, -(10**5000), Fraction(10**5000, 3), Decimal("1e400")], ids=["int", "long", "fraction", "decimal"]
)
def test_a_number_beyond_a_float_s_range_is_refused_in_words(value):
    assert as_float(value) == (math.inf if value > 0 else -math.inf)
    own = choose_algorithm(TrainerConfig(advantage=lambda rewards: [value]))
    for use in (lambda: read_score(value), lambda: read_score({"part": value}), lambda: own.group_advantages([1.0])):
        with pytest.raises(TidemillError, match="within a float's range"):
            use()


def test_parts_that_add_up_to_too_much_are_refused_in_words():
    with pytest.raises(TidemillError, match="add up to more than a float holds"):
        read_score({"a": 1e308, "b": 1e308})
