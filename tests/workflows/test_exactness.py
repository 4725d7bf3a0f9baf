"""From episodes on a real engine, through the store's rows, to the trainer: what is trained, and what it costs."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.run.batches.groups import scored
from tests.workflows.local import embedded, play
from tidemill import EID, Experience
from tidemill.rollout.runner.rows import to_columns
from tidemill.run.actors.collate import collate
from tidemill.run.config import RunConfig, TrainConfig
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.trainer import Trainer
from tidemill.trainer.updates import plan_updates

# As reasoning models' do, it shows only the end of each earlier reply.
REWRITING = tiny.CHAT_TEMPLATE.replace(
    "message.content", "message.content[-2:] if message.role == 'assistant' else message.content"
)


class Echo:
    def reset(self, row):
        return "Say something."

    def step(self, action):
        return f"You wrote {len(action)} characters, hello.", len(action), False


def samples_from(turns):
    """By the way of a training step. Every rollout has an advantage."""
    columns = to_columns(turns)
    rows = [dict(zip(columns, values, strict=True)) | {"reward": 1.0} for values in zip(*columns.values(), strict=True)]
    train = TrainConfig(advantage=lambda rewards: rewards)
    rollouts = scored(rows, RunConfig(model=None, data=None, train=train))
    order = [row for each in rollouts for row in each.rows.rows]
    samples, _ = collate(rollouts, {name: [values[row] for row in order] for name, values in columns.items()})
    return [replace(each, rollout=rows[rollouts[each.rollout].rows.rows[0]]["run"]) for each in samples]


async def assert_exact(folder, rollouts, max_turns, **trainer):
    model = await embedded(folder)
    turns = await play(model, environment=Echo, rollouts=rollouts, max_turns=max_turns, tokens=6)
    samples = samples_from(turns)
    trained = [token for sample in samples for token in sample.tokens[sample.positions].tolist()]
    assert trained == [token for turn in turns for token in turn.tokens[turn.prompt_length :].tolist()]
    report = Trainer(model._model, TrainerConfig(**trainer)).backward(
        samples, *plan_updates(samples, TrainerConfig(), 1)
    )
    assert report["logprob_gap"] < 1e-3 and report["tokens"] == len(trained)
    return samples, report["computed_tokens"], await model.get_computed_tokens()


async def test_twenty_turns_cost_the_episode_s_tokens_once(folder):
    (sample,), by_trainer, by_engine = await assert_exact(folder, 1, 20, micro_batch_tokens=64)
    assert max(by_trainer, by_engine) <= len(sample.tokens) > 1000


async def test_a_template_that_rewrites_earlier_turns_starts_new_sequences(tmp_path):
    samples, _, _ = await assert_exact(tiny.save(tmp_path, chat_template=REWRITING), 2, 4)
    assert len(samples) > 4


@pytest.mark.slow
async def test_a_real_model_s_turns_join_on_its_own_template(real_model):
    samples, _, _ = await assert_exact(real_model, 2, 3)
    assert len(samples) == 2


@given(st.lists(st.tuples(st.integers(-1, 5), st.integers(0, 2), st.integers(0, 2), st.integers(0, 1)), min_size=1))
def test_however_turns_branch_each_sampled_token_is_trained_once_in_its_own_context(script):
    turns, expected = [], []
    for step, (parent, observed, sampled, run) in enumerate(script):
        prompt = (turns[parent].tokens.tolist() if 0 <= parent < step else [9]) + [8] * observed
        tokens, logprobs = prompt + [step % 3] * sampled, [-step - place / 4 for place in range(sampled)]
        made = {"tokens": torch.tensor(tokens), "logprobs": torch.tensor(logprobs), "eid": EID(run=run, step=step)}
        turns.append(Experience(prompt_length=len(prompt), **made))
        expected += [(run, tokens[: len(prompt) + place + 1], each) for place, each in enumerate(logprobs)]
    found = [
        (sample.rollout, sample.tokens[: position + 1].tolist(), pytest.approx(logprob))
        for sample in samples_from(turns)
        for position, logprob in zip(sample.positions, sample.sampling_logprobs, strict=True)
    ]
    assert sorted(expected, key=lambda each: each[2]) == sorted(found, key=lambda each: each[2].expected)
