"""The result of a finished run, read back from its folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from tidemill.run.folder.run_folder import RunFolder


@dataclass(frozen=True)
class Result:
    folder: Path
    model: Path
    """For `AutoModelForCausalLM.from_pretrained`."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of `metrics.jsonl`."""


def held_out_completions(folder: RunFolder, step: int, source: str) -> dict[int, tuple[str, float | None]]:
    """The last response and the reward of each row of the evaluation at `step`."""
    if not (path := folder.rollouts(step, "eval")).exists():
        return {}
    turns = pq.ParquetFile(path).read(columns=["source", "row", "response", "reward"]).to_pylist()
    return {turn["row"]: (turn["response"], turn["reward"]) for turn in turns if turn["source"] == source}
