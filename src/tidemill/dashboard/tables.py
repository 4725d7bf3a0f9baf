"""Reading a step's file of rollouts, from any release."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

DAMAGE = (pa.ArrowException, OSError, LookupError, ValueError, TypeError, AttributeError)
"""What a damaged file raises, as it is read or later, from the JSON in it."""

REWARD_COLUMNS = ("task", "run", "turn", "reward")
_LATER_COLUMNS = {"turn_reward": pa.float64()} | dict.fromkeys(
    ("reasoning_content", "content", "tool_calls", "messages", "final_observation", "info", "reward_parts"), pa.string()
)


def read_turns(path: Path, columns: Iterable[str] | None = None) -> Any:
    """An Arrow table with these columns, or all. Those that came after the file's release are null."""
    with pq.ParquetFile(path) as file:
        present = file.schema_arrow.names
        wanted = dict.fromkeys([*present, *_LATER_COLUMNS] if columns is None else columns)
        turns = file.read([name for name in wanted if name in present], use_threads=columns is None)
    for name in wanted.keys() - present:
        turns = turns.append_column(name, pa.nulls(len(turns), _LATER_COLUMNS[name]))
    return turns


def rewards_by_task(turns: Any) -> dict[str, list[float]]:
    """A rollout's reward is that of its last scored turn. The `run` column numbers a task's rollouts."""
    scored = turns.select(REWARD_COLUMNS).filter(pc.is_valid(turns["reward"])).sort_by("turn")
    rewards = defaultdict(list)
    for rollout in scored.group_by(["task", "run"], use_threads=False).aggregate([("reward", "last")]).to_pylist():
        rewards[rollout["task"]].append(rollout["reward_last"])
    return dict(rewards)
