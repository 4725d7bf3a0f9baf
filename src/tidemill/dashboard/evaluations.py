"""The held-out tasks that a run has won and lost between two of its evaluations."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from tidemill.core.numbers import mean
from tidemill.dashboard.ledger import Failure
from tidemill.dashboard.messages import added_messages
from tidemill.dashboard.rollouts import Count
from tidemill.dashboard.tables import DAMAGE, REWARD_COLUMNS, read_turns, rewards_by_task
from tidemill.run.evaluation.accuracy import compare
from tidemill.run.folder.run_folder import RunFolder

PAGE_TASKS = 20
_LONGEST_QUESTION = 300

Key = tuple[str, int]
"""A held-out task's source and row."""


class Choice(msgspec.Struct, frozen=True):
    """Two evaluated steps, by default the first and the latest, and which page to give of each kind of task."""

    before: Count | None = None
    after: Count | None = None
    won: Count = 0
    lost: Count = 0
    unscored: Count = 0
    tied: Count = 0


def compare_evaluations(
    folder: RunFolder, choice: Choice, failures_at: Callable[[int], Sequence[Failure]]
) -> dict[str, Any]:
    steps = [step for step, split in folder.rollout_files() if split == "eval"]
    if missing := [step for step in (choice.before, choice.after) if step is not None and step not in steps]:
        return {"steps": steps, "problem": f"The run has no evaluation at step {missing[0]:,}. Choose another."}
    if len(steps) < 2:
        return {"steps": steps}
    chosen = (steps[0] if choice.before is None else choice.before, steps[-1] if choice.after is None else choice.after)
    evaluations = []
    for step in chosen:
        try:
            evaluations.append(_Evaluation(folder.rollouts(step, "eval"), failures_at(step)))
        except DAMAGE:
            return {"steps": steps, "problem": f"{folder.rollouts(step, 'eval').name} is damaged. Choose another step."}
    before, after = evaluations
    comparison = compare(before.rewards, after.rewards)
    kinds = {kind: getattr(comparison, kind, []) for kind in ("won", "lost", "tied")}
    kinds["unscored"] = sorted((before.tasks | after.tasks) - (before.rewards.keys() & after.rewards.keys()))
    pages = {kind: _page(keys, getattr(choice, kind), before, after) for kind, keys in kinds.items()}
    difference = comparison and comparison.difference._asdict()
    return {"steps": steps, "before": chosen[0], "after": chosen[1], "difference": difference} | pages


class _Evaluation:
    def __init__(self, path: Path, failures: Sequence[Failure]) -> None:
        self._turns = read_turns(path, [*REWARD_COLUMNS, "source", "row", "messages", "prompt"])
        columns = self._turns.select(["task", "source", "row"]).to_pydict().values()
        keys = {task: (source, row) for task, source, row in zip(*columns, strict=True)}
        self._names = {key: task for task, key in keys.items()}
        self._outcomes = {(each.source, each.row): each.outcome for each in failures}
        self.rewards = {keys[task]: rewards for task, rewards in rewards_by_task(self._turns).items()}
        self.tasks = self._names.keys() | self._outcomes.keys()

    def result(self, key: Key) -> float | str:
        """Its mean reward, or why it has none."""
        if key in self.rewards:
            return mean(self.rewards[key])
        return self._outcomes.get(key, "no reward" if key in self.tasks else "not run")

    def question(self, key: Key) -> str:
        """The start of its prompt's last message."""
        first = pc.index(self._turns["task"], pa.scalar(self._names.get(key, ""))).as_py()
        messages = added_messages(self._turns.slice(first, 1).to_pylist()[0]) if first >= 0 else []
        return messages[-1].content[:_LONGEST_QUESTION] if messages else ""


def _page(keys: list[Key], number: int, before: _Evaluation, after: _Evaluation) -> dict[str, Any]:
    last = max(0, len(keys) - 1) // PAGE_TASKS
    number = min(number, last)
    tasks = [
        {"source": key[0], "row": key[1], "question": after.question(key) or before.question(key)}
        | {"before": before.result(key), "after": after.result(key)}
        for key in keys[number * PAGE_TASKS :][:PAGE_TASKS]
    ]
    return {"count": len(keys), "page": number, "last_page": last, "tasks": tasks}
