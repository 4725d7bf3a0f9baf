"""A run uses what was saved beside the weights that it starts from."""

import json

import peft
import pyarrow.parquet as pq
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import tidemill
from tests import project, tiny
from tests.model.test_files import save_adapter

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [0, 1])
def test_an_adapter_s_own_template_and_generation_config_are_used_and_saved(model_folder, tmp_path, replicas):
    adapter, template = save_adapter(model_folder, tmp_path / "adapter"), "Q: {{ messages[0].content }} A:"
    tiny.tokenizer(template).save_pretrained(adapter)
    (adapter / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 8]}))

    result = tidemill.train(project.make(tmp_path, adapter), overrides=["train.steps=1", f"engine.replicas={replicas}"])

    assert "Q: held out 0 A:" in pq.read_table(result.folder / "rollouts")["prompt"].to_pylist()
    assert AutoTokenizer.from_pretrained(result.model).chat_template == template
    assert json.loads((result.model / "generation_config.json").read_text())["eos_token_id"] == [2, 8]


@pytest.mark.slow
def test_a_teacher_is_checked_by_its_adapter_s_own_vocabulary(tmp_path):
    student, own, other = tiny.save_usual(tmp_path / "student"), tiny.tokenizer(), tiny.tokenizer()
    own.add_tokens(["<think>"])
    own.save_pretrained(student)
    other.add_tokens(["<other>"])
    other.save_pretrained(teacher := save_adapter(student, tmp_path / "teacher"))
    with pytest.raises(tidemill.TidemillError, match="another vocabulary"):
        tidemill.train(
            project.make(tmp_path, student), overrides=[f"teacher.name={teacher}", "train.algorithm=distill"]
        )


@pytest.mark.slow
def test_an_extended_run_names_its_mended_reward_and_keeps_its_earlier_model(model_folder, tmp_path, capsys):
    first = tidemill.train(config := project.make(tmp_path, model_folder), overrides=["train.steps=1"])
    weights = project.weights(first.model)
    (tmp_path / "reward.py").write_text(project.REWARD.replace("6", "7"))
    with pytest.raises(tidemill.TidemillError, match=r"a finished run, and since then the code of reward\.name"):
        tidemill.train(config, overrides=["train.steps=1"])

    tidemill.train(config, overrides=["train.steps=2"])
    assert "Since step 1, the code of reward.name" in capsys.readouterr().out
    assert project.weights(first.folder / "model-step-000001").equal(weights)
    assert not project.weights(first.model).equal(weights)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["resized", "resized and tied", "beside its model"])
def test_a_run_starts_from_the_logits_that_peft_gives_an_adapter(tmp_path, kind):
    base = tiny.save(tmp_path / "base", max_position_embeddings=128, tie_word_embeddings="tied" in kind)
    module, adapter = AutoModelForCausalLM.from_pretrained(base), base if "beside" in kind else tmp_path / "adapter"
    rows = 320 if "resized" in kind else None
    save_adapter(base, adapter, tokens=rows)
    module.resize_token_embeddings(rows)
    expected = tiny.plain_logprobs(peft.PeftModel.from_pretrained(module, adapter), range(20))

    config = project.make(tmp_path, adapter, reward="def score(response, answer):\n    return 0\n")  # so nothing moves
    result = tidemill.train(config, overrides=["train.steps=1", "engine.replicas=1"])

    assert result.metrics[-1]["train/logprob_gap"] < 1e-4
    saved = AutoModelForCausalLM.from_pretrained(result.model)
    assert tiny.plain_logprobs(saved, range(20)).allclose(expected, atol=1e-4)
