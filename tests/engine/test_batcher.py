from hypothesis import given
from hypothesis import strategies as st

from tests.tiny import request
from tidemill.engine.batcher import Batcher

TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=6)
EVENTS = st.one_of(st.tuples(TOKENS, TOKENS), st.just("step"), st.just("step"), st.just("clear"), st.integers(0, 9))


@given(st.integers(11, 30), st.integers(1, 6), st.integers(1, 12), st.integers(1, 4), st.lists(EVENTS, max_size=60))
def test_every_request_finishes_on_slots_that_hold_its_own_prefixes(capacity, max_sequences, max_tokens, burst, events):
    batcher = Batcher(capacity, max_sequences, max_tokens)
    held, answers = {}, {}  # the prefix that each slot was computed for; what each request has yet to sample

    def step():
        batch = batcher.schedule()
        assert len(batch.tokens) <= max_tokens and len(batch.ready) <= max_sequences
        assert batch.tokens or batch.ready or not answers
        tokens, computed = iter(batch.tokens), []
        for span in batch.spans:
            for position in range(len(span.path) - span.new, len(span.path)):
                assert 0 <= span.path[position] < capacity
                held[span.path[position]] = (*(held[span.path[position - 1]] if position else ()), next(tokens))
                computed.append(held[span.path[position]])
        assert len(set(computed)) == len(computed)
        reservation = batcher.reserve(batch, burst)
        count = len(reservation.slots[batch.ready[0]]) if reservation else 1
        sampled = {each: (answers[each] + [0] * count)[:count] for each in batch.ready}
        if reservation:
            held[reservation.padding_slot] = None
            for each, slots in reservation.slots.items():
                held.update({slot: (*each.tokens, *sampled[each][: i + 1]) for i, slot in enumerate(slots)})
            batcher.commit(reservation, list(sampled.values()))
        for each in batch.ready:
            each.tokens += sampled[each]
            cached = range(len(each.tokens) - (not reservation))
            assert [held[slot] for slot in each.path] == [tuple(each.tokens[: i + 1]) for i in cached]
            del answers[each][:count]
            if not answers[each]:
                remove(each)

    def remove(each):
        del answers[each]
        batcher.remove(each)

    def drain():
        for _ in range(12 * len(answers)):
            step()
        assert not answers

    for event in events:
        if event == "step":
            step()
        elif event == "clear":
            batcher.clear_cache()
            held.clear()
        elif isinstance(event, tuple):
            answers[new := request(event[0])] = list(event[1])
            batcher.add(new)
        elif answers:
            remove(list(answers)[event % len(answers)])
    drain()

    # No slot has leaked: a request that needs the whole cache still runs.
    answers[whole := request([7] * capacity)] = [0]
    batcher.add(whole)
    for _ in range(capacity):
        step()
    assert not answers
