"""An evaluation's figures, and its line for each task. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tidemill.core.numbers import mean
from tidemill.run.evaluation.accuracy import Comparison, compare, pass_rates
from tidemill.run.evaluation.scoring import ScoredTask, Scores
from tidemill.run.inputs.sources import Source


@dataclass(frozen=True)
class Report:
    scores: Scores
    against: Scores | None
    """The other model's, on the same tasks."""
    samples: int | None
    pass_mark: float

    def of_source(self, source: str) -> "Report":
        def only(scores: Scores) -> Scores:
            return {key: task for key, task in scores.items() if key[0] == source}

        return Report(only(self.scores), self.against and only(self.against), self.samples, self.pass_mark)

    @cached_property
    def comparison(self) -> Comparison[tuple[str, int]] | None:
        before, after = (
            {key: task.rewards for key, task in each.items()} for each in (self.against or {}, self.scores)
        )
        return compare(before, after)

    def metrics(self) -> dict[str, Any]:
        """Some task must have a reward, from both models if there are two."""
        metrics = self._metrics_of(self.scores)
        if self.against and (comparison := self.comparison):
            counts = {"won": len(comparison.won), "lost": len(comparison.lost), "tied": len(comparison.tied)}
            metrics |= {
                "against": self._metrics_of(self.against),
                "difference": comparison.difference._asdict(),
            } | counts
        return metrics

    def lines(self, sources: Sequence[Source]) -> Iterator[dict[str, Any]]:
        rows, paired = {source.name: source.train.rows for source in sources}, self.comparison
        outcomes = {key: name for name in ("won", "lost", "tied") for key in getattr(paired, name, ())}
        for key, task in self.scores.items():
            source, row = key
            line = ({"source": source} if source else {}) | {"row": row, "task": rows[source][row]} | _answers(task)
            yield line | (
                {"outcome": outcomes.get(key), "against": _answers(self.against[key])} if self.against else {}
            )

    def _metrics_of(self, scores: Scores) -> dict[str, Any]:
        tasks = scores.values()
        rewards = [task.rewards for task in tasks if task.rewards]
        passes = {f"pass@{k}": rate._asdict() for k, rate in pass_rates(rewards, self.pass_mark).items()}
        return {
            "tasks": len(rewards),
            "unscored_tasks": len(tasks) - len(rewards),
            "samples": self.samples or 1,
            "reward": mean(map(mean, rewards)),
            "truncated": sum(task.truncated for task in tasks) / sum(task.turns for task in tasks),
            "accuracy": passes["pass@1"],
        } | passes


def _answers(task: ScoredTask) -> dict[str, Any]:
    reward = mean(task.rewards) if task.rewards else None
    return {"reward": reward, "error": task.error, "rollouts": task.rollouts}
