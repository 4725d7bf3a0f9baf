"""`train.keep_best` and `train.patience`, on a held-out reward that a test dictates for each step."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tidemill
from tests import project
from tests.project import invoke, invoke_for_json
from tests.run.folder.test_run_folder import Run
from tidemill.core.errors import InputError
from tidemill.run.folder.best import best_of, has_run_out
from tidemill.run.folder.run_folder import Progress, RunFolder

REWARD = """
HELD_OUT = [0.1, 0.3, 0.9, 0.5, 0.9, 0.2, 0.95, 0.1, 0.1]

def score(completions, answer, trainer_state, **_):
    if answer[0].startswith("e"):
        return [HELD_OUT[trainer_state.global_step]]
    return [sum(map(str.isalpha, str(each))) for each in completions]
"""
BEST = [
    "train.steps=8",
    "train.eval_every=1",
    "train.checkpoint_every=0",
    "train.keep_checkpoints=1",
    "train.keep_best=true",
]


def kept(run):
    return sorted(int(path.name[5:]) for path in (run.folder / "checkpoints").iterdir())


@given(st.lists(st.sampled_from([0.0, 0.5, 1.0]), min_size=1), st.integers(0, 4))
def test_patience_runs_out_as_a_counter_of_evaluations_without_a_rise_would(rewards, patience):
    best, waited = 0, 0
    for index, reward in enumerate(rewards[1:], 1):
        best, waited = (index, 0) if reward > rewards[best] else (best, waited + 1)
    by_step = {10 * index: reward for index, reward in enumerate(rewards)}
    assert (best_of(by_step), has_run_out(patience, by_step)) == (10 * best, 0 < patience <= waited)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.keep_best=true", "data.eval="], "Set data.eval"),
        (["train.patience=2", "train.eval_every=0"], "no effect"),
    ],
)
def test_both_need_evaluations(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        tidemill.train(project.make(tmp_path, "any"), overrides=settings)


@pytest.mark.slow
def test_the_best_is_kept_and_patience_is_counted_across_resumes(ray_cluster, tmp_path, model_folder, capsys):
    def interrupt_at_3(metrics):
        if metrics["step"] == 3:
            raise KeyboardInterrupt

    config, settings = project.make(tmp_path, model_folder, REWARD), [*BEST, "train.patience=3"]
    with pytest.raises(KeyboardInterrupt):
        tidemill.train(config, overrides=settings, callback=interrupt_at_3)
    run = tidemill.train(config, overrides=settings)
    printed = capsys.readouterr().out
    assert "Resuming after step 3." in printed and "Stopping after step 5" in printed
    assert "0.10 before, 0.20 after 5 steps. The best was 0.90, at step 2." in printed
    assert f"The best checkpoint is {run.best_checkpoint}" in printed
    assert (kept(run), run.best_checkpoint.name, len(run.metrics)) == ([2, 5], "step-000002", 6)
    assert json.loads((run.model / "tidemill.json").read_text())["step"] == 5
    assert RunFolder(run.folder).has_stopped_early()

    assert "Step 2 had 0.90" in invoke("export", run.folder, tmp_path / "last").stderr
    assert invoke_for_json("export", run.folder, tmp_path / "best", "--best")["step"] == 2
    assert "optimistic" in (tmp_path / "best/README.md").read_text()
    assert not project.weights(tmp_path / "best").equal(project.weights(tmp_path / "last"))

    before = project.contents(run.folder)
    assert tidemill.train(config, overrides=settings) == run and project.contents(run.folder) == before
    assert "already finished. Raise train.patience" in capsys.readouterr().out

    run = tidemill.train(config, overrides=[*BEST, "train.patience=4"])
    assert (kept(run), run.best_checkpoint.name, len(run.metrics)) == ([6, 8], "step-000006", 9)
    assert not RunFolder(run.folder).has_stopped_early()


def test_a_checkpoint_that_was_saved_before_its_evaluation_can_be_the_best(tmp_path, model_folder):
    run = Run(tmp_path, model_folder)
    run.stop_at(1, "train.keep_best=true", keep=1)
    assert run.folder.best_step() is None
    run.folder.metrics.append([{"step": 1, "eval/reward": 0.9}, {"step": 2, "eval/reward": 0.1}])
    with run.folder.new_checkpoint(Progress(2), 1):
        pass
    assert (run.folder.best_step(), len(run.folder.checkpoints())) == (1, 2)
