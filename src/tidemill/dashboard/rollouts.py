"""Finding groups among a run's rollouts. There is no index: a search goes through the steps' files, newest first.

A search returns when it has a page of groups or its time is up, with a cursor to continue from. So every response is
quick and holds only one step in memory, however long the run.
"""

import contextlib
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from tidemill.core.numbers import mean
from tidemill.dashboard.ledger import Failure
from tidemill.dashboard.tables import DAMAGE, REWARD_COLUMNS, read_turns, rewards_by_task
from tidemill.dashboard.transcripts import Group, Rollout, group_of, unrecorded_group
from tidemill.run.folder.run_folder import RunFolder

PAGE_GROUPS = 10
_PAGE_BYTES = 2**21
_PAGE_S = 0.3
# The columns that each part of a transcript is made of, and what it is read from where those were not recorded.
_SOURCES = {
    "answers": ["content", "tool_calls"],
    "thinking": ["reasoning_content"],
    "prompts": ["messages"],
    "observations": ["messages", "final_observation"],
    "details": ["info", "error"],
}
_RAW_SOURCES = _SOURCES | {"answers": ["response"], "prompts": ["prompt", "messages"]}
_STAND_INS = {"content": "response", "reasoning_content": "response", "messages": "prompt"}
_SIEVE_WORDS = 3

Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class Query(msgspec.Struct, frozen=True):
    """A group matches if one of its rollouts meets all of these."""

    split: Literal["train", "eval", "sampled"] = "train"
    step: Count | None = None
    source: str | None = None
    row: Count | None = None
    search: Annotated[str, msgspec.Meta(max_length=1000)] = ""
    within: Literal["", "answers", "thinking", "prompts", "observations"] = ""
    min_reward: float | None = None
    max_reward: float | None = None
    only: Literal["", "spread", "no_spread", "cut_off", "error", "tool_call"] = ""
    raw: bool = False
    """Whether to show and search the text as the model saw it."""
    oldest_first: bool = False
    at_step: Count | None = None
    """With `at_group`, the cursor from which the search continues."""
    at_group: Count = 0


def find_groups(
    folder: RunFolder, query: Query, steps: Sequence[int], failures: Mapping[int, Sequence[Failure]]
) -> dict[str, Any]:
    """One page of the groups that match. `steps` are those to search, in ascending order.

    `failures` has, by step, what the ledger says of the task that the query names, if it names one.
    """
    deadline, size = time.monotonic() + _PAGE_S, 0
    page: dict[str, Any] = {"groups": [], "unreadable": [], "next": None}

    def is_full(deadline: float) -> bool:
        return size > _PAGE_BYTES or len(page["groups"]) == PAGE_GROUPS or time.monotonic() > deadline

    for number, step in enumerate(_from_cursor(query, steps)):
        if number and is_full(deadline):
            return page | {"next": {"at_step": step, "at_group": 0}}
        path, first = folder.rollouts(step, query.split), query.at_group if step == query.at_step else 0
        try:
            candidates = _StepCandidates(path, query, failures.get(step, ()))
            step_deadline = time.monotonic() + _PAGE_S  # or a large file would be read again for each of its groups
            for index, task in enumerate(candidates.tasks[first:], first):
                if index > first and is_full(step_deadline):
                    return page | {"next": {"at_step": step, "at_group": index}}
                if group := candidates.group(task):
                    page["groups"].append(msgspec.to_builtins(group))
                    size += sum(len(text) for rollout in group.runs for _, text in rollout.texts())
                    size += sum(len(message.content) for message in group.prompt)
        except DAMAGE:
            page["unreadable"].append(path.name)
    return page


def task_rewards(folder: RunFolder, query: Query, steps: Sequence[int]) -> dict[str, Any]:
    """One page of a task's mean reward at each step, which takes only a few small columns."""
    deadline = time.monotonic() + _PAGE_S
    page: dict[str, Any] = {"steps": [], "values": [], "next": None}
    for number, step in enumerate(each for each in steps if each >= (query.at_step or 0)):
        if number and time.monotonic() > deadline:
            return page | {"next": {"at_step": step}}
        with contextlib.suppress(*DAMAGE):  # the list of groups names such a file
            turns = read_turns(folder.rollouts(step, query.split), [*REWARD_COLUMNS, "source", "row"])
            turns = turns.filter(pc.and_(pc.equal(turns["row"], query.row), pc.equal(turns["source"], query.source)))
            if rewards := [reward for its in rewards_by_task(turns).values() for reward in its]:
                page["steps"].append(step)
                page["values"].append(mean(rewards))
    return page


