"""The data that the page gets from run folders."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tidemill
from tests.dashboard import folders
from tests.dashboard.folders import said, turn
from tests.waiting import until
from tidemill.dashboard import curves, journals, rollouts
from tidemill.dashboard.rollouts import Query
from tidemill.dashboard.runs import Run, Runs
from tidemill.run.folder.durable import JsonLines

CALL = {"id": "a", "name": "sql", "arguments": {"query": "SELECT\n1"}}


def every_group(run, **filters):
    found, cursor = [], {}
    while cursor is not None:
        page = run.groups(Query(**filters, **cursor))
        found, cursor = found + [(group["step"], group["row"]) for group in page["groups"]], page["next"]
    return found


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    """A page ends early if its time is up, as it may be on a busy machine."""
    monkeypatch.setattr(rollouts, "_PAGE_S", 60)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = folders.make(tmp_path_factory.mktemp("run"), steps=4)
    special = [
        turn(5, 0, 0, content="", reasoning_content="Hm, größer?", tool_calls=[CALL], reward=None),
        turn(5, 0, 0, turn=1, reward=1.0, messages=[said("tool", 'No "such"\ntable')], info={"stage": "late"}),
        turn(5, 0, 1, reward=1.0, final_observation=[said("user", "Goodbye")]),
        turn(5, 1, 0, finish_reason="length", response="100% sure (a+b)"),
        turn(5, 1, 1, messages="", prompt="Once upon", error="Boom", response="<think><tool_call>", tool_calls=""),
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
        ({"search": "im_end"}, []),
        ({"search": "role"}, []),
        ({"search": "arguments"}, []),
        ({"search": "im_end", "raw": True, "step": 5}, [(5, 0), (5, 1)]),
        ({"search": "question", "within": "answers"}, []),
        ({"search": 'sql(query="SELECT\n', "within": "answers"}, [(5, 0)]),
        ({"search": "GRÖßER", "within": "thinking"}, [(5, 0)]),
        ({"search": "größer", "within": "answers"}, []),
        ({"search": '"such"\ntable', "within": "observations"}, [(5, 0)]),
        ({"search": "such", "within": "prompts"}, []),
        ({"search": "goodbye", "within": "observations"}, [(5, 0)]),
        ({"search": 'stage="late"'}, [(5, 0)]),
        ({"search": "once upon", "within": "prompts"}, [(5, 1)]),
        ({"search": "+"}, [(5, 1)]),
        ({"search": "select", "min_reward": 1}, [(5, 0)]),
        ({"search": "sure", "only": "error"}, []),
    ],
    ids=str,
)
def test_a_filter_finds_just_its_groups(run, filters, groups):
    assert every_group(run, **filters) == groups


def test_calls_are_found_in_any_format_and_in_files_of_the_first_release(tmp_path):
    folder = folders.make(tmp_path, steps=0)
    folders.add_step(folder, 1, [turn(1, 0, 0, response="<tool_call>{}"), turn(1, 1, 0)], is_old=True)
    folders.add_step(folder, 2, [turn(2, 0, 0, tool_calls=""), turn(2, 1, 0, tool_calls='[{"name": "f"}]')])
    assert every_group(Run(tmp_path), only="tool_call") == [(2, 1), (1, 0)]


def test_a_search_of_the_first_release_s_files_finds_no_tag_either(tmp_path):
    folder = folders.make(tmp_path, steps=0)
    folders.add_step(folder, 1, [turn(1, 0, 0, response="<think>Maybe</think>No"), turn(1, 1, 0)], is_old=True)
    searches = [("im_end", ""), ("think", ""), ("maybe", "answers"), ("maybe", "thinking"), ("question 1", "prompts")]
    found = [every_group(Run(tmp_path), search=search, within=within) for search, within in searches]
    assert found == [[], [], [], [(1, 0)], [(1, 1)]]


def test_a_task_s_rewards_have_each_step_once_however_soon_their_time_is_up(run, monkeypatch):
    monkeypatch.setattr(rollouts, "_PAGE_S", 0)
    pages, cursor = [], {}
    while cursor is not None:
        pages.append(page := run.task_rewards(Query(source="", row=1, **cursor)))
        cursor = page["next"]
    assert [(page["steps"], page["values"]) for page in pages] == [([step], [step / 20]) for step in range(1, 6)]


def test_a_page_of_long_episodes_is_bounded(tmp_path):
    long = [turn(1, row, 0, response="x" * 2**20) for row in range(5)]
    folders.add_step(folders.make(tmp_path, steps=0), 1, long)
    page = Run(tmp_path).groups(Query())
    assert (len(page["groups"]), page["next"]) == (2, {"at_step": 1, "at_group": 2})


def test_a_damaged_file_is_named_and_hides_nothing_else(tmp_path):
    folder, other = folders.make(tmp_path / "a", steps=2), folders.make(tmp_path / "b", steps=1)
    folder.rollouts(2, "train").write_text("cut short")
    (other.path / "run.json").write_text("{")
    runs = Runs([tmp_path]).find()
    page = runs["a"].groups(Query())
    assert (page["unreadable"], len(page["groups"])) == (["000002-train.parquet"], 6)
    assert [each.overview()["state"] for each in runs.values()] == ["stopped", "unreadable"]


def test_a_failure_is_listed_though_its_error_is_not_valid_unicode(tmp_path):
    entry = {"task": "train/0", "row": 0, "step": 1, "outcome": "failed", "error": "No file caf\udce9"}
    folders.make(tmp_path, steps=0).ledger.append([entry])
    assert [cause["heading"] for cause in Run(tmp_path).failures()] == [entry["error"]]


def test_a_long_curve_keeps_its_dips_at_their_own_steps_and_has_means_for_its_trend():
    metrics, values = curves.MetricsSummary(), {step: float(step) for step in range(1, 5001)} | {700: -1.0}
    for step, value in values.items():
        metrics.add({"step": step, "x": value, "absent": None})
    ((key, curve),) = metrics.curves().items()
    assert key == "x" and len(curve["steps"]) <= curves.MAX_POINTS and {1, 700, 5000} <= {*curve["steps"]}
    assert curve["values"] == [values[step] for step in curve["steps"]] and curve["total"] == sum(values.values())
    assert curve["means"]["steps"][:2] == curve["means"]["values"][:2] == [9, 26]


def test_a_mean_reward_says_how_many_of_its_own_file_s_tasks_it_leaves_out(tmp_path):
    turns = [folders.failed_turn(1, 0, "Boom", source="a"), turn(1, 1, 0, source="a"), turn(1, 2, 0, source="b")]
    metrics = {"rollout/failed_tasks": 1, "mixture/a/reward/mean": 0, "mixture/b/reward/mean": 0}
    folders.add_step(folders.make(tmp_path, steps=0), 1, turns, **metrics)
    assert {key: curve["caveats"] for key, curve in Run(tmp_path).curves().items() if "caveats" in curve} == {
        "reward/mean": {1: "1 of 3 tasks failed"},
        "mixture/a/reward/mean": {1: "1 of 2 tasks failed"},
        "mixture/b/reward/mean": {},
    }


@pytest.mark.slow
def test_a_real_run_is_live_and_has_its_cluster_until_it_is_finished(ray_cluster, tmp_path, model_folder):
    config, run = folders.held_project(tmp_path, model_folder), Run(tmp_path / "run")

    def sampling():
        seen = run.cluster()
        has_runners = any(sheet["title"] == "Runners" for sheet in seen["sheets"])
        return has_runners and any("now sampling" in line for line in seen["headlines"]) and seen

    def look():
        try:
            cluster = until(sampling)
            return run.overview()["state"], cluster
        finally:
            (tmp_path / "hold").unlink()

    with ThreadPoolExecutor() as threads:
        looking = threads.submit(look)
        tidemill.train(config, out=tmp_path / "run")
    state, cluster = looking.result()
    sheets = {sheet["title"]: sheet["rows"] for sheet in cluster["sheets"]}
    assert state == "live" and "0 of 4 steps done, now sampling" in cluster["headlines"]
    assert [(node[1], node[-1]) for node in sheets["Nodes"]] == [("127.0.0.1", "alive")]
    assert (run.overview()["state"], run.cluster()) == ("finished", {"headlines": [], "sheets": []})


class Seen(list):
    add = list.append


@given(st.lists(st.tuples(st.sampled_from(["append", "cut", "half a line", "look"]), st.integers(0, 5))))
def test_a_follower_always_has_what_its_journal_has(tmp_path_factory, actions):
    journal = JsonLines(tmp_path_factory.getbasetemp() / "followed.jsonl")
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
