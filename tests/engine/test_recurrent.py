"""The engine on models with recurrent layers, whose cache has a state for few of its slots."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.engine.test_embedded import COMMON, PROMPTS, assert_exact
from tests.model.recurrent.test_packed import ALL_WAYS, both, fast_model
from tests.tiny import engine, generate, request
from tidemill.engine import kv_cache
from tidemill.engine.batcher import Batcher
from tidemill.engine.cache_size import RESERVED_STATES
from tidemill.model.recurrent.segments import NONE, ZERO_STATE, Segments

KIND = "qwen3_5_text"
SYSTEM = list(range(3, 43))

TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=6)
NEW = st.tuples(st.integers(0, 9), TOKENS, TOKENS)
EVENTS = st.one_of(NEW, NEW, st.just("step"), st.just("step"), st.just("step"), st.just("clear"), st.integers(0, 9))


@settings(max_examples=200)
@given(st.integers(24, 60), st.integers(5, 16), st.integers(1, 20), st.integers(1, 4), st.lists(EVENTS, max_size=50))
def test_every_row_continues_the_state_of_its_own_prefix(capacity, states, max_tokens, burst, events):
    """A state is the tokens that it has taken in. Segments run in order, and so overwrite in place as kernels do."""
    batcher, stored = Batcher(capacity, 6, max_tokens, states), {ZERO_STATE: ()}
    prefixes, answers, earlier = {}, {}, [[]]  # by slot; what each request has yet to sample; what a prompt may extend

    def store(state, tokens):
        assert RESERVED_STATES <= state < states
        stored[state] = tokens

    def compute(batch):
        slots = [slot for span in batch.spans for slot in span.path[span.start :].tolist()]
        assert len(set(slots)) == len(slots) and set(batch.states.targets) <= set(slots)
        ends, before = [], dict(stored)
        for each in Segments(batch.spans, torch.device("cpu"), batch.states.sources, batch.states.targets).all:
            assert each.parent != NONE or stored[each.source] == before[each.source]
            state = stored[each.source] if each.parent == NONE else ends[each.parent]
            for row in range(each.start, each.start + each.length):
                prefixes[slots[row]] = state = (*state, batch.tokens[row])
            ends.append(state)
            if each.target != NONE:
                store(each.target, state)

    def step():
        batch = batcher.schedule()
        assert batch.tokens or batch.ready or not answers
        if batch.tokens:
            compute(batch)
        reservation = batcher.reserve(batch, burst)
        count = len(reservation.slots[batch.ready[0]]) if reservation else 1
        sampled = {each: (answers[each] + [0] * count)[:count] for each in batch.ready}
        if reservation:
            for (each, slots), (source, target) in zip(reservation.slots.items(), reservation.states, strict=True):
                prefixes.update({slot: (*stored[source], *sampled[each][: i + 1]) for i, slot in enumerate(slots)})
                store(target, (*stored[source], *sampled[each]))
            batcher.commit(reservation, list(sampled.values()))
        for each in batch.ready:
            whole = each.tokens + sampled[each]
            assert [prefixes[slot] for slot in each.path] == [tuple(whole[: i + 1]) for i in range(len(each.path))]
            each.tokens += answers[each][:count]
            del answers[each][:count]
            if not answers[each]:
                remove(each)

    def remove(each):
        del answers[each]
        earlier.append(each.tokens[:12])
        batcher.remove(each)

    for event in events:
        if event == "step":
            step()
        elif event == "clear":
            batcher.clear_cache()
        elif isinstance(event, tuple):
            answers[new := request(earlier[-1 - event[0] % len(earlier)] + event[1])] = list(event[2])
            batcher.add(new)
        elif answers:
            remove(list(answers)[event % len(answers)])
    for _ in range(30 * len(answers)):
        step()
    assert not answers
    assert not +batcher._states._pins, "a state has leaked"


@ALL_WAYS
@pytest.mark.parametrize("options", [{"cache_tokens": 30}, {"max_step_tokens": 3}, {"burst_tokens": 3}], ids=str)
def test_answers_are_exact_under_any_limit(options, with_kernels):
    model, reference = both(KIND, with_kernels)
    for answer in generate(engine(model, **options), [request(each, seed=seed) for each in PROMPTS for seed in (0, 1)]):
        assert_exact(answer, reference)


@pytest.mark.parametrize("kind", tiny.RECURRENT)
def test_the_kernels_decode_every_kind_of_layer(kind):
    model, reference = both(kind, True)
    for answer in generate(engine(model), [request(prompt) for prompt in PROMPTS]):
        assert_exact(answer, reference)


@pytest.mark.parametrize("options", [{}, {"max_sequences": 2}, {"max_step_tokens": 7}], ids=str)
def test_a_group_computes_its_prompt_once(options):
    serving = engine(both(KIND, False)[0], **options)
    generate(serving, [request(SYSTEM, seed=seed, max_new_tokens=4) for seed in range(6)])
    assert len(SYSTEM) < serving.computed_tokens <= len(SYSTEM) + 6 * 3


def test_a_common_start_is_computed_twice_at_most():
    (model, reference), costs = both(KIND, False), []
    serving = engine(model)
    for task in range(4):
        before = serving.computed_tokens
        assert_exact(*generate(serving, [request([*SYSTEM, 50 + task], max_new_tokens=1)]), reference)
        costs.append(serving.computed_tokens - before)
    assert costs == [len(SYSTEM) + 1] * 2 + [1] * 2


@pytest.mark.parametrize("burst", [1, 4])
def test_a_later_turn_continues_from_the_state_of_the_one_before(burst):
    model, reference = both(KIND, False)
    serving, episodes = engine(model, burst_tokens=burst), [SYSTEM] * 3
    for turn in range(3):
        requests = [request(tokens, seed=seed, max_new_tokens=9 + seed) for seed, tokens in enumerate(episodes)]
        before = serving.computed_tokens
        for each in requests:
            serving.add(each)
        serving.step()
        # The tool's result, what the state lacked of the answer, and the first burst.
        assert not turn or serving.computed_tokens - before <= 3 * (len(COMMON) + 2 * burst - 1)
        for answer in generate(serving, []) + requests:
            assert_exact(answer, reference)
        episodes = [[*each.tokens, *COMMON] for each in requests]


def test_states_stay_within_their_share_of_the_memory(monkeypatch):
    model, reference = both(KIND, False)
    monkeypatch.setattr(kv_cache, "CACHE_BYTES_ON_CPU", budget := 20 * kv_cache._state_bytes(model))
    serving = engine(model)
    for answer in generate(serving, [request([token, *COMMON]) for token in range(3, 15)]):
        assert_exact(answer, reference)
    assert 0 < sum(each[RESERVED_STATES:].nbytes for each in serving._decoder._cache._recurrent) <= budget / 2


def test_no_state_outlives_its_weights():
    model, changed = fast_model(KIND), tiny.module(KIND, initializer_range=0.3)
    serving, running = engine(model), request(SYSTEM, max_new_tokens=6)
    generate(serving, [request(COMMON)])
    serving.add(running)
    serving.step()
    model.module.load_state_dict(changed.state_dict())
    serving.publish(1)
    assert_exact(*generate(serving, [request(COMMON)]), changed)
    assert running.logprobs[1:] == pytest.approx(tiny.plain_logprobs(changed, running.tokens)[-5:].tolist(), abs=1e-4)


@pytest.mark.parametrize("chunk", [19, 20, 39])
def test_a_common_start_is_computed_twice_wherever_a_chunk_ends(chunk):
    serving = engine(both(KIND, False)[0], max_step_tokens=chunk)
    for task in range(4):
        generate(serving, [request([*SYSTEM, 50 + task, 5], max_new_tokens=1)])
    assert serving.computed_tokens == 2 * len(SYSTEM) + 4 * 2


def test_computing_again_what_a_running_request_holds_takes_no_room():
    serving = engine(both(KIND, False)[0], cache_tokens=len(SYSTEM) + 30)
    serving.add(first := request([*SYSTEM, 50], max_new_tokens=12))
    serving.step()
    serving.add(second := request([*SYSTEM, 51], max_new_tokens=1))
    assert serving.step() == [second] and not first.finish_reason
    assert_exact(second, both(KIND, False)[1])
