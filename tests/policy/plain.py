"""Policies on tiny models, and the plain transformers computations that they are compared with."""

import torch
from transformers import AutoModelForCausalLM

import tidemill


def policy(folder, **options):
    return tidemill.Policy(folder, **{"device": "cpu", "rollout": {"max_new_tokens": 6}} | options)


def module(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def logprobs(model, rollout):
    """Of a rollout's trained tokens, a turn at a time, and with a gradient."""
    parts = []
    for turn in rollout if isinstance(rollout, list) else [rollout]:
        ids = torch.as_tensor(turn.tokens).long()
        logits = model(ids[None], use_cache=False).logits[0, :-1] / turn.temperature
        values = logits.log_softmax(-1).gather(1, ids[1:, None])[turn.prompt_length - 1 :, 0]
        parts.append(values if turn.action_mask is None else values[turn.action_mask])
    return torch.cat(parts)


def assert_logprobs(found, model, rollouts, atol=1e-4):
    for values, rollout in zip(found, rollouts, strict=True):
        torch.testing.assert_close(values, logprobs(model, rollout).detach(), atol=atol, rtol=0)


def gradient(ours):
    """What `optim_step` would clip and apply, by name. It takes that step, at a rate of 0."""
    optimizer, found = ours._model._trainer.optimizer, {}

    def step(rate):
        found.update({name: each.grad.clone() for name, each in optimizer.weights.items() if each.grad is not None})
        return type(optimizer).step(optimizer, rate)

    optimizer.step = step
    ours.optim_step(0)
    del optimizer.step
    return found


def gradient_of(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_equal_gradients(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    ours, theirs = (torch.cat([each[name].flatten() for name in expected]) for each in (found, expected))
    assert theirs.norm() > 0 and (ours - theirs).norm() <= tolerance * theirs.norm()


def dpo(found, reference, beta=0.5):
    """Each chosen answer comes before its rejected one."""
    ratios = torch.stack([new.sum() - old.sum() for new, old in zip(found, reference, strict=True)])
    return -torch.nn.functional.logsigmoid(beta * (ratios[0::2] - ratios[1::2])).mean()


def train(ours, steps=2, rate=1e-2):
    """Move the weights. Returns the experiences that were learnt."""
    experiences = [ours.demonstration("hello", reply) for reply in ("high tide", "low")]
    for _ in range(steps):
        ours.forward_backward(experiences, loss="sft")
        ours.optim_step(rate)
    return experiences


def user(text):
    return {"role": "user", "content": text}
