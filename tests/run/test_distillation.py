import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tidemill
from tests import project, tiny
from tests.project import lines
from tests.run.batches.groups import scored as score_group
from tidemill.model.language_model import LanguageModel
from tidemill.run.actors.auxiliary import AuxiliaryModels
from tidemill.run.actors.collate import collate
from tidemill.run.config import RunConfig, TrainConfig
from tidemill.run.loop import Loop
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
    row["allowed"] = []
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


@pytest.mark.slow
@pytest.mark.parametrize(("curriculum", "replayed"), [("forward", ""), ("backward", "ab")])
def test_a_curriculum_s_gradient_is_that_of_the_reverse_kl_on_the_student_s_own_turns(
    ray_cluster, tmp_path, model_folder, teacher, monkeypatch, curriculum, replayed
):
    async def reading(loop, batch, rollouts, update=Loop._update):
        episodes[:] = [await loop._store.use(lambda it, of=each: it.get_columns_async(of.rows)) for each in rollouts]
        return await update(loop, batch, rollouts)

    episodes, rows = [], tmp_path / "experts.jsonl"
    monkeypatch.setattr(Loop, "_update", reading)
    project.write_lines(rows, [{"expert": [*"abcde"], "number": number} for number in range(6)])
    options = ["workflow.environment=twice.py:Twice", "workflow.max_turns=5", f"workflow.curriculum={curriculum}"]
    options += [f"data.train={rows}", "data.eval=", "rollout.group_size=1", "rollout.max_new_tokens=3"]
    options += ["workflow.stage_steps=1", "train.steps=3", "train.learning_rate=0", "model.context_length=128"]
    last = distil(tmp_path, model_folder, teacher, *options).metrics[-1]

    models = [AutoModelForCausalLM.from_pretrained(each) for each in (model_folder, teacher)]
    tokenizer, own, theirs = AutoTokenizer.from_pretrained(model_folder), [], []
    chat = [{"role": "user", "content": "Go."}]
    for action in replayed:
        chat += [{"role": "assistant", "content": action}, {"role": "user", "content": "On."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    for episode in episodes:
        tokens, mask = episode["tokens"][-1].long(), episode["action_mask"][-1]
        assert tokens[: -len(mask)].tolist() == prompt
        assert (mask.int().diff(prepend=torch.zeros(1)) == 1).sum() == 3  # turns, in the third stage
        for model, found in zip(models, (own, theirs), strict=True):
            logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
            found.append(logprobs[-len(mask) :][mask])
    kl = (torch.cat(own) - torch.cat(theirs)).detach()
    (kl * torch.cat(own)).mean().backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in models[0].parameters()])
    expected = len(kl), kl.mean().item(), norm.item()
    assert (last["train/tokens"], last["distill/kl"], last["train/grad_norm"]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_a_teacher_with_another_vocabulary_is_refused_before_a_model_loads(tmp_path, model_folder, real_model):
    with pytest.raises(tidemill.TidemillError, match=r"teacher\.name has another vocabulary"):
        distil(tmp_path, model_folder, real_model)
    with pytest.raises(tidemill.TidemillError, match=r"teacher\.name: no folder"):
        distil(tmp_path, model_folder, tmp_path / "absent")
