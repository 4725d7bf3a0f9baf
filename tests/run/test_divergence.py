"""A run that has diverged stops with the cause, keeps its last good checkpoint, and goes on from it once mended."""

import math

import pytest

import tidemill
from tests import project
from tidemill.run.actors.learner_group import LearnerGroup
from tidemill.run.divergence import too_many_skipped

UPDATES = {"+": (2, 0), "~": (2, 1), "x": (2, 2), "0": (0, 0)}
"""How many a step has, and how many of them are skipped."""

REWARD = """
def score(response, answer):
    huge = 1.7e308 if sum(map(ord, response)) % 2 else -1.7e308
    return {"reward": huge, "huge": abs(huge), "tiny": 5e-324}
"""
LOSS = """
from pathlib import Path

def loss(batch):
    return -batch.logprobs * batch.advantages * float(Path(__file__).with_name("scale").read_text())
"""


@pytest.mark.parametrize(
    ("steps", "goes_on", "may_end"),
    [
        ("00", True, True),
        ("x+x0", True, True),
        ("xx~x", True, True),
        ("x", True, False),
        ("0x0", True, False),
        ("+xx", True, False),
        ("+x0xx", False, False),
    ],
)
def test_an_odd_skipped_update_is_tolerated_but_not_a_row_of_them_or_a_run_of_nothing_else(steps, goes_on, may_end):
    history = [{"step": 0}] + [
        {"step": step, "train/updates": UPDATES[kind][0], "train/nonfinite_gradient": UPDATES[kind][1]}
        for step, kind in enumerate(steps, 1)
    ]
    assert [not too_many_skipped(history, is_over=is_over) for is_over in (False, True)] == [goes_on, may_end]


@pytest.mark.slow
def test_a_run_with_huge_rewards_stops_for_skipped_updates_and_for_its_last_step_s_weights_and_is_mended(
    ray_cluster, tmp_path, model_folder, monkeypatch, capsys
):
    def train(*overrides):
        common = ["train.loss=loss.py:loss", "train.checkpoint_every=1", "train.keep_checkpoints=1", "train.steps=6"]
        return tidemill.train(config, out=out, overrides=[*common, "tracking.tensorboard=true", *overrides])

    async def training(learners, step, rate, train=LearnerGroup.train):
        (tmp_path / "scale").write_text("1e308" if step in skipped else "1")
        return await train(learners, step, 1e30 if (step, rate) == (6, 1e-3) else rate)

    def checkpoints():
        return sorted(int(each.name[5:]) for each in out.glob("checkpoints/*"))

    config, out, skipped = project.make(tmp_path, model_folder, REWARD), tmp_path / "run", {2, 3, 4}
    (tmp_path / "loss.py").write_text(LOSS)
    monkeypatch.setattr(LearnerGroup, "train", training)
    with pytest.raises(tidemill.TidemillError, match=r"Every update of steps 2 to 4 was skipped.* from \S+step-000003"):
        train()
    assert checkpoints() == [1, 2, 3]

    skipped.clear()
    with pytest.raises(tidemill.TidemillError, match=r"diverged: after step 6.* goes on from \S+step-000005"):
        train()
    assert checkpoints() == [5] and not (out / "model").exists()

    run = train("train.learning_rate=1e-4")
    said = " ".join(capsys.readouterr().out.split())
    assert "train.learning_rate was 0.001, and is now 0.0001" in said and "has failed" not in said
    assert [line["train/nonfinite_gradient"] for line in run.metrics[1:]] == [0, 1, 1, 0, 0, 0]
    assert all(math.isfinite(line["reward/std"]) for line in run.metrics[1:])
    assert run.metrics[-1]["reward/parts/huge"] == 1.7e308 and project.weights(run.model).abs().max() < 10
