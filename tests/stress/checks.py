"""What the record of the chaos test's run must show, whatever has happened to it."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq

from tests.project import lines

TASKS_PER_STEP, ROWS, GROUP_SIZE, MAX_STALENESS = 3, 9, 2, 2


def failures(run: Path, steps: int, seen: dict[int, dict], retries: int) -> Iterator[str]:
    """`seen` has lines of metrics from before a fault. Only so many `retries` have a cause."""
    ledger, metrics, tasks = lines(run / "ledger.jsonl"), lines(run / "metrics.jsonl"), steps * TASKS_PER_STEP
    if sorted(entry["task"] for entry in ledger) != sorted(f"train/{number}" for number in range(tasks)):
        yield "a task is lost or doubled in the ledger"
    if untrained := [entry for entry in ledger if entry["outcome"] != "trained" or "timeouts" in entry]:
        yield f"{len(untrained)} tasks have timed out or were not trained on, such as {untrained[0]}"
    if (charged := sum(entry["attempts"] - 1 for entry in ledger)) > retries:
        yield f"tasks have been charged {charged} retries"
    if Counter(entry["row"] for entry in ledger) != dict.fromkeys(range(ROWS), tasks // ROWS):
        yield "a row was skipped"
    if [line["step"] for line in metrics] != [*range(1, steps + 1)]:
        yield "a step is lost or doubled in the metrics"
        return
    # Rewards are not seeded, so only the same groups give the same mean, and only the same weights the same gradient.
    for step, line in seen.items():
        if not all(
            math.isclose(line[it], metrics[step - 1][it], rel_tol=1e-3) for it in ("reward/mean", "train/grad_norm")
        ):
            yield f"step {step} was not replayed as it had been trained"
    turns = pq.read_table(run / "rollouts").to_pylist()
    if Counter(turn["task"] for turn in turns) != {entry["task"]: 2 * GROUP_SIZE for entry in ledger}:
        yield "a rollout is lost or doubled in the rollouts"
    ages = defaultdict(list)
    for turn in turns:
        ages[turn["task"]] += [turn["step"] - 1 - version for version in json.loads(turn["info"])["versions"]]
    trained = Counter()
    for entry in ledger:
        its = ages[entry["task"]]
        trained[entry["step"]] += (within := sum(0 <= age <= MAX_STALENESS for age in its))
        if not within or len(its) - within != entry.get("stale_tokens", 0):
            yield f"{entry} has tokens of the ages {sorted(set(its))}"
    if trained != {line["step"]: line["train/tokens"] for line in metrics}:
        yield "the trainer has not had just the tokens within the bound"


def figures(run: Path, seen: dict[int, dict]) -> dict[str, int]:
    ledger, metrics = lines(run / "ledger.jsonl"), lines(run / "metrics.jsonl")
    return {
        "steps": len(metrics),
        "tasks": len(ledger),
        "steps that were replayed and compared": sum(line != metrics[step - 1] for step, line in seen.items()),
        "groups from the journal": sum(line["rollout/restored"] for line in metrics),
        "groups with stale tokens": sum("stale_tokens" in entry for entry in ledger),
        "groups that were resampled": sum("resampled" in entry for entry in ledger),
    }
