"""The data that the page gets from run folders."""

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dashboard import folders
from tests.dashboard.folders import turn
from tidemill.dashboard import journals, rollouts
from tidemill.dashboard.rollouts import Query
from tidemill.dashboard.runs import Run, Runs
from tidemill.run.folder.durable import Journal


def every_group(run, **filters):
    found, cursor = [], {}
    while cursor is not None:
        page = run.groups(Query(**filters, **cursor))
        found, cursor = found + [(group["step"], group["row"]) for group in page["groups"]], page["next"]
    return found


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = folders.make(tmp_path_factory.mktemp("run"), steps=4)
    special = [
        turn(5, 0, 0, response="<tool_call>{}</tool_call>", reward=None),
        turn(5, 0, 0, turn=1, reward=1.0),
        turn(5, 0, 1, reward=1.0),
        turn(5, 1, 0, finish_reason="length", response="100% sure (a+b)"),
        turn(5, 1, 1, error="Boom", response="<think><tool_call>", tool_calls=""),
    ]
    folders.add_step(folder, 5, special)
    return Run(folder.path)


@pytest.mark.parametrize("seconds", [60, 0])
def test_pages_have_each_group_once_however_soon_their_time_is_up(run, monkeypatch, seconds):
    monkeypatch.setattr(rollouts, "_PAGE_S", seconds)
    by_step = [[(step, row) for row in range(6 if step < 5 else 2)] for step in range(1, 6)]
    assert every_group(run, oldest_first=True) == [each for step in by_step for each in step]
    assert every_group(run) == [each for step in by_step[::-1] for each in step]


@pytest.mark.parametrize(
    ("filters", "groups"),
    [
        ({"search": "ANSWER 2.3."}, [(2, 3)]),
        ({"search": "% sure (a+"}, [(5, 1)]),
        ({"search": "question 5", "step": 3}, [(3, 5)]),
        ({"row": 1, "source": ""}, [(5, 1), (4, 1), (3, 1), (2, 1), (1, 1)]),
        ({"only": "no_spread"}, [(5, 0), (4, 0), (3, 0), (2, 0), (1, 0)]),
        ({"only": "spread", "step": 5}, [(5, 1)]),
        ({"only": "cut_off"}, [(5, 1)]),
        ({"only": "error"}, [(5, 1)]),
        ({"only": "tool_call"}, [(5, 0)]),
        ({"min_reward": 0.45, "max_reward": 0.9}, [(5, 1)]),
        ({"split": "eval"}, []),
    ],
    ids=str,
)
def test_a_filter_finds_just_its_groups(run, filters, groups):
    assert every_group(run, **filters) == groups


def test_calls_are_found_in_any_format_and_in_files_of_the_first_release(tmp_path):
    folder = folders.make(tmp_path, steps=0)
    folders.add_step(folder, 1, [turn(1, 0, 0, response="<tool_call>{}"), turn(1, 1, 0)])
    old = pq.read_table(folder.rollouts(1, "train")).drop_columns(["reasoning_content", "content", "tool_calls"])
    pq.write_table(old, folder.rollouts(1, "train"))
    folders.add_step(folder, 2, [turn(2, 0, 0, tool_calls=""), turn(2, 1, 0, tool_calls='[{"name": "f"}]')])
    assert every_group(Run(tmp_path), only="tool_call") == [(2, 1), (1, 0)]


def test_a_damaged_file_is_named_and_hides_nothing_else(tmp_path):
    folder, other = folders.make(tmp_path / "a", steps=2), folders.make(tmp_path / "b", steps=1)
    folder.rollouts(2, "train").write_text("cut short")
    (other.path / "run.json").write_text("{")
    runs = Runs([tmp_path]).find()
    page = runs["a"].groups(Query())
    assert (page["unreadable"], len(page["groups"])) == (["000002-train.parquet"], 6)
    assert [each.overview()["state"] for each in runs.values()] == ["stopped", "unreadable"]


def test_a_long_curve_is_thinned_to_means():
    metrics = journals.MetricsSummary()
    for step in range(1, 1202):
        metrics.add({"step": step, "x": float(step), "absent": None})
    ((key, curve),) = metrics.curves().items()
    assert (key, curve["steps"][:2], curve["values"][:2], curve["values"][-1]) == ("x", [3, 6], [2, 5], 1201)
    assert len(curve["steps"]) <= journals.MAX_POINTS and curve["total"] == 1201 * 1202 / 2


class Seen(list):
    add = list.append


@given(st.lists(st.tuples(st.sampled_from(["append", "cut", "half a line", "look"]), st.integers(0, 5))))
def test_a_follower_always_has_what_its_journal_has(tmp_path_factory, actions):
    journal = Journal(tmp_path_factory.getbasetemp() / "followed.jsonl")
    follower, sizes = journals.JournalFollower(journal.path, Seen), [0]
    for number, (action, amount) in enumerate([*actions, ("look", 0)]):
        journal.truncate(sizes[-1])
        if action == "append":
            journal.append([{"number": number}] * amount)
            sizes.append(journal.size)
        elif action == "cut":
            del sizes[1 + amount :]
        else:
            with journal.path.open("a") as file:
                file.write('{"number": 1' if action == "half a line" else "")
            assert follower.summary() == journal.read()
