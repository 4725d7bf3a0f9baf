import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM

import tidemill
from tests import project, tiny
from tests.project import lines
from tests.run.batches.groups import scored as score_group
from tests.serving import fake_server
from tidemill.model.language_model import LanguageModel
from tidemill.run.actors.auxiliary import AuxiliaryModels
from tidemill.run.actors.collate import collate
from tidemill.run.config import RunConfig, TrainConfig
from tidemill.serving.config import TeacherConfig
from tidemill.trainer.trainer import Trainer
from tidemill.trainer.updates import plan_updates

TWO_TURNS = """
class Twice:
    def reset(self, row):
        return "Go."

    def step(self, action):
        return "On.", 0, False
"""


def test_the_gradient_is_that_of_the_formula_with_every_clip_reached():
    tokens, mask = torch.arange(3, 13), torch.tensor([True, True, False, False, True, True, True, True])
    reference, model = tiny.module(), LanguageModel(tiny.module())
    logprobs = reference(tokens[None]).logits[0, 1:-1].log_softmax(-1).gather(1, tokens[2:, None])[:, 0]
    sampling = logprobs.detach() - torch.tensor([1.0, 1.5, 1, 1, 0.5, 2.0, 4.0, 1.1]).log()
    teacher = sampling + torch.tensor([0.3, 1, 9, 9, -1, -2, -1, 0.5])
    row = {"tokens": tokens, "logprobs": sampling, "temperature": 1.0, "versions": torch.zeros(8), "action_mask": mask}
    # Its only reward has this advantage.
    train = TrainConfig(algorithm="distill", advantage=lambda rewards: [0.5])
    config = RunConfig(model=None, data=None, train=train, teacher=TeacherConfig(kl_coef=2, reward_weight=0.2))
    rollouts = score_group(
        [row | {"run": 0, "turn": 0, "reward": 1.0, "prompt_tokens": 2, "response_tokens": 6, "length": 10}],
        config,
        [(teacher - sampling)[mask].numpy()],
    )
    samples, _ = collate(rollouts, {name: [value] for name, value in row.items()})
    report = (trainer := Trainer(model, train)).backward(samples, *plan_updates(rollouts, train, 1))

    advantages, ratios = 2 * (teacher - sampling) + 0.2 * 0.5, (logprobs - sampling).exp()
    losses = torch.maximum(-advantages * ratios, -advantages * ratios.clamp(0.8, 1.2))
    (loss := torch.where(advantages < 0, torch.minimum(losses, -3 * advantages), losses)[mask].mean()).backward()
    assert (report["loss"], report["clip_fraction"]) == pytest.approx((loss.item(), 3 / 6), rel=1e-4)
    for name, parameter in reference.named_parameters():
        torch.testing.assert_close(trainer.optimizer.weights[name].grad, parameter.grad, atol=1e-5, rtol=1e-3)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("teacher"), "qwen3", initializer_range=0.02)


def distil(folder, student, teacher, *overrides):
    config = project.make(folder, student)
    (folder / "twice.py").write_text(TWO_TURNS)
    common = ["train.algorithm=distill", f"teacher.name={teacher}", "reward.name=", "model.context_length=100"]
    return tidemill.train(config, overrides=[*common, "train.learning_rate=1e-2", *overrides])


@pytest.mark.slow
def test_the_student_nears_its_teacher_though_that_dies(ray_cluster, tmp_path, model_folder, teacher, monkeypatch):
    scored, score = [], AuxiliaryModels.score

    async def killing(self, *arguments, **options):
        if len(scored) == 3:
            psutil.Process(int((await self._actors["teacher"].call.remote("location")).split()[1])).kill()
        scored.append(await score(self, *arguments, **options))
        return scored[-1]

    monkeypatch.setattr(AuxiliaryModels, "score", killing)
    options = ["train.steps=30", "train.tasks_per_step=16", "rollout.group_size=1", "data.eval=train.jsonl"]
    run = distil(tmp_path, model_folder, teacher, *options, "train.eval_every=0", "train.checkpoint_every=0")
    assert np.mean([line["distill/kl"] for line in run.metrics[-3:]]) < run.metrics[1]["distill/kl"] / 2
    assert run.metrics[-1]["eval/kl"] < run.metrics[0]["eval/kl"]
    assert {entry["outcome"] for entry in lines(run.folder / "ledger.jsonl")} == {"trained", "evaluated"}


def test_a_teacher_on_a_server_scores_each_turn_as_plain_transformers_does(
    ray_cluster, tmp_path, model_folder, teacher
):
    fake, asked = fake_server.KINDS["sglang"](teacher), []
    fake.score = lambda adapter, tokens, score=fake.score: asked.append(tokens) or score(adapter, tokens)
    options = ["workflow.environment=twice.py:Twice", "workflow.max_turns=2", "train.steps=1", "data.eval="]
    options += ["rollout.max_new_tokens=1"]
    with fake_server.serving(fake) as url:
        run = distil(tmp_path, model_folder, teacher, *options, f"teacher.url={url}", "teacher.kind=sglang")

    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in (model_folder, teacher)]
    turns = pq.read_table(run.folder / "rollouts").to_pylist()
    assert len(asked) == len(turns) / 2 == 8
    gaps = torch.stack([torch.sub(*(tiny.plain_logprobs(model, tokens) for model in models)) for tokens in asked])
    by_turn = [gaps[:, turns[0]["prompt_tokens"] - 1].mean().item(), gaps[:, -1].mean().item()]
    (line,) = run.metrics
    assert [line["distill/kl/turn_1"], line["distill/kl/turn_2"]] == pytest.approx(by_turn, abs=1e-4)
    assert line["distill/kl"] == pytest.approx(sum(by_turn) / 2, abs=1e-4)


@pytest.mark.slow
def test_a_teacher_with_another_vocabulary_is_refused_before_a_model_loads(tmp_path, model_folder, real_model):
    with pytest.raises(tidemill.TidemillError, match=r"teacher\.name has another vocabulary"):
        distil(tmp_path, model_folder, real_model)
    with pytest.raises(tidemill.TidemillError, match=r"teacher\.name: no folder"):
        distil(tmp_path, model_folder, tmp_path / "absent")
