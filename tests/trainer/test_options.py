"""Several updates, the KL penalty, importance weights and LoRA, each against a plain transformers computation."""

import copy
import dataclasses

import numpy as np
import peft
import pytest
import torch

from tests import tiny
from tests.trainer.test_trainer import SYSTEM, backward, batch, step, trainer, weights
from tidemill import TidemillError
from tidemill.model.adapter import add_adapter, merged
from tidemill.model.config import LoraConfig
from tidemill.model.language_model import LanguageModel
from tidemill.trainer.algorithms import ALGORITHMS
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.ranks.offload import Offloaded
from tidemill.trainer.trainer import Trainer
from tidemill.trainer.updates import mini_batches


def fresh(kind="llama", noise=0.0):
    """As a step gets them. Each rollout is a group."""
    return [dataclasses.replace(each, old_logprobs=None, group=each.rollout) for each in batch(kind, noise)]


def logprobs(module, each):
    logits = module(torch.from_numpy(each.tokens)[None]).logits[0] / each.temperature
    return logits.log_softmax(-1)[each.positions - 1, each.tokens[each.positions]]


def plain_step(module, start, samples, updates, rate, kl=0.0, cap=2.0):
    """GRPO, one sequence at a time. `start` is the KL's reference."""
    with torch.no_grad():
        old = {each: logprobs(module, each) for each in samples}
    trained = [each for each in module.parameters() if each.requires_grad]
    for update in updates:
        runs = {}
        for each in (samples[index] for index in update):
            new, weight = logprobs(module, each), (old[each] - torch.from_numpy(each.sampling_logprobs)).exp()
            ratio, to_start = (new - old[each]).exp(), (logprobs(start, each).detach() - new).exp()
            gain = torch.min(ratio * each.advantage, ratio.clamp(0.8, 1.2) * each.advantage) * weight.clamp(max=cap)
            runs.setdefault(each.rollout, []).append(kl * (to_start - to_start.log() - 1) - gain)
        loss = torch.stack([torch.cat(turns).mean() for turns in runs.values()]).mean()
        with torch.no_grad():
            for parameter, gradient in zip(trained, torch.autograd.grad(loss, trained), strict=True):
                parameter -= rate * gradient
    return torch.cat([each.detach().flatten() for each in trained])


def with_sgd(ours):
    """Adam would blow up the rounding of a gradient near 0."""
    ours.optimizer._adam = torch.optim.SGD(ours.optimizer.weights.values())
    return ours


def assert_moved_alike(ours, before, expected):
    assert (weights(ours) - expected).norm() < 1e-3 * (expected - before).norm()


def test_mini_batches_and_epochs_clip_against_the_weights_that_the_step_began_with(device):
    ours, samples = with_sgd(trainer("llama", device, mini_batches=2, epochs=3, max_grad_norm=0)), fresh()
    before, metrics = weights(ours), step(ours, samples, 0.02, seed=7)
    updates = mini_batches([each.group for each in samples], 2, 3, 7)
    assert_moved_alike(ours, before, plain_step(tiny.module(), tiny.module(), samples, updates, 0.02))
    assert metrics["updates"] == 6 and 0 < metrics["clip_fraction"] < 1 and metrics["logprob_gap"] < 1e-4
    assert step(trainer(), samples, 0.02)["clip_fraction"] == 0


def test_a_sampler_that_disagrees_is_corrected_by_capped_weights_and_not_by_clipping():
    ours, samples = with_sgd(trainer(importance_cap=1.1, max_grad_norm=0)), fresh(noise=0.5)
    before, metrics = weights(ours), step(ours, samples, 0.02)
    assert_moved_alike(ours, before, plain_step(tiny.module(), tiny.module(), samples, [range(8)], 0.02, cap=1.1))
    assert metrics["clip_fraction"] == 0 and metrics["logprob_gap"] > 0.2


def adapted(kind="llama", device="cpu", dtype=torch.float32, **options):
    adapter = add_adapter(module := tiny.module(kind), LoraConfig(rank=4, **options))
    return LanguageModel(module.to(device), dtype, adapter)


@pytest.mark.parametrize("rank", [0, 4])
def test_the_kl_penalty_is_to_the_starting_model_after_a_resume_too(rank, device, tmp_path):
    def make():
        model = adapted(device=device) if rank else LanguageModel(tiny.module().to(device))
        return Trainer(model, TrainerConfig(kl_coefficient=0.5, max_grad_norm=0))

    first, samples = make(), fresh()
    assert step(first, samples, 3e-3)["kl"] < 1e-8
    first.optimizer.begin_save(tmp_path).result()
    resumed = make()
    resumed.optimizer.load(tmp_path)
    add_adapter(plain := tiny.module(), LoraConfig(rank=rank))
    plain.load_state_dict(resumed.optimizer.weights, strict=False)

    before = weights(with_sgd(resumed))
    assert step(resumed, samples, 0.02)["kl"] > 1e-2
    assert_moved_alike(resumed, before, plain_step(plain, tiny.module(), samples, [range(8)], 0.02, kl=0.5))
    assert bool(resumed._reference.weights) == (not rank)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_no_methods_gradient_depends_on_the_split(name):
    def gradient(budget):
        ours = trainer(algorithm=name, micro_batch_tokens=budget, clip_low=0.1, clip_high=0.1)
        assert (backward(ours, batch())["micro_batches"] > 1) == (budget == 1)
        return torch.cat([each.grad.flatten() for each in ours.optimizer.weights.values()])

    assert (gradient(1) - gradient(1000)).norm() < 1e-4 * gradient(1000).norm()


