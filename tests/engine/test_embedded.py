import pytest
import torch

from tests import tiny
from tests.tiny import engine, generate, request
from tidemill.core.errors import InputError, RunError, TaskDropped
from tidemill.model.language_model import LanguageModel

COMMON = [5, 9, 14, 3, 22, 7, 31, 8]
PROMPTS = [[*COMMON, 11, 12], [*COMMON, 40], COMMON[:3], [17], [*COMMON, 11, 12]]


def assert_exact(answer, reference):
    expected = tiny.plain_logprobs(reference, answer.tokens, answer.sampling.temperature or 1)
    assert answer.logprobs == pytest.approx(expected[answer.prompt_length - 1 :].tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", [*tiny.FAST, *tiny.PLAIN])
def test_greedy_output_equals_that_of_generate(kind, device):
    reference, model = tiny.module(kind), LanguageModel(tiny.module(kind).to(device))
    assert (model.plain_reason is None) == (kind in tiny.FAST), model.plain_reason

    requests = [request(prompt, temperature=0, max_new_tokens=12) for prompt in PROMPTS]
    for prompt, answer in zip(PROMPTS, generate(engine(model, tiny.Letters([tiny.END])), requests), strict=True):
        assert answer.tokens == reference.generate(torch.tensor([prompt]), max_new_tokens=12)[0].tolist()
        assert_exact(answer, reference)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_prompts_longer_than_a_tile_and_a_pass_are_exact(kind):
    prompt = torch.randint(61, (700,), generator=torch.Generator().manual_seed(0)).tolist()
    serving = engine(LanguageModel(tiny.module(kind)), max_step_tokens=300)
    for answer in generate(serving, [request(prompt), request(prompt[:500]), request(prompt[::-1])]):
        assert_exact(answer, tiny.module(kind))


def test_logprobs_are_after_temperature_and_before_top_p_and_top_k():
    requests = [request(COMMON, temperature=0.6, top_p=0.9, top_k=5, seed=seed) for seed in range(4)]
    for answer in generate(engine(), requests):
        assert_exact(answer, tiny.module())


def test_every_distinct_prefix_is_computed_once():
    serving = engine()
    answers = generate(serving, [request(prompt, seed=seed) for prompt in PROMPTS for seed in range(4)])
    prefixes = {tuple(answer.tokens[:end]) for answer in answers for end in range(1, len(answer.tokens))}
    assert serving.computed_tokens == len(prefixes)


def test_a_later_request_reuses_the_cache_of_a_finished_one():
    serving = engine()
    generate(serving, [request(COMMON, max_new_tokens=1)])
    generate(serving, [request([*COMMON, 4], max_new_tokens=1), request(COMMON[:5], max_new_tokens=1)])
    assert serving.computed_tokens == len(COMMON) + 1


def test_an_answer_depends_on_its_seed_and_not_on_the_batch_or_the_limits():
    def requests():
        return [request(prompt, seed=seed) for prompt in PROMPTS for seed in range(3)]

    alone, reference = [generate(engine(), [each])[0] for each in requests()], tiny.module()
    assert len({tuple(each.completion) for each in alone[:3]}) == 3
    for options in [{}, {"cache_tokens": 18}, {"max_sequences": 2}, {"max_step_tokens": 3}]:
        together = generate(engine(**options), requests())
        assert [each.tokens for each in together] == [each.tokens for each in alone], options
        for answer in together:
            assert_exact(answer, reference)


def test_requests_join_and_leave_a_running_batch():
    serving, long, short = engine(), request(COMMON, max_new_tokens=10), request([4, 5], max_new_tokens=2)
    serving.add(long)
    serving.step()
    serving.add(short)
    assert [serving.step(), serving.step()] == [[], [short]]
    before = serving.computed_tokens
    serving.step()
    assert serving.computed_tokens == before + 1
    assert len(long.completion) == 4


def test_a_cancelled_request_stops_and_frees_its_slots():
    serving, first, second = engine(cache_tokens=16), request(COMMON), request(COMMON[::-1])
    serving.add(first)
    serving.add(second)
    serving.step()
    serving.cancel(first)
    generate(serving, [])
    assert (first.finish_reason, len(first.completion)) == ("cancelled", 1)
    assert (second.finish_reason, len(second.completion)) == ("length", 8)


def test_either_of_two_end_ids_finishes_an_answer_even_at_the_limit():
    (free,) = generate(engine(), [request(COMMON, max_new_tokens=3)])
    serving = engine(vocabulary=tiny.Letters(end_ids=[60, free.completion[2]]))
    (answer,) = generate(serving, [request(COMMON, max_new_tokens=3)])
    assert (free.finish_reason, answer.finish_reason) == ("length", "end")
    assert answer.completion == free.completion
    assert len(answer.logprobs) == 3


def test_a_stop_string_may_span_tokens_but_not_begin_in_the_prompt():
    (free,) = generate(engine(), [request(COMMON)])
    decode = tiny.Letters().decode
    stop = (decode(free.tokens[len(COMMON) - 1 :][:2]), decode(free.completion[2:5]))
    (answer,) = generate(engine(), [request(COMMON, stop=stop)])
    assert (answer.finish_reason, answer.completion) == ("stop", free.completion[:5])


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_no_cache_outlives_its_weights(kind):
    model, reference = LanguageModel(tiny.module(kind)), tiny.module(kind)
    serving, unfinished = engine(model), request(COMMON, seed=1)
    generate(serving, [request(COMMON)])
    serving.add(unfinished)
    serving.step()

    with torch.no_grad():
        for parameter in [*model.module.parameters(), *reference.parameters()]:
            parameter.mul_(1.3)
    serving.publish(1)
    (warm,) = generate(serving, [request(COMMON)])

    (cold,) = generate(engine(model), [request(COMMON)])
    assert (warm.tokens, warm.logprobs) == (cold.tokens, pytest.approx(cold.logprobs, abs=1e-4))
    assert unfinished.versions == [0] + [1] * 7
    expected = tiny.plain_logprobs(reference, unfinished.tokens)[len(COMMON) :]
    assert unfinished.logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-4)


def test_an_answer_ends_with_the_context_and_a_prompt_is_never_cut():
    serving = engine(vocabulary=tiny.Letters(context_length=10))
    (answer,) = generate(serving, [request(COMMON)])
    assert (answer.finish_reason, len(answer.tokens)) == ("length", 10)
    with pytest.raises(TaskDropped, match="10 tokens"):
        serving.add(request(answer.tokens))


@pytest.mark.parametrize(("prompt", "message"), [([], "at least one"), ([61], "0 to 60"), (COMMON, "cache_tokens")])
def test_a_request_that_could_never_run_is_refused(prompt, message):
    serving = engine(cache_tokens=10)
    with pytest.raises(InputError, match=message):
        serving.add(request(prompt))
    assert not serving.busy


def test_logits_that_are_not_finite_are_an_error_and_not_a_token():
    model = LanguageModel(tiny.module())
    model.module.lm_head.weight.data[3] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        generate(engine(model), [request(COMMON)])


def test_bfloat16_stays_near_float32(device):
    model = LanguageModel(tiny.module().to(device), torch.bfloat16)
    (answer,) = generate(engine(model), [request(COMMON)])
    expected = tiny.plain_logprobs(tiny.module(), answer.tokens)[len(COMMON) - 1 :]
    assert answer.logprobs == pytest.approx(expected.tolist(), abs=0.15)
