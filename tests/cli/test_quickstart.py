import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.project import command, lines
from tidemill import recipes
from tidemill.run.inputs.read import read_inputs

pytestmark = pytest.mark.slow


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("shortened", "least"),
    [(["train.steps=10"], 0.7), pytest.param([], 0.85, marks=pytest.mark.exhaustive)],
    ids=["ten steps", "whole"],
)
def test_the_quickstart_learns_and_its_model_does_as_well_in_plain_transformers(tmp_path, real_model, shortened, least):
    # One thread, since other tests have the second core.
    options = ["model.device=cpu", "model.threads=1", "train.eval_every=0", "train.checkpoint_every=0", *shortened]
    finished = command("quickstart", *(f"--set={each}" for each in options), cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    run = tmp_path / "runs/quickstart"
    first, *_, last = lines(run / "metrics.jsonl")
    assert first["eval/reward"] < 0.4
    assert last["eval/reward"] >= least
    assert f"The model is in {run / 'model'}" in finished.stdout

    tasks = read_inputs(recipes.folder("quickstart")).sources[0].eval
    model = AutoModelForCausalLM.from_pretrained(run / "model")
    tokenizer = AutoTokenizer.from_pretrained(run / "model", padding_side="left")
    chats = [tasks.chat(index) for index in range(len(tasks.rows))]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    with torch.no_grad():
        output = model.generate(**batch, max_new_tokens=10, do_sample=False)
    answers = tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    right = sum(answer.strip() == row["answer"] for answer, row in zip(answers, tasks.rows, strict=True))
    assert right / len(answers) == last["eval/reward"]
