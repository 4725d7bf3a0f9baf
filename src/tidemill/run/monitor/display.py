"""What a user sees of a run: a live line on a terminal, a plain line for each step elsewhere, and the summary."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from rich import box
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Table

from tidemill.core.numbers import decimal_text, mean
from tidemill.data.task_file import TaskFile
from tidemill.run.folder.best import best_of
from tidemill.run.folder.run_folder import RunFolder, step_of
from tidemill.run.inputs.sources import Source
from tidemill.run.monitor.terminal import new_console, one_line, printable
from tidemill.run.result import Result, held_out_completions

_SHOWN_ANSWERS = 6
_SHOWN_FAILURES = 3
_RECENT_STEPS = 5
_COUNT_EVERY_S = 10


class Display:
    def __init__(self, *, stderr: bool = False) -> None:
        self._console = new_console(stderr=stderr)
        self._is_live = self._console.is_interactive or self._console.is_jupyter
        columns = [SpinnerColumn(), BarColumn(12), TextColumn("{task.fields[summary]}{task.description}")]
        # Few refreshes, since on a laptop each takes a core from the model.
        self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=2)
        self._line = self._bar.add_task("", total=None, summary="")
        self.activity = "starting"
        self.listeners: list[Callable[[dict[str, Any]], None]] = []
        """Each gets every line of the metrics. After a rollback, steps come again."""
        self._recent: list[float] = []
        self._has_shown_traceback = False
        self._warnings: set[str] = set()
        self._counted_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bar.stop()

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(printable(text, self._console), style=style)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}", "yellow")

    def warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self.warn(text)

    def count(self, done: int, total: int, what: str) -> None:
        """Progress in work that has no steps. Where there is no terminal, it is a line now and then."""
        self._bar.update(self._line, completed=done, total=total)
        self.doing(f"{done:,} of {total:,} {what}")
        if not self._is_live and time.monotonic() - self._counted_at >= _COUNT_EVERY_S:
            self._counted_at = time.monotonic()
            self.say(self.activity)

    def doing(self, activity: str) -> None:
        self.activity = activity
        self._bar.update(self._line, description=activity)

    def model_loaded(self, info: Mapping[str, Any]) -> None:
        self.say(f"The model is on {info['device']}, in {info['dtype']}.")
        if info["plain_reason"]:
            self.warn(f"This model takes the plain path, which is much slower, because {info['plain_reason']}.")
        for notice in info["notices"]:
            self.say(notice)

    def begin(self, step: int, steps: int) -> None:
        self._first, self._last, self._started = step, steps, time.monotonic()
        self._bar.update(self._line, completed=step, total=steps)

    def step(self, step: int, metrics: Mapping[str, Any]) -> None:
        head = f"step {step:>{len(str(self._last))}}/{self._last}"
        if step == self._first:
            self._started = time.monotonic()
        else:
            is_supervised = metrics["reward/mean"] is None and "train/loss" in metrics
            name, value = ("loss", metrics["train/loss"]) if is_supervised else ("reward", metrics["reward/mean"])
            name, value = ("KL", metrics["distill/kl"]) if "distill/kl" in metrics else (name, value)
            seconds = metrics["time/step"]
            left = (time.monotonic() - self._started) / (step - self._first) * (self._last - step)
            speed = (
                f"{seconds:.1f} s/step  {metrics['rollout/response_tokens'] / seconds:.0f} tok/s  {_clock(left)} left"
            )
            self._recent = [*self._recent, *([] if value is None else [value])][-_RECENT_STEPS:]
            recent = mean(self._recent) if self._recent else None
            self._bar.update(self._line, completed=step, summary=f"{head}  {name} {_number(recent)}  {speed}  ")
            if not self._is_live:
                self.say(f"{head}  {name} {_number(value)}  {speed}")
            if metrics["train/nonfinite_gradient"]:
                self.warn(f"A gradient of step {step} is not finite, so its update was skipped.")
        if "eval/reward" in metrics:
            values = "  ".join(f"{name} {_number(metrics[key])}" for key, name in _held_out_metrics(metrics).items())
            self.say(f"{head}  held-out {values}", "bold")
        for listener in self.listeners:
            listener({"step": step, **metrics})

    def failures(self, failures: Sequence[tuple[str, str]], *, is_recorded: bool = True) -> None:
        """Warn of a batch's failed tasks, given each one's place and error. Only the run's first has its traceback."""
        for place, message in failures[:_SHOWN_FAILURES]:
            self._warn_of_error(f"The task of {place} failed.", message)
        if len(failures) > _SHOWN_FAILURES:
            where = " ledger.jsonl has each one's error." if is_recorded else ""
            self.warn(f"{len(failures) - _SHOWN_FAILURES} more tasks failed.{where}")

    def rollout_errors(self, errors: Sequence[tuple[str, str]]) -> None:
        """Warn of a batch's episodes that an error has ended, given each one's place and error."""
        if errors:
            (place, error), others = errors[0], f" and {len(errors) - 1} more" if errors[1:] else ""
            self._warn_of_error(f"An error has ended a rollout of {place}{others}.", error)

    def summary(self, result: Result, sources: Sequence[Source]) -> None:
        first, last = result.metrics[0], result.metrics[-1]
        for source in sources:
            if source.eval:
                self._answers(RunFolder(result.folder), source.name, source.eval, last["step"])
        ranked = "eval/reward_with_unscored" if "eval/reward_with_unscored" in last else "eval/reward"
        for key, name in _held_out_metrics(last).items():
            before = _number(first.get(key, first.get(key.removesuffix("_with_unscored"))))
            after, best = _number(last[key]), _best(result) if key == ranked else ""
            self.say(f"Held-out {name}: {before} before, {after} after {last['step']} steps.{best}", "bold")
        if failed := sum(
            line.get(f"{part}/failed_tasks", 0) for line in result.metrics for part in ("rollout", "eval")
        ):
            self.warn(f"{failed} tasks failed. {result.folder / 'ledger.jsonl'} has each one's error.")
        if not any(line.get("train/tokens") for line in result.metrics):
            self.warn(
                "The model has not changed: in every group, all answers had the same reward. "
                "Try easier tasks, examples in the prompt, or partial credit."
            )
        if result.best_checkpoint and step_of(result.best_checkpoint) != last["step"]:
            self.say(f"The best of the checkpoints is {result.best_checkpoint}")
        self.say(f"The model is in {result.model}")

    def _warn_of_error(self, what: str, error: str) -> None:
        gist = error.strip().rpartition("\n")[2] if self._has_shown_traceback else error
        self.warn(f"{what} {gist}")
        self._has_shown_traceback = True

    def _answers(self, folder: RunFolder, source: str, held_out: TaskFile, step: int) -> None:
        before, after = held_out_completions(folder, 0, source), held_out_completions(folder, step, source)
        # As narrow as can be, so that a short answer isn't broken across lines.
        table = Table("Held-out prompt", "Before", "", "After", "", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
        for column in table.columns:
            column.overflow = "fold"
        for row in sorted(before.keys() & after.keys())[:_SHOWN_ANSWERS]:
            cells = [held_out.gist(row), before[row][0], _number(before[row][1]), after[row][0], _number(after[row][1])]
            table.add_row(*(printable(one_line(cell, 120), self._console) for cell in cells))
        if table.rows:
            self._console.print(table, soft_wrap=False)


def _best(result: Result) -> str:
    rewards, last = RunFolder(result.folder).held_out_rewards(), result.metrics[-1]["step"]
    if (best := best_of(rewards)) is None:
        return ""
    if rewards[best] == rewards.get(last):
        return " That is the best." if best == last else f" That is the best, as at step {best}."
    is_kept = not best or RunFolder(result.folder).checkpoint(best).is_dir()
    return f" The best was {_number(rewards[best])}, at step {best}{'' if is_kept else ', which has no checkpoint'}."


def _held_out_metrics(metrics: Mapping[str, Any]) -> dict[str, str]:
    """The labels of the held-out metrics to show, by key."""
    parts = {key: f"on {key.split('/')[1]}" for key in metrics if re.fullmatch(r"mixture/[^/]+/eval/reward", key)}
    names = {"eval/reward": "reward", "eval/reward_with_unscored": "with the unscored tasks"}
    names |= {**parts, "eval/kl": "KL", "eval/entropy": "entropy"}
    return {
        key: name
        for key, name in names.items()
        if key in metrics and not (metrics[key] is None and "eval/kl" in metrics)
    }


def _number(value: float | None) -> str:
    return "none" if value is None else decimal_text(value, 2)


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}" if minutes >= 60 else f"{minutes}:{rest:02d}"
