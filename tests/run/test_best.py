"""`train.keep_best` and `train.patience`, on a held-out reward that a test dictates for each step."""

import json
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tidemill
from tests import project
from tests.project import invoke, invoke_for_json
from tests.run.folder.test_run_folder import Run
from tidemill.core.errors import InputError
from tidemill.run.folder.best import best_of, has_run_out
from tidemill.run.folder.run_folder import Progress, RunFolder, step_of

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
    assert f"The best of the checkpoints is {run.best_checkpoint}" in printed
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


@pytest.mark.parametrize("change", ["keep_best is left out", "the reward is mended"])
def test_a_best_checkpoint_that_a_resume_no_longer_ranks_is_not_removed(tmp_path, model_folder, change):
    run = Run(tmp_path, model_folder)
    run.stop_at(1, "train.keep_best=true", keep=1)
    run.folder.metrics.append([{"step": 1, "eval/reward": 5.0}])
    if is_mended := change == "the reward is mended":
        (tmp_path / "reward.py").write_text("def score(response):\n    return 0\n")
    run.folder.roll_back(run.manifest([f"train.keep_best={str(is_mended).lower()}"]))
    for step, reward in [(2, 0.5), (3, 0.1), (4, 0.1)]:
        run.folder.metrics.append([{"step": step, "eval/reward": reward}])
        with run.folder.new_checkpoint(Progress(step), 1):
            pass
    steps = [*map(step_of, run.folder.checkpoints())]
    assert (steps, run.folder.best_step()) == (([1, 2, 4], 2) if is_mended else ([1, 4], None))


@pytest.mark.slow
def test_failing_on_tasks_or_an_earlier_reward_does_not_make_a_step_the_best(
    ray_cluster, tmp_path, model_folder, capsys
):
    def scoring(rewards):
        def score(completions, answer, trainer_state, **_):
            its = rewards[trainer_state.global_step]
            return [its[int(answer[0][1])]] if answer[0].startswith("e") else [len(str(each)) for each in completions]

        config = tomllib.loads(project.make(tmp_path, model_folder).read_text())
        data = {name: tmp_path / file for name, file in config["data"].items()}
        return config | {"data": data, "reward": {"name": score}}

    out, settings = tmp_path / "run", [*BEST, "train.steps=3", "scheduler.max_retry_times=0"]
    run = tidemill.train(scoring([(0.9, 0.9), (1, "?"), (0.7, 0.7), (0.6, None)]), out=out, overrides=settings)
    assert [line.get("eval/reward_with_unscored") for line in run.metrics] == [None, 0.5, None, 0.3]
    assert run.best_checkpoint.name == "step-000002"
    assert "unscored tasks: 0.90 before, 0.30 after 3 steps. The best was 0.90, at step 0." in capsys.readouterr().out
    assert "Before training, the model had 0.90." in invoke("export", out, tmp_path / "best", "--best").stderr

    lower = scoring([(0, 0)] * 4 + [(0.1, 0.1), (0.2, 0.2), (0, 0)])
    run = tidemill.train(lower, out=out, overrides=[*settings, "train.steps=8", "train.patience=1"])
    assert (kept(run), run.best_checkpoint.name) == ([2, 5, 6], "step-000005")
    assert "step-000002 is kept too" in capsys.readouterr().out
