import math
from dataclasses import replace

import pytest
import torch

from tests.policy import plain
from tests.policy.plain import assert_equal_gradients, gradient, gradient_of, user
from tidemill.trainer.algorithms import ALGORITHMS

ADVANTAGES = [1.5, -0.5, 0.0, None, 0.7, -1.0]


@pytest.fixture
def rollouts(unchanged):
    """Of several lengths, from the present weights. The last is an episode."""
    single = [unchanged.sample("task", seed=size, max_new_tokens=size, temperature=0.8)[0] for size in (1, 6, 3, 2, 4)]
    (first,) = unchanged.sample("hello", seed=0)
    return [*single, [first, *unchanged.sample([user("hello"), first.message, user("more")], seed=1)]]


def by_the_paper(name, found, advantages):
    """A loss with the gradient of that algorithm's first update."""
    terms = [-advantage * each for each, advantage in zip(found, advantages, strict=True) if advantage is not None]
    if name in ("grpo", "gspo"):
        return sum(each.mean() for each in terms) / len(terms)
    divisors = {"dr_grpo": 6 * len(terms), "rloo": len(terms)}
    return torch.cat(terms).sum() / divisors.get(name, sum(map(len, terms)))


@pytest.mark.parametrize("cuts", [[0, 6], [0, 1, 2, 3, 3, 4, 6]], ids=["whole", "split"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_named_loss_has_its_paper_s_gradient_however_the_batch_is_split(unchanged, start, rollouts, name, cuts):
    for part in map(slice, cuts, cuts[1:]):
        unchanged.forward_backward(rollouts[part], ADVANTAGES[part], loss=name)
    expected = by_the_paper(name, [plain.logprobs(start, each) for each in rollouts], ADVANTAGES)
    assert_equal_gradients(gradient(unchanged), gradient_of(start, expected))


def test_losses_are_each_averaged_over_their_own_calls_and_added(unchanged, start, rollouts):
    shown = [unchanged.demonstration("hello", reply) for reply in ("a", "much longer")]
    for index in range(2):
        unchanged.forward_backward(
            rollouts[index : index + 1], ADVANTAGES[index : index + 1], loss=["grpo", None][index]
        )
        metrics = unchanged.forward_backward([shown[index]], loss="sft")
        unchanged.forward_backward([shown[index]], loss=lambda _, found: found[0].square().sum() / 100)

    sampled, given = ([plain.logprobs(start, each) for each in part] for part in (rollouts[:2], shown))
    expected = by_the_paper("grpo", sampled, ADVANTAGES[:2]) - torch.cat(given).mean()
    assert metrics["loss"] == pytest.approx(-given[1].mean().item(), abs=1e-4)
    assert_equal_gradients(gradient(unchanged), gradient_of(start, expected + torch.cat(given).square().sum() / 100))


def test_values_for_each_token_follow_the_turns_and_the_mask(unchanged, start, rollouts):
    first, second = rollouts[-1]
    masked = replace(rollouts[1], action_mask=torch.tensor([True, False, True, True, False, False]))
    # The third turn extends the first, so the trainer has them as one sequence, and the second after it.
    batch = [[first, rollouts[2], second], masked, replace(masked, action_mask=torch.zeros(6, dtype=torch.bool))]
    plain.assert_logprobs(found := unchanged.logprobs(batch), start, batch)

    weights = [torch.linspace(-1, 2, len(each)) for each in found]
    unchanged.forward_backward(batch, weights, loss="sft")
    expected = by_the_paper("sft", [plain.logprobs(start, each) for each in batch], weights)
    assert_equal_gradients(gradient(unchanged), gradient_of(start, expected))


def test_dpo_has_the_plain_loss_and_gradient_with_each_answer_in_a_pass_of_its_own(model_folder, start, tmp_path):
    ours = plain.policy(model_folder, train={"micro_batch_tokens": 1})
    plain.train(ours, rate=1e-3)
    pairs = [ours.demonstration(prompt, reply) for prompt in ("hello", "tide?") for reply in ("At six.", "low")]
    reference = ours.logprobs(pairs, reference=True)
    scale = torch.ones((), requires_grad=True)

    def loss(experiences, found):
        return scale * plain.dpo(found, ours.logprobs(experiences, reference=True)), {"pairs": len(found) / 2}

    with torch.inference_mode():  # the caller's mode doesn't matter
        metrics = ours.forward_backward(pairs, loss=loss)

    trained = plain.module(ours.save(tmp_path))
    plain.assert_logprobs(reference, start, pairs)
    expected = plain.dpo([plain.logprobs(trained, each) for each in pairs], reference)
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-4) != pytest.approx(math.log(2), abs=1e-2)
    assert (metrics["pairs"], metrics["micro_batches"], scale.grad) == (2, 4, metrics["loss"])
    assert_equal_gradients(gradient(ours), gradient_of(trained, expected))


def test_a_second_epoch_is_clipped_against_the_sampler_and_penalised_against_the_start(model_folder, start, tmp_path):
    ours = plain.policy(model_folder, train={"kl_coefficient": 0.3, "clip_high": 0.1})
    experiences, advantages = ours.sample("hello", n=4), [1.0, -1.0, 0.5, 0.0]
    assert ours.forward_backward(experiences, advantages)["clip_fraction"] == 0
    ours.optim_step(3e-4)
    metrics = ours.forward_backward(experiences, advantages, loss="dapo")

    trained, losses = plain.module(ours.save(tmp_path)), []
    for each, advantage in zip(experiences, advantages, strict=True):
        new = plain.logprobs(trained, each)
        ratio, gap = (new - each.logprobs).exp(), plain.logprobs(start, each).detach() - new
        losses.append(0.3 * (gap.exp() - gap - 1) - torch.min(ratio * advantage, ratio.clamp(0.8, 1.1) * advantage))
    assert 0 < metrics["clip_fraction"] < 0.75 and metrics["kl"] > 0
    assert_equal_gradients(gradient(ours), gradient_of(trained, torch.cat(losses).mean()))


@pytest.mark.slow
def test_the_default_loss_is_the_config_s(model_folder, start):
    train = {"algorithm": "distill", "loss": lambda batch: -2 * batch.advantages * batch.logprobs}
    experiences = (ours := plain.policy(model_folder, train=train)).sample("hello", n=2)
    ours.forward_backward(experiences, [1, -1])
    expected = by_the_paper("distill", [plain.logprobs(start, each) for each in experiences], [2, -2])
    assert_equal_gradients(gradient(ours), gradient_of(start, expected))


@pytest.mark.parametrize("offload", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_steps_are_those_of_adamw_with_clipping(model_folder, tmp_path, offload):
    train = {"learning_rate": 1e-3, "adam_beta2": 0.9, "max_grad_norm": 0.5, "offload": offload}
    ours, theirs = plain.policy(model_folder, train=train), plain.module(model_folder)
    adam = torch.optim.AdamW(theirs.parameters(), betas=(0.9, 0.9), weight_decay=0)
    batch = [ours.demonstration("hello", reply) for reply in ("high tide", "low")]
    for given, rate in ((None, 1e-3), (3e-3, 3e-3), (None, 1e-3)):
        for each in batch:
            ours.forward_backward([each], loss="sft")
        gradient_of(theirs, -torch.cat([plain.logprobs(theirs, each) for each in batch]).mean())
        adam.param_groups[0]["lr"], norm = rate, torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5).item()
        adam.step()
        expected = {"grad_norm": norm, "learning_rate": rate, "nonfinite_gradient": 0}
        assert norm > 0.5 and ours.optim_step(given) == pytest.approx(expected, rel=1e-3)
    plain.assert_logprobs(ours.logprobs(batch), theirs, batch, atol=1e-3)


def test_a_gradient_that_is_not_finite_is_skipped_reported_and_cleared(unchanged, start, rollouts):
    unchanged.forward_backward(rollouts, loss=lambda _, found: found[0].sum() * math.nan)
    with pytest.warns(UserWarning, match="is not finite, so the weights are as they were"):
        assert unchanged.optim_step(1.0)["nonfinite_gradient"] == 1
    plain.assert_logprobs(unchanged.logprobs(rollouts), start, rollouts)
    unchanged.forward_backward(rollouts, loss="sft")
    assert math.isfinite(unchanged.optim_step(0)["grad_norm"])


def test_advantages_of_0_cost_no_pass_and_move_nothing(unchanged, start, rollouts):
    metrics = unchanged.forward_backward(rollouts, [0] * 6)
    assert (metrics["loss"], metrics["computed_tokens"], unchanged.optim_step(1.0)["grad_norm"]) == (0, 0, 0)
    plain.assert_logprobs(unchanged.logprobs(rollouts), start, rollouts)
