"""Finding groups among a run's rollouts. There is no index: a search goes through the steps' files, newest first.

A search returns when it has a page of groups or its time is up, with a cursor to continue from. So every response is
quick and holds only one step in memory, however long the run.
"""

import time
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Annotated, Any, Literal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tidemill.run.folder.run_folder import RunFolder

PAGE_GROUPS = 10
_PAGE_BYTES = 2**21
_PAGE_S = 0.3
_SHOWN = ("prompt", "response", "reasoning_content", "content", "tool_calls", "continues", "finish_reason")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class Query(msgspec.Struct, frozen=True):
    """A group matches if one of its turns meets all of these."""

    split: Literal["train", "eval", "sampled"] = "train"
    step: Count | None = None
    source: str | None = None
    row: Count | None = None
    search: Annotated[str, msgspec.Meta(max_length=1000)] = ""
    min_reward: float | None = None
    max_reward: float | None = None
    only: Literal["", "spread", "no_spread", "cut_off", "error", "tool_call"] = ""
    oldest_first: bool = False
    at_step: Count | None = None
    """With `at_group`, the cursor from which the search continues."""
    at_group: Count = 0


def find_groups(folder: RunFolder, query: Query, steps: Sequence[int]) -> dict[str, Any]:
    """One page of the groups that match. `steps` are the steps to search, in ascending order."""
    deadline, size = time.monotonic() + _PAGE_S, 0
    page: dict[str, Any] = {"groups": [], "unreadable": [], "next": None}
    for number, step in enumerate(remaining := list(_from_cursor(query, steps))):
        first = query.at_group if step == query.at_step else 0
        try:
            with pq.ParquetFile(folder.rollouts(step, query.split)) as file:
                tasks = _matching_tasks(file.read(_columns(query, file.schema_arrow.names), use_threads=False), query)
                wanted = tasks[first : first + PAGE_GROUPS - len(page["groups"])]
                turns = file.read(None if len(wanted) else ["task"])
            turns = turns.filter(pc.is_in(turns["task"], wanted))
            for index, task in enumerate(wanted, first):
                group_turns = turns.filter(pc.equal(turns["task"], task))
                page["groups"].append(_group(group_turns.to_pylist()))
                size += group_turns.nbytes
                if (size > _PAGE_BYTES or len(page["groups"]) == PAGE_GROUPS) and index + 1 < len(tasks):
                    return page | {"next": {"at_step": step, "at_group": index + 1}}
        except FileNotFoundError:  # a resume has rolled it back, or its step is yet to be written
            pass
        except (pa.ArrowException, OSError, KeyError):
            page["unreadable"].append(folder.rollouts(step, query.split).name)
        is_full = size > _PAGE_BYTES or len(page["groups"]) == PAGE_GROUPS
        if (is_full or time.monotonic() > deadline) and number + 1 < len(remaining):
            return page | {"next": {"at_step": remaining[number + 1], "at_group": 0}}
    return page


def _from_cursor(query: Query, steps: Sequence[int]) -> Iterator[int]:
    for step in steps if query.oldest_first else reversed(steps):
        is_ahead = query.at_step is None or (step >= query.at_step if query.oldest_first else step <= query.at_step)
        if is_ahead and query.step in (None, step):
            yield step


def _columns(query: Query, present: list[str]) -> list[str]:
    """Files of the first release lack the parts of a response."""
    needed = {
        "task": True,
        "source": query.source is not None,
        "row": query.row is not None,
        "prompt": query.search,
        "response": query.search or query.only == "tool_call",
        "tool_calls": query.only == "tool_call" and "tool_calls" in present,
        "reward": query.min_reward is not None or query.max_reward is not None or "spread" in query.only,
        "finish_reason": query.only == "cut_off",
        "error": query.only == "error",
        "run": "spread" in query.only,
        "turn": "spread" in query.only,
    }
    return [name for name, is_needed in needed.items() if is_needed]


def _matching_tasks(turns: Any, query: Query) -> Any:
    """The tasks that have a matching turn, in the file's order."""
    conditions = [
        compare(turns[column], value)
        for compare, column, value in (
            (pc.equal, "source", query.source),
            (pc.equal, "row", query.row),
            (pc.greater_equal, "reward", query.min_reward),
            (pc.less_equal, "reward", query.max_reward),
            (pc.equal, "finish_reason", "length" if query.only == "cut_off" else None),
            (pc.not_equal, "error", "" if query.only == "error" else None),
        )
        if value is not None
    ]
    if query.only == "tool_call":
        in_text = pc.match_substring(turns["response"], "<tool_call>")  # for rows without the parts
        has_parts = "tool_calls" in turns.column_names
        conditions.append(pc.coalesce(pc.not_equal(turns["tool_calls"], ""), in_text) if has_parts else in_text)
    if query.search:
        found = (pc.match_substring(turns[name], query.search, ignore_case=True) for name in ("prompt", "response"))
        conditions.append(pc.or_kleene(*found))
    if "spread" in query.only:
        conditions.append(pc.is_in(turns["task"], _with_spread(turns, query.only == "spread")))
    tasks = turns["task"]
    if conditions:
        tasks = tasks.filter(reduce(pc.and_kleene, conditions))
    return pc.unique(tasks)


def _with_spread(turns: Any, wanted: bool) -> Any:
    """The tasks whose rollouts differ in reward, or with `wanted` false, those whose rollouts don't."""
    # A rollout's reward is that of its last scored turn. The `run` column numbers a task's rollouts.
    scored = turns.filter(pc.is_valid(turns["reward"])).sort_by("turn")
    rollouts = scored.group_by(["task", "run"], use_threads=False).aggregate([("reward", "last")])
    groups = rollouts.group_by("task", use_threads=False).aggregate([("reward_last", "count_distinct")])
    return groups["task"].filter(pc.equal(pc.greater(groups["reward_last_count_distinct"], 1), wanted)).combine_chunks()


def _group(turns: list[dict[str, Any]]) -> dict[str, Any]:
    rollouts: dict[int, dict[str, Any]] = {}
    for turn in sorted(turns, key=lambda turn: (turn["run"], turn["turn"])):
        rollout = rollouts.setdefault(turn["run"], {"run": turn["run"], "reward": None, "tokens": 0, "turns": []})
        rollout |= {key: turn[key] for key in ("reward", "advantage", "ending", "error") if turn[key] not in (None, "")}
        rollout["tokens"] += turn["response_tokens"]
        rollout["turns"].append({name: turn[name] for name in _SHOWN if name in turn})
    group = {name: turns[0][name] for name in ("step", "split", "task", "source", "row")}
    return group | {"runs": list(rollouts.values())}
