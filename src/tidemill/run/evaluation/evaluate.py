"""An evaluation from start to end, for `tidemill.evaluate` and `tidemill eval`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tidemill.core.errors import InputError, RunError
from tidemill.run.config.file import ConfigSource
from tidemill.run.evaluation.accuracy import check_pass_mark
from tidemill.run.evaluation.report import Report
from tidemill.run.evaluation.scoring import score
from tidemill.run.evaluation.target import EvalTarget, Named, load_target, with_other_model
from tidemill.run.evaluation.task_lines import check_out, write_lines
from tidemill.run.monitor.display import Display


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any]
    """As `tidemill eval --json` prints them. Those of a mixture's files are under `sources`."""
    tasks: list[dict[str, Any]] = field(repr=False)
    """The lines of `--out`."""


def evaluate(
    target: Named,
    *,
    data: Any = None,
    reward: str | Callable[..., Any] | None = None,
    config: ConfigSource | None = None,
    samples: int | None = None,
    pass_mark: float = 1.0,
    against: Named | None = None,
    best: bool = False,
    out: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
) -> Evaluation:
    """Evaluate as `tidemill eval` does, whose flags these are.

    `target` and `against` may also be the result of `train`, `data` a list of dicts or a `datasets.Dataset`, and
    `reward` the function itself. Raises `TidemillError` for bad input, and if no answer has a reward.
    """
    if not isinstance(out, str | os.PathLike | None):
        raise InputError(f"out is {out!r:.80}. It must be a file's path.")
    overrides = [overrides] if isinstance(overrides, str) else overrides
    loaded = load_target(target, config, data, reward, overrides, best=best)
    targets = [loaded] if against is None else [loaded, with_other_model(loaded, against)]
    report = measure(targets, samples, pass_mark, None if out is None else Path(out), keeps_answers=True)
    sources = loaded.inputs.sources
    by_source = {source.name: report.of_source(source.name).metrics() for source in sources if source.name}
    return Evaluation(report.metrics() | ({"sources": by_source} if by_source else {}), list(report.lines(sources)))


def measure(
    targets: Sequence[EvalTarget], samples: int | None, pass_mark: float, out: Path | None, *, keeps_answers: bool
) -> Report:
    """The first target, against the second if there is one. Each source's part of the report has its metrics."""
    check_pass_mark(pass_mark)
    if not (samples is None or (type(samples) is int and samples >= 1)):
        raise InputError(f"--samples is {samples!r:.80}. It must be a whole number from 1.")
    if out := out and out.expanduser():
        check_out(out)
    display, sources = Display(stderr=True), targets[0].inputs.sources
    for warning in targets[0].warnings:
        display.warn(warning)
    scores = score(targets, samples, display, keeps_answers=keeps_answers)
    report = Report(scores[0], next(iter(scores[1:]), None), samples, pass_mark)
    if out:
        write_lines(out, report.lines(sources))

    for target, tasks in zip(targets, (each.values() for each in scores), strict=True):
        failed = [(task.place, task.error) for task in tasks if task.error and not task.is_dropped]
        display.failures(failed, is_recorded=False)
        if unscored := sum(not task.rewards for task in tasks):
            whose = f" from {target.title}" if targets[1:] else ""
            display.warn(f"{unscored:,} of {len(tasks):,} tasks have no reward{whose}, and are not in the results.")
    for part in (report.of_source(source.name) for source in sources):
        if not any(task.rewards for task in part.scores.values()):
            raise RunError("No answer has a reward, so there is nothing to measure.")
        if part.against and not part.comparison:
            raise RunError("No task has a reward from both models, so there is nothing to compare.")
    return report
