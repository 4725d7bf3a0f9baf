import dataclasses
import math

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests import tiny
from tidemill.model.language_model import LanguageModel
from tidemill.trainer.config import CHUNK_LOGITS, TrainerConfig
from tidemill.trainer.samples import Sample
from tidemill.trainer.trainer import Trainer
from tidemill.trainer.updates import plan_updates

# The end token, which is also the padding token, is in the prompts as it is in real chats.
SYSTEM = [1, 9, 14, 3, tiny.END, 7, 31, 8]


def sample(prompt, answer, advantage, run, temperature=1.0, skip=()):
    tokens = np.array([*prompt, *answer])
    positions = np.array([p for p in range(len(prompt), len(tokens)) if p - len(prompt) not in skip])
    return Sample(tokens, positions, temperature, np.zeros(len(positions), np.float32), advantage, run)


def as_sampled(samples, kind="llama", noise=0.25):
    """As in a step's later update: with old log-probabilities near the model's own, so that some ratios are clipped."""
    random, reference = np.random.default_rng(0), tiny.module(kind)
    for each in samples:
        exact = tiny.plain_logprobs(reference, each.tokens, each.temperature).numpy()[each.positions - 1]
        each.sampling_logprobs[:] = exact + noise * random.standard_normal(len(exact))
    return [dataclasses.replace(each, old_logprobs=each.sampling_logprobs) for each in samples]


def batch(kind="llama", noise=0.25):
    first, second = [*SYSTEM, 11, 12], [*SYSTEM, 40]
    samples = [
        sample(first, [20, 21, 22, 23, 24, 25, tiny.END], 1.2, 0),
        sample(first, [20, 21, 5, tiny.END], -0.7, 1),
        sample(first, [20, 21, 5, tiny.END], -0.7, 2),
        sample(first, [20], 0.4, 3, temperature=0.6),
        sample(second, [6, 7, 8, 9, 10, 11], 0.9, 4, temperature=0.6, skip=(2, 3, 5)),
        sample([*second, 6, 7, 8, 9, 10, 11, 50], [30, 31], 0.9, 4),
        sample(second, [33, 34], 0.0, 5),
        sample([17], [18, 19], -1.5, 6),
    ]
    return as_sampled(samples, kind, noise)


def padded_backward(reference, samples):
    """GRPO as its paper writes it, on a padded batch, with all the logits."""
    ids = pad_sequence([torch.from_numpy(each.tokens) for each in samples], True, tiny.END)
    mask = pad_sequence([torch.ones(len(each.tokens)) for each in samples], True)
    logits = reference(ids, attention_mask=mask).logits
    runs = {}
    for row, each in enumerate(samples):
        new = (logits[row] / each.temperature).log_softmax(-1)[each.positions - 1, each.tokens[each.positions]]
        ratio = (new - torch.from_numpy(each.sampling_logprobs)).exp()
        runs.setdefault(each.rollout, []).append(
            torch.min(ratio * each.advantage, ratio.clamp(0.8, 1.2) * each.advantage)
        )
    loss = -torch.stack([torch.cat(turns).mean() for turns in runs.values()]).mean()
    loss.backward()
    return loss.item()


def backward(ours, samples):
    """With all the samples as one update."""
    (update,) = plan_updates(samples, dataclasses.replace(ours._config, mini_batches=1, epochs=1), 1)
    return ours.backward(samples, update)


def step(ours, samples, learning_rate, seed=0):
    return ours.step(samples, plan_updates(samples, ours._config, 1, seed=seed), learning_rate)


def trainer(kind="llama", device="cpu", dtype=torch.float32, **options):
    return Trainer(LanguageModel(tiny.module(kind).to(device), dtype), TrainerConfig(**options))


