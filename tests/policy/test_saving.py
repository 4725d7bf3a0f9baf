import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import project
from tests.policy import plain
from tidemill import TidemillError


@pytest.mark.slow
@pytest.mark.parametrize("merge", [False, True])
def test_an_adapter_is_saved_alone_or_merged_and_its_base_is_the_reference(model_folder, start, tmp_path, merge):
    ours = plain.policy(model_folder, lora={"rank": 4})
    batch, folder = plain.train(ours), ours.save(tmp_path / "new/model", merge=merge)

    plain.assert_logprobs(ours.logprobs(batch, reference=True), start, batch)
    trained = ours.logprobs(batch)
    assert trained[0].sum() > plain.logprobs(start, batch[0]).sum() + 1
    assert (folder / "model.safetensors").exists() == (folder / "adapter").exists() == merge
    plain.assert_logprobs(trained, plain.module(folder), batch)
    torch.testing.assert_close(plain.policy(folder).logprobs(batch), trained, atol=1e-4, rtol=0)


@pytest.mark.parametrize("rank", [0, pytest.param(4, marks=pytest.mark.slow)])
def test_bfloat16_sums_gradients_in_float32_and_saves_what_it_computes_with(model_folder, start, tmp_path, rank):
    ours = plain.policy(model_folder, dtype="bfloat16", lora={"rank": rank})
    batch = plain.train(ours, steps=0)
    ours.forward_backward(batch, loss="sft")
    whole = plain.gradient(ours)
    for each in batch:
        ours.forward_backward([each], loss="sft")
    assert {each.dtype for each in whole.values()} == {torch.float32}
    plain.assert_equal_gradients(plain.gradient(ours), whole, tolerance=0.03)

    before = ours.logprobs(batch)
    plain.train(ours)
    folder, trained = ours.save(tmp_path), ours.logprobs(batch)
    assert trained[0].sum() > before[0].sum() + 1
    assert rank or AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16
    torch.testing.assert_close(ours.logprobs(batch, reference=True), before, atol=0, rtol=0)
    plain.assert_logprobs(trained, plain.module(folder), batch, atol=0.1)


@pytest.mark.slow
def test_an_earlier_save_is_kept_with_what_the_user_put_there(model_folder, start, tmp_path):
    folder = (ours := plain.policy(model_folder)).save(tmp_path / "model")
    (folder / "notes.txt").write_text("mine")
    batch = plain.train(ours)
    with pytest.warns(UserWarning, match="The earlier model is now in .*model-step-000000"):
        ours.save(folder)

    plain.assert_logprobs(ours.logprobs(batch), plain.module(folder), batch)
    assert project.weights(tmp_path / "model-step-000000").equal(project.weights(model_folder))
    assert (folder / "notes.txt").read_text() == "mine"
    assert json.loads((folder / "tidemill.json").read_text()) == {"step": 2, "merged": False}


def test_any_other_folder_is_refused_and_left_as_it_is(unchanged, model_folder, tmp_path, monkeypatch):
    for name in ("theirs/config.json", "run/run.json", "run/model/tidemill.json", "here/file"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"step": 1}')
    monkeypatch.chdir(tmp_path / "here")
    before = project.contents(tmp_path), project.contents(model_folder)
    for folder, message in {
        "../theirs": "has files, and is no model that Tidemill has saved. Save to a new folder",
        "../run/model": "is a run's model",
        "file": "is a file",
        "file/model": "Writing to .* failed",
        ".": "is the current folder",
        "": "It must be a path",
        model_folder: "holds the model that this policy started from",
    }.items():
        with pytest.raises(TidemillError, match=message):
            unchanged.save(folder)
    assert (project.contents(tmp_path), project.contents(model_folder)) == before


@pytest.mark.slow
def test_a_failed_save_leaves_the_earlier_one(unchanged, tmp_path, monkeypatch):
    def fail(folder):
        raise OSError("No space left on device")

    before = project.contents(folder := unchanged.save(tmp_path / "model"))
    monkeypatch.setattr(unchanged._model._tokenizer, "save", fail)
    with pytest.raises(TidemillError, match="failed: No space left on device"):
        unchanged.save(folder)
    assert project.contents(folder) == before and [*tmp_path.iterdir()] == [folder]
