"""The result of a finished run, read back from its folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from tidemill.run.config import RunConfig
from tidemill.run.folder.run_folder import RunFolder


@dataclass(frozen=True)
class Result:
    folder: Path
    model: Path
    """For `AutoModelForCausalLM.from_pretrained`."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of `metrics.jsonl`."""
    best_checkpoint: Path | None = None
    """The one that `train.keep_best` has kept."""
    _config: RunConfig | None = field(default=None, repr=False, compare=False)
    """With its functions and rows, which the folder has only the names of."""


def held_out_completions(folder: RunFolder, step: int, source: str) -> dict[int, tuple[str, float | None]]:
    """The last response and the reward of each row of the evaluation at `step`."""
    if not (path := folder.rollouts(step, "eval")).exists():
        return {}
    turns = pq.ParquetFile(path).read(columns=["source", "row", "response", "reward"]).to_pylist()
    completions: dict[int, tuple[str, float | None]] = {}
    for turn in (each for each in turns if each["source"] == source):
        _, earlier = completions.get(turn["row"], ("", None))
        completions[turn["row"]] = turn["response"], earlier if turn["reward"] is None else turn["reward"]
    return completions
