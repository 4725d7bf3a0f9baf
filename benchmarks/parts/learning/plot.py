"""The picture of `learning.py`. A line is the mean of a case's seeds, and its band their range."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter
from parts.learning.sides import Evaluation

# Each case's label, colour and line. The colours are Okabe and Ito's, which colour-blind readers can tell apart.
_STYLES = {
    "tidemill": ("Tidemill", "#0072B2", "-"),
    "trl": ("TRL", "#D55E00", "-"),
    "shuffled": ("Control: shuffled rewards", "#777777", ":"),
}
_TIME_TICKS = {10: "10 s", 30: "30 s", 60: "1 min", 180: "3 min", 600: "10 min", 1800: "30 min"}

Curves = Sequence[Sequence[Evaluation]]


def plot(results: Mapping[str, Curves], score: float, path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for case, curves in results.items():
        _draw(by_step, case, curves, "step")
        if case in ("tidemill", "trl"):
            _draw(by_time, case, curves, "seconds")
    for axes in (by_step, by_time):
        axes.axhline(score, color="black", linewidth=0.6, linestyle=(0, (8, 6)))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    by_step.set(xlabel="Step", ylabel="Held-out reward")
    by_step.yaxis.set_major_formatter(PercentFormatter(1, 0))
    by_time.set(xlabel="Wall time, without evaluations", xscale="log")
    by_time.set_xticks([*_TIME_TICKS], [*_TIME_TICKS.values()])
    by_time.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(*by_step.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)


def _draw(axes: Axes, case: str, curves: Curves, unit: str) -> None:
    label, colour, line = _STYLES[case]
    at = np.mean([[getattr(each, unit) for each in curve] for curve in curves], axis=0)
    rewards = np.array([[np.mean(each.rewards) for each in curve] for curve in curves])
    seeds = f"{len(curves)} seed{'s' * (len(curves) > 1)}"
    axes.plot(at, rewards.mean(0), line, color=colour, marker=".", label=f"{label} ({seeds})")
    axes.fill_between(at, rewards.min(0), rewards.max(0), color=colour, alpha=0.15, linewidth=0)
