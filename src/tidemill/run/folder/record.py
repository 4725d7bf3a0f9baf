"""What a batch leaves in the run folder: its ledger entries and its rollouts."""

import json
from collections.abc import Iterable
from contextlib import suppress
from operator import itemgetter
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tidemill.core.text_files import encodable
from tidemill.data.config import MemoryRows
from tidemill.data.memory_rows import rows_of
from tidemill.rollout.runner.rows import messages_json
from tidemill.run.batches.batch import Batch, Group
from tidemill.run.folder import durable
from tidemill.run.folder.run_folder import RunFolder
from tidemill.run.inputs.sources import Source

ROLLOUTS = pa.schema(
    {
        "step": pa.int64(),
        "split": pa.string(),
        "task": pa.string(),
        "source": pa.string(),
        "row": pa.int64(),
        "run": pa.int64(),
        "turn": pa.int64(),
        "continues": pa.bool_(),
        "prompt": pa.string(),
        "response": pa.string(),
        "reasoning_content": pa.string(),
        "content": pa.string(),
        "tool_calls": pa.string(),
        "reward": pa.float64(),
        "advantage": pa.float64(),
        "prompt_tokens": pa.int64(),
        "response_tokens": pa.int64(),
        "finish_reason": pa.string(),
        "ending": pa.string(),
        "error": pa.string(),
        "messages": pa.string(),
        "final_observation": pa.string(),
        "turn_reward": pa.float64(),
        "info": pa.string(),
        "reward_parts": pa.string(),
    }
)
_JSON_COLUMNS = {"messages": "[]", "tool_calls": "[]", "final_observation": "[]", "info": "{}", "reward_parts": "{}"}
_OF_THE_LAST_TURN = ("response", "ending", "error", "final_observation")
_OF_EACH_TURN = (
    *("messages", "prompt", "continues", "response", "reasoning_content", "content", "tool_calls"),
    *("turn_reward", "info", "prompt_tokens", "response_tokens", "finish_reason"),
)
_BLANKS = {pa.string(): "", pa.int64(): 0, pa.bool_(): False, pa.float64(): None}
_UNANSWERED: dict[str, Any] = {column.name: _BLANKS[column.type] for column in ROLLOUTS} | {"message": ""}


def warm_up() -> None:
    """pyarrow imports pandas, if that is installed, when it makes its first array."""
    pa.array([0])


def store_held_out_rows(folder: RunFolder, sources: Iterable[Source]) -> None:
    """Those that were given from Python, for `tidemill eval`, unless JSON would change them."""
    for source in sources:
        (path := folder.held_out_rows(source.name)).unlink(missing_ok=True)
        if source.eval and isinstance(source.eval.path, MemoryRows):
            rows = rows_of(source.eval.path)
            with suppress(TypeError, ValueError):
                lines = [json.dumps(row, ensure_ascii=False, allow_nan=False) + "\n" for row in rows]
                if [*map(json.loads, lines)] == rows:
                    path.parent.mkdir(exist_ok=True)
                    with durable.atomic_write(path) as partial:
                        partial.write_text("".join(lines), "utf-8")


def record(folder: RunFolder, batch: Batch) -> None:
    turns = [turn for group in batch.groups for turn in recorded_turns(batch, group)]
    with durable.atomic_write(folder.rollouts(batch.step, batch.split)) as partial:
        pq.write_table(pa.Table.from_pylist(turns, ROLLOUTS), partial, compression="zstd")
    folder.ledger.append(ledger_entry(batch, group) for group in batch.groups)


def recorded_turns(batch: Batch, group: Group) -> list[dict[str, Any]]:
    """The group's rows of `ROLLOUTS`."""
    task = {"step": batch.step, "split": batch.split, "task": group.task, "source": group.source, "row": group.row}
    return [
        turn | task | _parts(turn) | {"advantage": group.advantages.get(turn["run"])}
        for turn in (group.turns if group.status.ok else _failed_turns(group))
    ]


def recorded_rollouts(batch: Batch, group: Group) -> list[dict[str, Any]]:
    """The same as one object for each rollout, with its turns in it and JSON text decoded."""
    by_rollout: dict[int, list[dict[str, Any]]] = {}
    for turn in sorted(recorded_turns(batch, group), key=itemgetter("run", "turn")):
        decoded = {name: json.loads(turn[name] or empty) for name, empty in _JSON_COLUMNS.items()}
        by_rollout.setdefault(turn["run"], []).append(turn | decoded)
    return [
        {
            "reward": group.rewards.get(rollout),
            "reward_parts": {k: v for turn in turns for k, v in turn["reward_parts"].items()},
        }
        | {name: turns[-1][name] for name in _OF_THE_LAST_TURN}
        | {"turns": [{name: turn[name] for name in _OF_EACH_TURN} for turn in turns]}
        for rollout, turns in by_rollout.items()
    ]


def _failed_turns(group: Group) -> list[dict[str, Any]]:
    """What was sampled before the task failed, or else its prompt with no response."""
    status = group.status
    turns = [*map(dict, status._failed_turns)] or [_UNANSWERED | {"messages": messages_json(group.chat)}]
    is_placed = any(turn["error"] for turn in turns)  # the rollouts at fault are known
    for last in {turn["run"]: turn for turn in turns}.values():
        last["ending"] = "dropped" if status.dropped else "failed"
        last["error"] = last["error"] if is_placed else encodable(str(status.message))
    return turns


def _parts(turn: dict[str, Any]) -> dict[str, str]:
    message = json.loads(turn["message"]) if turn["message"] else {"content": turn["response"]}
    calls = [{"id": call.get("id", "")} | call["function"] for call in message.get("tool_calls", [])]
    return {
        "reasoning_content": message.get("reasoning_content", ""),
        "content": message["content"],
        "tool_calls": json.dumps(calls, ensure_ascii=False) if calls else "",
    }


def ledger_entry(batch: Batch, group: Group) -> dict[str, Any]:
    status = group.status
    if status.dropped:
        outcome = {"outcome": "dropped", "reason": status.message}
    elif not status.ok:
        outcome = {"outcome": "failed", "error": status.message}
    elif group.is_filtered:
        outcome = {"outcome": "dropped", "reason": "its rewards are all equal, and train.resample_rounds is set"}
    elif batch.needs_rewards and all(reward is None for reward in group.rewards.values()):
        outcome = {"outcome": "dropped", "reason": "none of its runs has a reward"}
    else:
        outcome = {"outcome": "trained" if batch.split == "train" else "evaluated"}
    entry = {"task": group.task, "row": group.row, "step": batch.step, "attempts": status.attempts} | outcome
    optional = {
        "source": group.source,
        "timeouts": status.timeouts,
        "interruptions": status.interruptions,
        "left_behind_at": group.left_behind_at,
        "resampled": group.resampled,
        "stale_tokens": not group.is_filtered and group.stale_tokens(range(len(group.turns))),
    }
    return entry | {name: value for name, value in optional.items() if value}
