import asyncio

import pytest
import ray
import torch
from transformers import AutoModelForCausalLM

from tests import tiny
from tidemill import ModelWrapper, TidemillError
from tidemill.engine.config import EngineConfig
from tidemill.model.config import ModelConfig
from tidemill.serving.actors.embedded_model import EmbeddedModel

ASKED = [{"role": "user", "content": "Hi"}]


class Observed(EmbeddedModel):
    async def until_busy(self, busy):
        while await self._device.call(lambda: self._device.engine.busy) != busy:
            await asyncio.sleep(0.005)

    async def never_end(self):
        self._tokenizer.end_ids, self._tokenizer.context_length = frozenset(), 10**6

    async def fail_once(self):
        def fail(*_):
            hook.remove()
            raise MemoryError("as arranged")

        hook = self._model.module.model.layers[1].register_forward_pre_hook(fail)


@pytest.fixture(scope="module")
def actor(ray_cluster, model_folder):
    made = ray.remote(num_cpus=0)(Observed).remote()
    ray.get(made.load.remote(model_folder, ModelConfig(name="", device="cpu"), EngineConfig()))
    return made


@pytest.fixture(scope="module")
def reference(model_folder):
    return AutoModelForCausalLM.from_pretrained(model_folder)


def wrapper(actor, runs=(0,), seed=3):
    made = ModelWrapper(actor)
    made._begin({"max_new_tokens": 12, "temperature": 0.7}, seed, runs)
    return made


def assert_exact(answer, reference):
    expected = tiny.plain_logprobs(reference, answer.tokens, answer.temperature)[answer.prompt_length - 1 :]
    torch.testing.assert_close(answer.logprobs, expected, atol=1e-4, rtol=0)


async def test_a_second_turn_continues_from_ids_that_its_text_would_not_give(actor, reference):
    model = wrapper(actor)
    (first,) = await model.chat_async(ASKED)
    followed = [*ASKED, {"role": "assistant", "content": first.response_text}, {"role": "user", "content": "And?"}]
    (second,) = await model.chat_async(followed)

    sampled = first.tokens.tolist()
    assert tiny.tokenizer().encode(second.prompt_text)[: len(sampled)] != sampled
    assert second.tokens[: len(sampled)].tolist() == sampled
    assert_exact(second, reference)


def test_splitting_a_task_changes_no_answer(actor):
    whole = wrapper(actor, runs=(0, 1, 2)).chat(ASKED, n=3)
    pieces = [*wrapper(actor, runs=(0, 1)).chat(ASKED, n=2), *wrapper(actor, runs=(2,)).chat(ASKED)]
    assert [each.tokens.tolist() for each in pieces] == [each.tokens.tolist() for each in whole]
    assert len({each.response_text for each in [*whole, *wrapper(actor, seed=4).chat(ASKED)]}) == 4


def test_generate_and_logprobs_match_the_plain_model(actor, reference):
    model = wrapper(actor)
    answers = model.generate(["hello", "a"], n=2)
    assert [(each.prompt_text, each.prompt_length) for each in answers] == [("hello", 1)] * 2 + [("a", 1)] * 2
    assert_exact(answers[0], reference)
    torch.testing.assert_close(model.logprobs(answers[0].tokens, 0.7), answers[0].logprobs, atol=1e-4, rtol=0)
    awaited = asyncio.run(model.logprobs_async(answers[0].tokens, 0.7))
    torch.testing.assert_close(awaited, answers[0].logprobs, atol=1e-4, rtol=0)


async def test_a_failed_pass_fails_its_requests_and_spoils_no_later_one(actor, reference):
    await actor.fail_once.remote()
    with pytest.raises(Exception, match="as arranged"):
        await wrapper(actor).generate_async("something new", n=2)
    assert_exact((await wrapper(actor).generate_async("something new"))[0], reference)


async def test_a_refusal_reaches_the_workflow_as_it_was_raised(actor):
    with pytest.raises(TidemillError, match=r"^the prompt has 200 tokens"):
        await wrapper(actor).generate_async("x" * 200)


async def test_cancelling_a_call_cancels_its_requests_in_the_engine(actor):
    await actor.never_end.remote()
    call = asyncio.create_task(wrapper(actor).chat_async(ASKED, n=2, max_new_tokens=500_000))
    await actor.until_busy.remote(True)
    assert len(await wrapper(actor).chat_async(ASKED)) == 1  # which has joined the batch, and left it again
    assert not call.done()
    call.cancel()
    await asyncio.wait_for(actor.until_busy.remote(False), 30)