def test_a_users_loss_sees_rollouts_with_no_advantage_too():
    samples = [dataclasses.replace(each, advantage=0.0) for each in fresh()]
    ours, supervised = trainer(algorithm="dapo", loss=lambda batch: -batch.logprobs), trainer(algorithm="sft")
    expected = backward(supervised, [dataclasses.replace(each, advantage=1.0) for each in samples])["loss"]
    assert backward(ours, samples)["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("kind", [*tiny.FAST, "bloom"])
def test_an_adapter_trains_and_samples_as_in_peft_and_on_the_fast_path(kind, device, tmp_path):
    model, samples = adapted(kind, device), fresh(kind)
    assert (model.plain_reason is None) == (kind in tiny.FAST)
    ours = Trainer(model, TrainerConfig(max_grad_norm=0, activation_checkpointing=True))
    engine = tiny.engine(model)
    tiny.generate(engine, [tiny.request(SYSTEM)])
    step(ours, samples, 3e-3)
    engine.publish(1)
    model.adapter.save(tmp_path, ours.optimizer.weights, "owner/base")

    theirs = peft.PeftModel.from_pretrained(tiny.module(kind), tmp_path, is_trainable=True).eval()
    (answer,) = tiny.generate(engine, [tiny.request(SYSTEM)])
    for module in (theirs, merged(tiny.module(kind), tmp_path)):
        assert np.allclose(answer.logprobs, tiny.plain_logprobs(module, answer.tokens)[len(SYSTEM) - 1 :], atol=1e-4)
    assert not np.allclose(answer.logprobs, tiny.plain_logprobs(tiny.module(kind), answer.tokens)[-8:], atol=1e-2)

    before = weights(with_sgd(ours))
    step(ours, samples, 0.02)
    assert_moved_alike(ours, before, plain_step(theirs, copy.deepcopy(theirs), samples, [range(8)], 0.02))


def test_under_bfloat16_only_the_adapter_is_kept_in_float32(device):
    model = adapted("llama", device, torch.bfloat16, targets=["q_proj"])
    ours = Trainer(model, TrainerConfig(kl_coefficient=0.1))
    step(ours, fresh(), 1e-2)
    assert step(ours, fresh(), 1e-2)["kl"] > 1e-3
    assert model.full_precision.keys() == ours.optimizer.weights.keys()
    assert len(model.full_precision) == 4 and all(".q_proj.lora_" in name for name in model.full_precision)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_offloading_changes_no_result_and_its_checkpoint_resumes_without_it(device, dtype, tmp_path):
    options = {"kl_coefficient": 0.5, "max_grad_norm": 0.5, "mini_batches": 2}
    offloaded, usual, resumed = (
        trainer("llama", device, dtype, offload=each, **options) for each in (True, False, False)
    )
    before = weights(usual)
    for ours in (offloaded, usual):
        step(ours, fresh(), 1e-3)
    offloaded.optimizer.begin_save(tmp_path).result()
    resumed.optimizer.load(tmp_path)
    reports = [step(ours, fresh(), 1e-3) for ours in (offloaded, usual, resumed)]
    assert all(each.is_cpu for each in [*offloaded.optimizer.tensors(), *offloaded._reference.weights])
    for ours, report in zip((offloaded, resumed), reports[::2], strict=True):
        assert (weights(ours) - weights(usual)).norm() < 0.05 * (weights(usual) - before).norm()
        assert report["kl"] == pytest.approx(reports[1]["kl"], rel=0.05) and report["kl"] > 1e-3


def test_offloaded_tensors_take_no_memory_and_come_back_in_every_view(device):
    whole = torch.arange(12.0, device=device)
    view = whole.view(3, 4)[1]
    offloaded = Offloaded([whole, view])
    assert whole.untyped_storage().nbytes() == 0
    offloaded.restore()
    assert view.tolist() == [4, 5, 6, 7]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_a_trainer_gives_back_the_gpu_and_goes_on_where_it_was():
    ours, usual = (trainer("llama", "cuda", torch.bfloat16, kl_coefficient=0.1) for _ in range(2))
    step(ours, fresh(), 1e-3), step(usual, fresh(), 1e-3)
    held = torch.cuda.memory_allocated()
    ours.offload()
    assert held - torch.cuda.memory_allocated() >= 16 * len(weights(usual))
    ours.onload()
    assert step(ours, fresh(), 1e-3)["kl"] == pytest.approx(step(usual, fresh(), 1e-3)["kl"], rel=0.05)


def test_a_misspelt_target_is_refused_though_another_is_right():
    with pytest.raises(TidemillError, match=r'no layer "vproj".*"v_proj"'):
        adapted(targets=["q_proj", "vproj"])
