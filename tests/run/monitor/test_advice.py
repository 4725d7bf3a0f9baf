import pytest

from tidemill.run.monitor.advice import Adviser, signs

HEALTHY = {
    "reward/mean": 0.5,
    "rollout/groups_without_spread": 3,
    "rollout/truncated": 0.4,
    "train/entropy": 0.9,
    "train/logprob_gap": 1e-5,
    "train/max_staleness": 0,
}


def config(algorithm="grpo", dtype="float32"):
    return {
        "model": {"dtype": dtype, "device": "auto"},
        "rollout": {"max_new_tokens": 16},
        "train": {"algorithm": algorithm, "steps": 100, "tasks_per_step": 4},
    }


def history(healthy, ailing, changes):
    lines = [{"eval/reward": 0.1}] + [HEALTHY] * healthy + [HEALTHY | changes] * ailing
    return [line | {"step": step} for step, line in enumerate(lines)]


@pytest.mark.parametrize(
    ("healthy", "ailing", "changes", "sign", "fix"),
    [
        (0, 3, {"rollout/groups_without_spread": 4, "reward/mean": 0}, "No group has any spread", "Try examples"),
        (20, 10, {"rollout/groups_without_spread": 4, "reward/mean": 1}, "in steps 21 to 30", "harder ones"),
        (0, 3, {"rollout/groups_without_spread": 3, "rollout/failed_tasks": 1}, "No group", "partial credit"),
        (5, 3, {"train/entropy": 0.01}, "collapsed, from 0.90 to 0.010", "train.learning_rate"),
        (5, 3, {"rollout/truncated": 0.75}, "cut off: 75%", "rollout.max_new_tokens from 16"),
        (5, 3, {"reward/parts/style/unreadable": 0.5}, "no verdict on 50%", "larger judge"),
        (5, 3, {"train/logprob_gap": 0.02}, "differ by 0.020", "the ids that were sampled"),
        (0, 10, {"rollout/resampled_groups": 0.25}, "25% of the groups in steps 1 to 10", "train.take_ready"),
        (5, 3, {"train/logprob_gap": 0.4, "train/max_staleness": 2}, "disagree", "Lower train.max_staleness"),
    ],
)
def test_each_sign_is_named_with_what_to_try(healthy, ailing, changes, sign, fix):
    (text,) = signs(config(), history(healthy, ailing, changes)).values()
    assert sign in text and fix in text


@pytest.mark.parametrize(
    ("options", "healthy", "ailing", "changes"),
    [
        ({}, 50, 0, {}),
        ({}, 0, 2, {"rollout/groups_without_spread": 4}),
        ({}, 20, 9, {"rollout/groups_without_spread": 4}),
        ({}, 0, 9, {"train/entropy": 0.01}),
        ({}, 0, 9, {"train/entropy": None, "rollout/truncated": None, "reward/mean": None}),
        ({}, 5, 3, {"train/logprob_gap": 0.1, "train/max_staleness": 1}),
        ({"dtype": "bfloat16"}, 5, 3, {"train/logprob_gap": 0.02}),
        ({"algorithm": "distill"}, 0, 9, {"rollout/groups_without_spread": 4, "rollout/truncated": 1}),
    ],
)
def test_what_is_usual_gets_no_warning(options, healthy, ailing, changes):
    assert signs(config(**options), history(healthy, ailing, changes)) == {}


def test_a_long_run_is_warned_once_and_still_knows_how_it_began():
    lines, said = history(500, 20, {"train/entropy": 0.01}), []
    adviser = Adviser(config(), lines[:2], said.append)
    for line in lines[2:510] + lines[505:]:  # as after a rollback
        adviser.step(line)
    assert len(said) == 1 and "from 0.90 to 0.010 in steps 501 to 503" in said[0]
