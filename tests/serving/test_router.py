from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tidemill.serving.router import FailoverRouter, PrefixRouter, choose

NAMES = [f"engine-{number}" for number in range(4)]
PREFIXES = [str(number).encode() for number in range(400)]


def router():
    made = PrefixRouter()
    made.replace(dict.fromkeys(NAMES))
    return made


def test_prefixes_spread_over_idle_engines_and_stay_when_another_leaves():
    homes = {prefix: choose(prefix, dict.fromkeys(NAMES, 0)) for prefix in PREFIXES}
    assert min(Counter(homes.values()).values()) > 75
    moved = {home for prefix, home in homes.items() if choose(prefix, dict.fromkeys(NAMES[1:], 0)) != home}
    assert moved == {NAMES[0]}


@given(st.lists(st.tuples(st.sampled_from(PREFIXES[:3]), st.integers(1, 8)), max_size=200))
def test_a_popular_prefix_overloads_no_engine(requests):
    engines, loads = router(), dict.fromkeys(NAMES, 0)
    for prefix, answers in requests:
        loads[engines.acquire(prefix, answers, None, []).name] += answers
    assert max(loads.values()) <= 1.25 * min(loads.values()) + 4 + 8


def test_a_later_turn_goes_where_the_first_did_unless_that_is_overloaded_or_dead():
    engines = router()
    assert [engines.acquire(b"", 3, home, []).name for home in NAMES] == NAMES
    engines.acquire(b"", 8, NAMES[0], [])
    assert engines.acquire(b"", 1, NAMES[0], []).name != NAMES[0]
    engines.release(NAMES[0], 11, has_died=False)
    assert engines.acquire(b"", 1, NAMES[0], []).name == NAMES[0]
    for name in NAMES:
        engines.release(name, 0, has_died=True)
    assert engines.acquire(b"", 1, None, []) is None
    change = engines.change
    engines.replace({"new": None})
    assert change.done() and engines.acquire(b"", 1, NAMES[0], []).name == "new"


def test_runners_that_share_a_fixed_replica_fall_back_on_different_ones():
    routers = [FailoverRouter("abc", runner) for runner in (0, 3)]
    own = [each.acquire(b"", 1, None, []) for each in routers]
    assert [choice.actor for choice in own] == ["a", "a"]
    for each, choice in zip(routers, own, strict=True):
        each.release(choice.name, 1, has_died=True)
    assert [each.acquire(b"", 1, None, []).actor for each in routers] == ["b", "c"]
