"""What a reward function is told of a whole run, and what the user is told of its results."""

import pytest

import tidemill
from tests import project

pytestmark = pytest.mark.usefixtures("ray_cluster")

REWARD = """
def score(completions, trainer_state, log_metric, **kwargs):
    log_metric("epoch", trainer_state.epoch)
    return [{"score": trainer_state.global_step, "steps": trainer_state.max_steps}] * len(completions)
"""


@pytest.mark.slow
def test_a_reward_knows_the_step_and_a_summed_score_is_warned_of_once(tmp_path, model_folder, capsys):
    config = project.make(tmp_path, model_folder, REWARD)
    result = tidemill.train(config, overrides=["train.steps=2", "train.tasks_per_step=3"])
    before, first, second = result.metrics
    assert [before["eval/reward"], first["reward/mean"], second["reward/mean"], second["eval/reward"]] == [2, 2, 3, 4]
    rows = len((tmp_path / "train.jsonl").read_text().splitlines())
    parts = {name: value for name, value in second.items() if name.startswith("reward/parts/")}
    assert parts == {"reward/parts/score": 1, "reward/parts/steps": 2, "reward/parts/epoch": pytest.approx(3 / rows)}
    said = capsys.readouterr()
    assert " ".join((said.out + said.err).split()).count('returned a dict with "score"') == 1