def assert_gradient_is_plain(ours, samples, kind="llama", tolerance=1e-4):
    reference = tiny.module(kind)
    loss = padded_backward(reference, samples)
    metrics = backward(ours, samples)
    # A key's bias, for one, has a true gradient of 0 and so nothing to be relative to.
    floor = 1e-3 * max(parameter.grad.norm() for parameter in reference.parameters())
    for name, parameter in reference.named_parameters():
        error = (ours.optimizer.weights[name].grad.cpu() - parameter.grad).norm()
        assert error <= tolerance * max(parameter.grad.norm(), floor), name
    assert metrics["loss"] == pytest.approx(loss, abs=tolerance)
    return metrics


def weights(ours):
    return torch.cat([weight.detach().flatten().cpu() for weight in ours.optimizer.weights.values()])


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", [*tiny.FAST, *tiny.PLAIN])
def test_gradient_equals_that_of_a_padded_batch(kind, checkpointing, device):
    ours = trainer(kind, device, activation_checkpointing=checkpointing)
    assert 0 < assert_gradient_is_plain(ours, batch(kind), kind)["clip_fraction"] < 1


@pytest.mark.parametrize(("budget", "passes"), [(1, 3), (110, 2), (1000, 1)])
def test_gradient_does_not_depend_on_the_split(budget, passes):
    long = np.random.default_rng(0).integers(3, 61, 99).tolist()
    samples = as_sampled([sample(SYSTEM, [4], 1.0, 0), sample(SYSTEM, long, -1.0, 1), sample([9] * 9, [5], 0.5, 2)])
    metrics = assert_gradient_is_plain(trainer(micro_batch_tokens=budget), samples)
    assert metrics["micro_batches"] == passes


def test_gradient_is_the_same_over_many_tiles():
    random = np.random.default_rng(0)
    prompt = random.integers(3, 61, 400).tolist()
    samples = [sample(prompt, random.integers(3, 61, 150).tolist(), run - 1.5, run) for run in range(4)]
    assert_gradient_is_plain(trainer("gemma3_text"), as_sampled(samples, "gemma3_text"), "gemma3_text")


def test_logits_are_made_in_chunks_and_only_for_trained_tokens(monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 3 * 61)
    model, rows, samples = LanguageModel(tiny.module()), [], batch()
    model.module.lm_head.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    assert_gradient_is_plain(Trainer(model, TrainerConfig()), samples)
    contexts = {(*s.tokens[:p], s.temperature) for s in samples if s.advantage for p in s.positions}
    assert max(rows) == 3
    assert sum(rows[: math.ceil(len(contexts) / 3)]) == len(contexts)


def test_each_shared_prefix_goes_through_the_model_once():
    model, rows, samples = LanguageModel(tiny.module()), [], batch()
    model.module.model.layers[0].register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    metrics = backward(Trainer(model, TrainerConfig()), samples)
    prefixes = {tuple(s.tokens[: end + 1]) for s in samples if s.advantage for end in range(s.positions[-1])}
    assert rows == [len(prefixes)] == [metrics["computed_tokens"]]


@pytest.mark.parametrize(("checkpointing", "calls"), [(False, 1), (True, 2)])
def test_activation_checkpointing_runs_layers_again(checkpointing, calls):
    model, seen = LanguageModel(tiny.module()), []
    model.module.model.layers[0].mlp.register_forward_pre_hook(lambda *_: seen.append(1))
    backward(Trainer(model, TrainerConfig(activation_checkpointing=checkpointing)), batch())
    assert len(seen) == calls


def test_samples_with_no_advantage_cost_no_forward_pass_and_move_nothing():
    model = LanguageModel(tiny.module())
    ours = Trainer(model, TrainerConfig())
    step(ours, batch(), 1e-2)
    before = weights(ours)
    model.module.model.register_forward_pre_hook(lambda *_: pytest.fail("a forward pass"))
    metrics = step(ours, [dataclasses.replace(each, advantage=0.0) for each in batch()], 1e-2)
    assert metrics["tokens"] == 0
    assert torch.equal(weights(ours), before)


