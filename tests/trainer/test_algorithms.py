import math

import pytest
import torch

from tidemill import TidemillError
from tidemill.trainer.algorithms import ALGORITHMS, overlong_penalty
from tidemill.trainer.choice import choose_algorithm
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.losses import TokenBatch, kl_estimates
from tidemill.trainer.updates import learning_rate

GRPO = ALGORITHMS["grpo"]


def test_advantages_are_standardised_rewards():
    # The mean is 0.25, and the sample deviation sqrt(0.75 / 3) = 0.5.
    assert GRPO.group_advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-3)


@pytest.mark.parametrize("rewards", [[0.2] * 8, [0.1 + 0.2, 0.3], [0.1 + 0.2 - 0.3, 0.0], [1e9] * 3, [0.7]])
@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo"])
def test_rounding_makes_no_advantage(name, rewards):
    assert ALGORITHMS[name].group_advantages(rewards) == [0.0] * len(rewards)


def test_a_missing_reward_is_left_out_of_the_baseline():
    high, missing, low = GRPO.group_advantages([1, None, 0])
    assert missing is None
    assert (high, low) == pytest.approx((0.5 / math.sqrt(0.5), -0.5 / math.sqrt(0.5)), rel=1e-3)
    assert GRPO.group_advantages([None, None]) == [None, None]


def tokens(ratios, advantages, sequences, clip_low=0.2, clip_high=0.3):
    logprobs = torch.tensor(ratios).log().requires_grad_()
    return TokenBatch(
        logprobs=logprobs,
        old_logprobs=torch.zeros(len(ratios)),
        advantages=torch.tensor(advantages),
        sequences=torch.tensor(sequences),
        clip_low=clip_low,
        clip_high=clip_high,
    )


def test_clipping_stops_only_the_gradient_that_would_move_further_out():
    batch = tokens([1.5, 1.5, 0.5, 0.5, 1.1], [1.0, -1, 1, -1, 2], range(5))
    losses = GRPO.token_losses(batch)
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([-1.3, 1.5, -0.5, 0.8, -2.2])
    assert batch.logprobs.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0, -2.2])


@pytest.mark.parametrize(
    ("name", "advantages"),
    [
        ("dr_grpo", [2, 0, -1, -1]),  # less the mean, which is 1
        ("rloo", [3 - 1 / 3, 1 - 3 / 3, 0 - 4 / 3, 0 - 4 / 3]),  # less the mean of the other three
        ("dapo", [2 / 2**0.5, 0, -1 / 2**0.5, -1 / 2**0.5]),  # over the deviation, sqrt(6 / 3)
        ("gspo", [2 / 2**0.5, 0, -1 / 2**0.5, -1 / 2**0.5]),
        ("sft", [1, 1, 1, 1]),
    ],
)
def test_each_advantage_is_its_papers(name, advantages):
    assert ALGORITHMS[name].group_advantages([3, 1, 0, 0]) == pytest.approx(advantages, rel=1e-4)


# Two answers, with a limit of 5 tokens and the clip at 0.8 and 1.3. The first has an advantage of 2 and the ratios
# 0.8 and 1.8, whose product is 1.44. The second has -1, and the one ratio 0.9.
@pytest.mark.parametrize(
    ("name", "objective", "slopes"),
    [
        ("grpo", ((1.6 + 2.6) / 2 - 0.9) / 2, [1.6 / 4, 0, -0.9 / 2]),
        ("dr_grpo", (1.6 + 2.6 - 0.9) / (2 * 5), [1.6 / 10, 0, -0.9 / 10]),
        ("dapo", (1.6 + 2.6 - 0.9) / 3, [1.6 / 3, 0, -0.9 / 3]),
        ("gspo", (1.2 * 2 - 0.9) / 2, [1.2 * 2 / 4, 1.2 * 2 / 4, -0.9 / 2]),
        ("rloo", (1.3 * 2 - 0.9) / 2, [0, 0, -0.9 / 2]),
        ("sft", math.log(0.8 * 1.8 * 0.9) / 3, [1 / 3] * 3),
    ],
)
def test_each_loss_is_its_papers(name, objective, slopes):
    algorithm, batch = ALGORITHMS[name], tokens([0.8, 1.8, 0.9], [2.0, 2, -1], [0, 0, 1])
    loss = (algorithm.token_losses(batch) * torch.tensor(algorithm.token_weights([2, 1], 5))[batch.sequences]).sum()
    loss.backward()
    assert -loss.item() == pytest.approx(objective, rel=1e-5)
    assert (-batch.logprobs.grad).tolist() == pytest.approx(slopes, rel=1e-5)


def test_rloo_is_reinforce_while_the_weights_are_the_samplers():
    batch = tokens([1.0, 1, 1], [2.0, 2, -1], [0, 0, 1])
    ALGORITHMS["rloo"].token_losses(batch).sum().backward()
    assert batch.logprobs.grad.tolist() == [-2, -2, 1]


def test_the_kl_estimate_is_on_average_the_kl():
    policy, reference = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.1, 0.3, 0.6])
    estimates = kl_estimates(policy.log(), reference.log())
    assert estimates.tolist() == pytest.approx([0.2 - math.log(0.2) - 1, 0, 3 - math.log(3) - 1])
    assert (policy * estimates).sum().item() == pytest.approx(0.5 * math.log(5) + 0.2 * math.log(1 / 3))


def test_the_overlong_penalty_is_dapos():
    lengths = [1, 16384, 17408, 20480, 30000]
    assert [overlong_penalty(each, 20480, 0.2) for each in lengths] == pytest.approx([0, 0, 0.25, 1, 1])


def test_a_method_brings_its_papers_settings_unless_they_are_given():
    dapo, gspo = TrainerConfig(algorithm="dapo", resample_rounds=0), TrainerConfig(algorithm="gspo")
    assert (dapo.clip_low, dapo.clip_high, dapo.overlong_share, dapo.resample_rounds) == (0.2, 0.28, 0.2, 0)
    assert (gspo.clip_low, gspo.clip_high, gspo.overlong_share) == (3e-4, 4e-4, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"advantage": "rloo"}, "Built-in ones go in train.algorithm"),
        ({"advantage": lambda a, b: 0}, "a function of one argument"),
        ({"advantage": lambda rewards: rewards[1:]}, "a finite number for each reward"),
        ({"advantage": lambda rewards: [math.nan, 0]}, "a finite number for each reward"),
        ({"advantage": lambda rewards: 1 / 0}, r"(?s)test_algorithms\.py.*ZeroDivisionError"),
        ({"loss": lambda batch: batch.logprobs.mean()}, r"shape \[\].*each of the 2 tokens"),
        ({"loss": lambda batch: batch.old_logprobs}, "no gradient"),
    ],
)
def test_a_fault_in_a_users_function_is_named(options, message):
    with pytest.raises(TidemillError, match=message):
        algorithm = choose_algorithm(TrainerConfig(**options))
        algorithm.group_advantages([1, 0])
        algorithm.token_losses(tokens([1.0, 1], [1.0, 1], [0, 0]))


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
