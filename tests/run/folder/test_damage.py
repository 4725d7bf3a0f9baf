"""A damaged run folder is resumed from an older checkpoint, or refused with a mend that works. No model is loaded."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from tests import project
from tidemill.core.errors import InputError
from tidemill.run.folder.damage.checksums import Checksum
from tidemill.run.folder.manifest import describe
from tidemill.run.folder.run_folder import Progress, RunFolder, step_of
from tidemill.run.folder.weights import find_weights
from tidemill.run.inputs.read import read_inputs

LAST = "checkpoints/step-000004"
DAMAGES = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "emptied": lambda file: file.write_bytes(b""),
    "zeroed": lambda file: file.write_bytes((data := file.read_bytes())[: len(data) // 2].ljust(len(data), b"\0")),
    "deleted": Path.unlink,
}


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("tidemill.run.folder.durable._sync", lambda _: None)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    base = Path(__file__).parents[1] / "stored/base"
    return describe(read_inputs(project.make(tmp_path_factory.mktemp("project"), base), ["train.steps=6"]))


@pytest.fixture
def run(tmp_path, manifest):
    (run := RunFolder(tmp_path / "run")).path.mkdir()
    run.roll_back(manifest)
    train(run, range(1, 6))
    return run


def train(run, steps, keep=2):
    for step in steps:
        run.rollouts(step, "train").write_text(str(step))
        run.ledger.append({"task": f"train/{step}/{number}", "step": step} for number in range(2))
        progress = Progress(step, ledger_bytes=run.ledger.size, metrics_bytes=run.metrics.size)
        run.metrics.append([{"step": step}])
        if step % 2 == 0:
            with run.new_checkpoint(progress, keep) as folder:
                save_file({"w": np.ones((64, 2), np.float32)}, folder / "weights.safetensors")
                save_file({"w/exp_avg_sq": np.ones((64, 2), np.float32)}, folder / "optimizer.safetensors")


def save_model(run, step):
    with run.new_model(step, False, print) as folder:
        save_file({"w": np.ones(64, np.float32)}, folder / "model.safetensors")
        (folder / "config.json").write_text('{"hidden_size": 8}')


def resume(run, manifest):
    """Returns the step, and the warnings."""
    warnings, run = [], RunFolder(run.path)
    run.check(manifest)
    return run.roll_back(manifest, warnings.append).step, " ".join(warnings)


def refusal(run, manifest):
    before = project.contents(run.path)
    with pytest.raises(InputError) as raised:
        resume(run, manifest)
    assert project.contents(run.path) == before and "--out" not in str(raised.value)
    return str(raised.value)


def as_of_an_earlier_release(run):
    for file in run.path.rglob("checksums.json"):
        file.unlink()


@given(data=st.binary(max_size=64), cuts=st.lists(st.integers(0, 64)))
@settings(max_examples=30)
def test_a_checksum_is_the_same_however_it_is_extended(tmp_path_factory, data, cuts):
    (file := tmp_path_factory.getbasetemp() / "growing").write_bytes(data)
    checksum = Checksum()
    for length in [*sorted(cuts), 64]:
        checksum = checksum.extended(file, length)
    assert checksum == Checksum().extended(file, len(data)) and checksum.bytes == len(data)


@pytest.mark.parametrize("how", DAMAGES)
@pytest.mark.parametrize("name", ["weights.safetensors", "optimizer.safetensors", "state.json", "checksums.json"])
def test_a_damaged_checkpoint_is_set_aside_with_the_steps_that_are_undone(run, manifest, name, how):
    DAMAGES[how](run.path / LAST / name)
    ledger, (step, said) = run.ledger.path.read_bytes(), resume(run, manifest)
    if (name, how) == ("checksums.json", "deleted"):  # as an earlier release left it
        assert (step, said) == (4, "")
        return
    assert step == 2 and f"{run.path / LAST / name} is damaged" in said and "checkpoint of step 2" in said
    assert [entry["step"] for entry in run.ledger.read()] == [1, 1, 2, 2]
    kept = run.damaged / "step-000004"
    assert (kept / LAST).is_dir() and (kept / "ledger.jsonl").read_bytes() == ledger
    assert sorted(file.read_text() for file in kept.glob("rollouts/*")) == ["3", "4", "5"]
    train(run := RunFolder(run.path), [3, 4])
    assert resume(run, manifest) == (4, "") and [*map(step_of, run.checkpoints())] == [2, 4]


@pytest.mark.parametrize("values", [None, np.nan, 0])
def test_a_checkpoint_without_checksums_must_be_whole_finite_and_not_zeroed(run, manifest, values):
    as_of_an_earlier_release(run)
    file = run.path / LAST / "weights.safetensors"
    DAMAGES["cut"](file) if values is None else save_file({"w": np.full((64, 2), values, np.float32)}, file)
    assert resume(run, manifest)[0] == 2


def test_a_damaged_checkpoint_does_not_count_among_those_that_are_kept(run):
    DAMAGES["cut"](run.path / LAST / "weights.safetensors")
    train(run, [6])
    assert [*map(step_of, run.checkpoints())] == [2, 4, 6]
    train(run, [8])
    assert [*map(step_of, run.checkpoints())] == [6, 8]


def test_with_no_sound_checkpoint_the_file_is_named_and_the_run_can_start_again_in_place(run, manifest):
    for checkpoint in run.checkpoints():
        DAMAGES["zeroed"](checkpoint / "optimizer.safetensors")
    said = refusal(run, manifest)
    assert said.startswith(f"{run.path / LAST}/optimizer.safetensors is damaged")
    folder, file = re.search(r"delete (\S+) and (\S+)\.$", said).groups()
    shutil.rmtree(folder)
    Path(file).unlink()
    assert resume(run, manifest) == (0, "")


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("name", ["ledger.jsonl", "metrics.jsonl"])
def test_a_hole_in_a_record_is_got_round_or_named_and_then_salvaged(run, manifest, name, has_checksums):
    def hole_in(step):
        file.write_bytes(file.read_bytes().replace(f'"step": {step}'.encode(), bytes(9), 1))

    file = run.path / name
    if not has_checksums:
        as_of_an_earlier_release(run)
    hole_in(5)
    assert resume(run, manifest) == (4, "")
    hole_in(3)
    step, said = resume(run, manifest)
    assert step == 2 and said.startswith(f"{file} is damaged")
    hole_in(1)
    lines = file.read_bytes().count(b"\n")
    assert re.fullmatch(rf"{file} is damaged.* rename it to {name}\.damaged\.", refusal(run, manifest))
    file.rename(f"{file}.damaged")
    assert resume(run, manifest)[0] == 2 and len(project.lines(file)) == lines - 1
    assert resume(run, manifest) == (2, "") and (run.damaged / name).is_file()


def test_damage_to_a_record_during_the_run_is_not_taken_into_the_next_checksum(run, manifest):
    run.ledger.path.write_bytes(run.ledger.path.read_bytes().replace(b"train/1/0", b"train/7/0"))
    train(run, [6])
    assert "ledger.jsonl is damaged" in refusal(run, manifest)


@pytest.mark.parametrize("how", DAMAGES)
def test_a_damaged_manifest_is_mended_from_a_checkpoint_s_copy(run, manifest, how):
    DAMAGES[how](run.manifest)
    with pytest.raises(InputError, match=r"run\.json is damaged"):
        find_weights(run.path)
    shutil.copy(re.search(r"Copy (\S+) to it", refusal(run, manifest))[1], run.manifest)
    assert resume(run, manifest) == (4, "")


@pytest.mark.parametrize("how", DAMAGES)
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tidemill.json"])
def test_a_damaged_model_is_not_read_and_is_written_again(run, manifest, name, how):
    train(run, [6])
    save_model(run, 6)
    assert run.is_finished(6, merged=False)
    DAMAGES[how](file := run.model / name)
    assert not run.is_finished(6, merged=False)
    with pytest.raises(InputError, match=f"{file} is damaged"):
        find_weights(run.path)
    step, said = resume(run, manifest)
    assert step == 6 and said.startswith(f"{file} is damaged")


def test_a_finished_run_needs_its_records_but_no_checkpoint_and_its_config_may_be_edited(run, manifest):
    train(run, [6])
    save_model(run, 6)
    (run.model / "config.json").write_text(json.dumps({"hidden_size": 8, "use_cache": True}))
    for checkpoint in run.checkpoints():
        (checkpoint / "optimizer.safetensors").unlink()
    assert run.check(manifest) == [] and run.is_finished(6, merged=False)
    assert find_weights(run.path / LAST).step == 4
    DAMAGES["cut"](run.ledger.path)
    assert "ledger.jsonl is damaged" in refusal(run, manifest)


def test_a_model_that_is_later_than_the_sound_checkpoint_is_kept_but_not_taken_for_the_new_one(run, manifest):
    save_model(run, 4)
    DAMAGES["zeroed"](run.path / LAST / "weights.safetensors")
    with pytest.raises(InputError, match=r"weights\.safetensors is damaged.* such as .*step-000002"):
        find_weights(run.path / LAST)
    assert [resume(run, manifest)[0] for _ in range(2)] == [2, 2]
    assert not run.has_model(4, merged=False) and find_weights(run.path / "model-step-000004").step == 4
