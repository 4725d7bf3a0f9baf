import math

import pytest
import torch

from tidemill.trainer.algorithms import ALGORITHMS, TokenBatch
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.schedule import learning_rate

GRPO = ALGORITHMS["grpo"]


def test_advantages_are_standardised_rewards():
    # The mean is 0.25, and the sample deviation sqrt(0.75 / 3) = 0.5.
    assert GRPO.group_advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-3)


@pytest.mark.parametrize("rewards", [[0.2] * 8, [0.1 + 0.2, 0.3], [0.1 + 0.2 - 0.3, 0.0], [1e9] * 3, [0.7]])
def test_rounding_makes_no_advantage(rewards):
    assert GRPO.group_advantages(rewards) == [0.0] * len(rewards)


def test_a_missing_reward_is_left_out_of_the_baseline():
    high, missing, low = GRPO.group_advantages([1, None, 0])
    assert missing is None
    assert (high, low) == pytest.approx((0.5 / math.sqrt(0.5), -0.5 / math.sqrt(0.5)), rel=1e-3)
    assert GRPO.group_advantages([None, None]) == [None, None]


def test_clipping_stops_only_the_gradient_that_would_move_further_out():
    logprobs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    batch = TokenBatch(logprobs, torch.zeros(5), torch.tensor([1.0, -1, 1, -1, 2]))
    losses = GRPO.token_losses(batch, TrainerConfig(clip_low=0.2, clip_high=0.3))
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([-1.3, 1.5, -0.5, 0.8, -2.2])
    assert logprobs.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0, -2.2])


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1, 2, 2, 2, 2, 2]),
        ("linear", [1, 2, 2, 1.5, 1, 0.5]),
        ("cosine", [1, 2, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5]),
    ],
)
def test_learning_rate_warms_up_and_then_follows_its_schedule(schedule, rates):
    config = TrainerConfig(learning_rate=2, schedule=schedule, warmup_steps=2)
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx(rates)
