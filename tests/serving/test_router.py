from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tidemill.serving.router import Pool, choose

NAMES = [f"engine-{number}" for number in range(4)]
PREFIXES = [str(number).encode() for number in range(400)]


def pool():
    made = Pool()
    made.replace(dict.fromkeys(NAMES))
    return made


def test_prefixes_spread_over_idle_engines_and_stay_when_another_leaves():
    homes = {prefix: choose(prefix, dict.fromkeys(NAMES, 0)) for prefix in PREFIXES}
    assert min(Counter(homes.values()).values()) > 75
    moved = {home for prefix, home in homes.items() if choose(prefix, dict.fromkeys(NAMES[1:], 0)) != home}
    assert moved == {NAMES[0]}


@given(st.lists(st.tuples(st.sampled_from(PREFIXES[:3]), st.integers(1, 8)), max_size=200))
def test_a_popular_prefix_overloads_no_engine(requests):
    engines, loads = pool(), dict.fromkeys(NAMES, 0)
    for prefix, answers in requests:
        loads[engines.take(prefix, answers, None, []).name] += answers
    assert max(loads.values()) <= 1.25 * min(loads.values()) + 4 + 8


def test_a_later_turn_goes_where_the_first_did_unless_that_is_overloaded_or_dead():
    engines = pool()
    assert [engines.take(b"", 3, home, []).name for home in NAMES] == NAMES
    engines.take(b"", 8, NAMES[0], [])
    assert engines.take(b"", 1, NAMES[0], []).name != NAMES[0]
    engines.give_back(NAMES[0], 11, has_died=False)
    assert engines.take(b"", 1, NAMES[0], []).name == NAMES[0]
    for name in NAMES:
        engines.give_back(name, 0, has_died=True)
    assert engines.take(b"", 1, None, []) is None
    change = engines.change
    engines.replace({"new": None})
    assert change.done() and engines.take(b"", 1, NAMES[0], []).name == "new"