class _StepCandidates:
    """The tasks of a step that may match, by a few of its columns. The others are read only if there is such a task."""

    def __init__(self, path: Path, query: Query, failures: Sequence[Failure]) -> None:
        self._query, self._failures = query, {each.task: each for each in failures}
        self._rollouts: dict[str, set[int]] = {}
        recorded: list[str] = []
        with contextlib.suppress(FileNotFoundError):  # a resume has rolled it back, or it is yet to be written
            turns = read_turns(path, _columns(query))
            recorded = turns["task"].to_pylist() if failures else []
            for task, run in _candidate_rollouts(turns, query):
                self._rollouts.setdefault(task, set()).add(run)
            self._turns: Any = read_turns(path) if self._rollouts else None
        needs_rollouts = query.search or _has_reward_filter(query) or query.only not in ("", "error")
        self.tasks = [*self._rollouts, *(task for task in self._failures if not (needs_rollouts or task in recorded))]

    def group(self, task: str) -> Group | None:
        """None if it does not match after all."""
        if task not in self._rollouts:
            return unrecorded_group(self._failures[task])
        group = group_of(self._turns.filter(pc.equal(self._turns["task"], task)).to_pylist(), self._query.raw)
        if not any(_has_text(each, self._query) for each in group.runs if each.run in self._rollouts[task]):
            return None
        if (failure := self._failures.get(task)) and not group.outcome:
            group.outcome, group.error = failure.outcome, failure.error
        group.share()
        return group


def _from_cursor(query: Query, steps: Sequence[int]) -> Iterator[int]:
    for step in steps if query.oldest_first else reversed(steps):
        is_ahead = query.at_step is None or (step >= query.at_step if query.oldest_first else step <= query.at_step)
        if is_ahead and query.step in (None, step):
            yield step


def _has_reward_filter(query: Query) -> bool:
    return query.min_reward is not None or query.max_reward is not None


def _searched(query: Query) -> set[str]:
    sources = _RAW_SOURCES if query.raw else _SOURCES
    return {each for part, its in sources.items() if query.search and query.within in ("", part) for each in its}


def _columns(query: Query) -> list[str]:
    needed = {
        "source": query.source is not None,
        "row": query.row is not None,
        "response": query.only == "tool_call",
        "tool_calls": query.only == "tool_call",
        "reward": _has_reward_filter(query) or "spread" in query.only,
        "finish_reason": query.only == "cut_off",
        "error": query.only == "error",
        "turn": "spread" in query.only,
    }
    searched = (each for name in _searched(query) for each in (name, _STAND_INS.get(name, name)))
    return ["task", "run", *searched, *(name for name, is_needed in needed.items() if is_needed)]


def _candidate_rollouts(turns: Any, query: Query) -> list[tuple[str, int]]:
    """The task and the index of each rollout in which some turn meets each condition, in the file's order."""

    def where(condition: Any) -> dict[tuple[str, int], None]:
        found = turns.select(["task", "run"]).filter(condition).to_pydict()
        return dict.fromkeys(zip(found["task"], found["run"], strict=True))

    first, *others = map(where, list(_conditions(turns, query)) or [pc.is_valid(turns["task"])])
    return [rollout for rollout in first if all(rollout in each for each in others)]


def _conditions(turns: Any, query: Query) -> Iterator[Any]:
    if query.source is not None:
        yield pc.equal(turns["source"], query.source)
    if query.row is not None:
        yield pc.equal(turns["row"], query.row)
    if _has_reward_filter(query):
        bounds = ((pc.greater_equal, query.min_reward), (pc.less_equal, query.max_reward))
        yield reduce(pc.and_, (compare(turns["reward"], bound) for compare, bound in bounds if bound is not None))
    if query.search:
        yield _may_have_text(turns, query)
    match query.only:
        case "cut_off":
            yield pc.equal(turns["finish_reason"], "length")
        case "error":
            yield pc.not_equal(turns["error"], "")
        case "tool_call":
            in_text = pc.match_substring(turns["response"], "<tool_call>")  # for rows without the parts
            yield pc.coalesce(pc.not_equal(turns["tool_calls"], ""), in_text)
        case "spread" | "no_spread":
            has_spread = {task: len(set(rewards)) > 1 for task, rewards in rewards_by_task(turns).items()}
            wanted = [task for task, has in has_spread.items() if has == (query.only == "spread")]
            yield pc.is_in(turns["task"], pa.array(wanted, pa.string()))


def _may_have_text(turns: Any, query: Query) -> Any:
    """A quick sieve for `_has_text`. It looks for single words, since JSON spells what is between them otherwise."""
    words = sorted(re.findall(r"\w+", query.search), key=len)[-_SIEVE_WORDS:] or [""]
    names = _searched(query)
    lacking = {name for name in names if turns[name].null_count}
    if "messages" in names and pc.min(pc.binary_length(turns["messages"])).as_py() == 0:  # a plain-text prompt
        lacking.add("messages")
    found = (
        reduce(pc.and_, (pc.match_substring(turns[name], word, ignore_case=True) for word in words))
        for name in names | {_STAND_INS.get(name, name) for name in lacking}
    )
    return reduce(pc.or_kleene, found)


def _has_text(rollout: Rollout, query: Query) -> bool:
    search = query.search.lower()
    return not search or any(search in text.lower() for part, text in rollout.texts() if query.within in ("", part))