def test_sampler_and_trainer_agree_on_every_token(device):
    model = LanguageModel(tiny.module("gpt2").to(device))  # which has dropout, if anything were to turn it on
    requests = [tiny.request(SYSTEM, temperature=0.6, top_p=0.9, max_new_tokens=20, seed=seed) for seed in range(8)]
    samples = []
    for run, answer in enumerate(tiny.generate(tiny.engine(model), requests)):
        samples.append(sample(SYSTEM, answer.completion, (-1.0) ** run, run, temperature=0.6))
        samples[-1].sampling_logprobs[:] = answer.logprobs
        samples[-1] = dataclasses.replace(samples[-1], old_logprobs=samples[-1].sampling_logprobs)
    ours = Trainer(model, TrainerConfig(clip_low=1e-3, clip_high=1e-3))
    for signed in (samples, [dataclasses.replace(each, advantage=-each.advantage) for each in samples]):
        metrics = backward(ours, signed)
        assert metrics["clip_fraction"] == 0  # so no ratio is further than 1e-3 from 1, on either side
        assert metrics["logprob_gap"] < 1e-4
    assert ours.logprob_gap(samples[:1])["logprob_gap"] < 1e-4
    assert ours.logprob_gap([dataclasses.replace(samples[0], temperature=1.0)])["logprob_gap"] > 0.1


def test_steps_equal_those_of_adamw_with_a_clipped_gradient():
    ours, reference, samples = trainer(max_grad_norm=0.1), tiny.module(), batch()
    adam = torch.optim.AdamW(reference.parameters(), lr=1e-3, weight_decay=0)
    for _ in range(3):
        adam.zero_grad()
        padded_backward(reference, samples)
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        adam.step()
        assert step(ours, samples, 1e-3)["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
    expected = torch.cat([parameter.detach().flatten() for parameter in reference.parameters()])
    assert (weights(ours) - expected).norm() < 1e-3 * (expected - weights(trainer())).norm()


def test_a_gradient_that_is_not_finite_is_skipped_and_counted():
    ours, samples = trainer(), batch()
    before = weights(ours)
    assert step(ours, [dataclasses.replace(samples[0], advantage=math.nan)], 1e-2)["nonfinite_gradient"] == 1
    assert torch.equal(weights(ours), before)
    assert step(ours, samples, 1e-2)["nonfinite_gradient"] == 0
    assert weights(ours).isfinite().all()


def test_bfloat16_gathers_its_gradient_in_float32(device):
    ours = trainer("llama", device, torch.bfloat16, micro_batch_tokens=20)
    assert_gradient_is_plain(ours, batch(noise=0), tolerance=0.15)
    assert {weight.grad.dtype for weight in ours.optimizer.weights.values()} == {torch.float32}


def test_bfloat16_keeps_updates_that_are_too_small_for_it(device):
    model = LanguageModel(tiny.module().to(device), torch.bfloat16)
    ours, samples = Trainer(model, TrainerConfig()), batch()
    norm = model.module.model.norm.weight  # all ones, where bfloat16's steps are 0.004 or more
    step(ours, samples, 5e-4)
    assert (norm == 1).all()
    for _ in range(12):
        step(ours, samples, 5e-4)
    assert (norm != 1).any()
    assert torch.equal(norm, ours.optimizer.weights["model.norm.weight"].bfloat16())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loaded_optimizer_continues_as_the_saved_one_does(dtype, device, tmp_path):
    first, second, samples = trainer("gpt2", device, dtype), trainer("gpt2", device, dtype), batch("gpt2")
    step(first, samples, 1e-3)
    first.optimizer.begin_save(tmp_path).result()
    second.optimizer.load(tmp_path)
    for ours in (first, second):
        step(ours, samples[:4], 1e-3)
    assert (weights(first) - weights(second)).abs().mean() < 1e-6
