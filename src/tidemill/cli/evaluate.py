"""`tidemill eval`: what it prints. Only the results go to standard output."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tidemill.core.numbers import mean
from tidemill.data.task_file import TaskFile
from tidemill.run.evaluation.report import Report
from tidemill.run.evaluation.target import EvalTarget
from tidemill.run.monitor.display import Display
from tidemill.run.monitor.terminal import one_line

_SHOWN_TASKS = 5


def show_evaluation(targets: Sequence[EvalTarget], whole: Report, out: Path | None, *, as_json: bool) -> None:
    display, rollout, samples = Display(), targets[0].inputs.config.rollout, whole.samples
    how = f"{samples} answers each at temperature {rollout.temperature:g}" if samples else "one greedy answer each"
    for source in targets[0].inputs.sources:
        metrics = (report := whole.of_source(source.name)).metrics()
        if as_json:
            paired = report.comparison
            rows = {f"{name}_rows": [row for _, row in getattr(paired, name)] for name in ("won", "lost") if paired}
            print(json.dumps(({"source": source.name} if source.name else {}) | metrics | rows))
            continue
        for target, own in zip(targets, [metrics, metrics.get("against", {})], strict=False):
            display.say(f"{target.title}, on {own['tasks']:,} tasks of {source.train.path}, with {how}")
            _show_rates(display, own, rollout.max_new_tokens)
        _show_comparison(display, report, source.train)
    if out and not as_json:
        display.say(f"Each task's answers and rewards are in {out}")


def _show_rates(display: Display, metrics: dict[str, Any], max_new_tokens: int) -> None:
    for key in (key for key in metrics if key.startswith("pass@")):
        name, (value, low, high) = "accuracy" if key == "pass@1" else key, metrics[key].values()
        display.say(f"{name:<12}{value:>6.1%}   95% interval {low:.1%} to {high:.1%}", "bold")
    display.say(f"{'mean reward':<12}{metrics['reward']:>6.3f}")
    display.say(f"{'cut off':<12}{metrics['truncated']:>6.1%}   at rollout.max_new_tokens = {max_new_tokens}")


def _show_comparison(display: Display, report: Report, file: TaskFile) -> None:
    if not (report.against and (paired := report.comparison)):
        return
    value, low, high = paired.difference
    chance = ", so it may be chance" if low <= 0 <= high else ""
    display.say(f"The first against the second, on the {len(paired.won + paired.lost + paired.tied):,} tasks of both")
    display.say(f"{'difference':<12}{value:>+6.3f}   95% interval {low:+.3f} to {high:+.3f}{chance}", "bold")
    for name, keys in (("won", paired.won), ("lost", paired.lost), ("tied", paired.tied)):
        display.say(f"{name:<12}{len(keys):>6,}", "bold")
        for key in keys[:_SHOWN_TASKS] if name != "tied" else ():
            before, after = (mean(scores[key].rewards) for scores in (report.against, report.scores))
            display.say(f"  {file.position(key[1])}: {before:.2f} to {after:.2f}  {one_line(file.gist(key[1]), 80)}")
