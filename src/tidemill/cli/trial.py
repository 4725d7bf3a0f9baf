"""`tidemill try`: what it prints. Only the results go to standard output."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

from tidemill.cli.streams import stdout_to_stderr
from tidemill.cli.transcript import number_text, parts_text, show_episode
from tidemill.core.errors import RunError
from tidemill.run.evaluation.accuracy import check_pass_mark
from tidemill.run.monitor.display import Display
from tidemill.run.trial.plan import Choice, Player, Trial, plan_trial
from tidemill.run.trial.play import play
from tidemill.run.trial.report import Report, report_of
from tidemill.serving.actors.shell import openmp_environment

_LENGTHS = {
    "turns": "turns",
    "prompt_tokens": "first prompt",
    "response_tokens": "reply",
    "sequence_tokens": "sequence",
}


def show_trial(
    config: Path,
    overrides: Sequence[str],
    player: Player,
    choice: Choice,
    shown: int,
    pass_mark: float,
    *,
    as_json: bool,
) -> None:
    check_pass_mark(pass_mark)
    os.environ.update(openmp_environment())
    progress, display = Display(stderr=True), Display()
    with stdout_to_stderr() if as_json else nullcontext():  # the user's code may print
        trial = plan_trial(config, overrides, player, choice)
        report = report_of(trial, play(trial, progress), pass_mark)
    failed = [(task["place"], task["error"]) for task in report["tasks"] if task["error"]]
    if as_json:
        print(json.dumps(report))
    else:
        last = None
        for task, number in islice(_most_telling_first(report), shown):
            display.say(f"--- {task['place']}{f', rollout {number}' if task['rollouts'][1:] else ''}", "bold")
            show_episode(display, task["rollouts"][number], with_prompt=task is not last)
            display.say("")
            last = task
        if "rollouts" in report and not trial.player.replies:
            _show_figures(display, trial, report)
    if len(failed) == len(report["tasks"]):
        place, error = failed[0]
        raise RunError(f"{'No task could be played. The first was ' if failed[1:] else ''}{place}: {error}")
    progress.failures(failed, is_recorded=False)
    errors = [
        (task["place"], each) for task in report["tasks"] for each in task["rollouts"] if each["ending"] == "error"
    ]
    progress.rollout_errors([(place, each["error"]) for place, each in errors])
    for advice in report["advice"]:
        progress.warn(advice)


def _most_telling_first(report: Report) -> Iterator[tuple[dict[str, Any], int]]:
    """Task after task, the best and the worst rollout, from the widest spread down. Then all the others."""

    def ranked(task: dict[str, Any]) -> list[int]:
        rewards = [each["reward"] for each in task["rollouts"]]
        at_fault = [bool(each["error"]) for each in task["rollouts"]]
        best, *rest = sorted(
            range(len(rewards)), key=lambda n: (rewards[n] is None, -(rewards[n] or 0), not at_fault[n])
        )
        worst = min((n for n in rest if rewards[n] is not None), key=rewards.__getitem__, default=None)
        return [best, *sorted(rest, key=lambda n: n != worst)]

    def spread(task: dict[str, Any]) -> float:
        rewards = [each["reward"] for each in task["rollouts"] if each["reward"] is not None]
        return max(rewards) - min(rewards) if rewards else -1

    tasks = sorted(report["tasks"], key=spread, reverse=True)
    for part in (slice(2), slice(2, None)):
        yield from ((task, number) for task in tasks for number in ranked(task)[part])


def _show_figures(display: Display, trial: Trial, report: Report) -> None:
    def line(name: str, value: str, note: str = "", style: str | None = None) -> None:
        display.say(f"{name:<16}{value:>7}   {note}".rstrip(), style)

    rollout, tasks = trial.inputs.config.rollout, len(report["tasks"])
    how = f"{rollout.group_size} rollouts each at temperature {rollout.temperature:g}"
    display.say(f"{report['model']}, on {tasks:,} task{'s' * (tasks > 1)}, with {how}")
    if groups := report.get("groups"):
        (rate, low, high), passed, spread = (
            report["pass_rate"].values(),
            report["groups_with_a_pass"],
            report["groups_with_spread"],
        )
        line(
            "pass rate",
            f"{rate:.1%}",
            f"95% interval {low:.1%} to {high:.1%}; {passed} of {groups} tasks at least once",
            "bold",
        )
        line(
            "with a spread",
            f"{spread / groups:.1%}",
            f"{spread} of {groups} groups, which are those that teach",
            "bold",
        )
        line("mean reward", number_text(report["reward"]), parts_text(report["reward_parts"]).strip())
    if missing := report["unscored_rollouts"]:
        line("no reward", f"{missing / report['rollouts']:.1%}", f"{missing} of {report['rollouts']} rollouts")
    if left_out := report["unfinished_tasks"]:
        line(
            "failed, dropped", f"{left_out / tasks:.1%}", f"{left_out} of {tasks} tasks, which are not in these figures"
        )
    line("cut off", f"{report['truncated']:.1%}", f"at rollout.max_new_tokens = {rollout.max_new_tokens}")
    is_single = report["turns"]["max"] == 1
    for key, name in _LENGTHS.items():
        if key in report and not (is_single and key in ("turns", "sequence_tokens")):
            unit = "" if key == "turns" else "tokens "
            line(name, f"{report[key]['median']:,.0f}", f"{unit}at the median, and {report[key]['max']:,} at most")
    if endings := report["endings"]:
        display.say(f"{'endings':<16}{', '.join(f'{name} {count}' for name, count in endings.items())}")
