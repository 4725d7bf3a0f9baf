from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from tidemill.run.journal import framing

contents = st.binary(max_size=40) | st.just(b"\xffTMJ" * 8)
frames = st.lists(st.tuples(contents, contents), min_size=1, max_size=6)


def written(records):
    """The file, and where each frame ends."""
    each = [b"".join(framing.encode(head, [memoryview(body[:3]), memoryview(body[3:])])) for head, body in records]
    return b"".join(each), list(accumulate(map(len, each)))


def read(data):
    return [(frame.head, frame.body) for _, frame in framing.scan(data)]


@given(frames, st.data())
def test_a_torn_end_loses_only_the_frame_that_it_tears(records, data):
    whole, ends = written(records)
    size = data.draw(st.integers(0, len(whole)))
    assert read(whole[:size]) == [record for record, end in zip(records, ends, strict=True) if end <= size]


@given(frames, st.data())
def test_damage_costs_just_the_frames_that_it_changes(records, data):
    whole, ends = written(records)
    start = data.draw(st.integers(0, len(whole) - 1))
    noise = data.draw(st.binary(min_size=1, max_size=60) | st.just(bytes(60)))[: len(whole) - start]
    damaged = whole[:start] + noise + whole[start + len(noise) :]
    spans = zip(records, [0, *ends], ends, strict=False)
    assert read(damaged) == [record for record, first, end in spans if damaged[first:end] == whole[first:end]]
