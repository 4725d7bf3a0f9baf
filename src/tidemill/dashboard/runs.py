"""Finds the runs in some folders, and gathers what the page shows of each. The methods are thread-safe."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tidemill.core.errors import InputError, TidemillError
from tidemill.dashboard.curves import MetricsSummary, add_caveats
from tidemill.dashboard.evaluations import Choice, compare_evaluations
from tidemill.dashboard.journals import JournalFollower
from tidemill.dashboard.ledger import Failure, LedgerSummary
from tidemill.dashboard.rollouts import Query, find_groups, task_rewards
from tidemill.run.folder.run_folder import RunFolder
from tidemill.run.monitor import live
from tidemill.run.monitor.advice import leak_warning, signs
from tidemill.run.monitor.status_tables import headlines, tables

_MAX_DEPTH = 3
_MAX_TABLE_ROWS = 500


class Run:
    def __init__(self, path: Path) -> None:
        self._folder = folder = RunFolder(path)
        self._metrics, self._metrics_lock = JournalFollower(folder.metrics.path, MetricsSummary), threading.Lock()
        self._ledger, self._ledger_lock = JournalFollower(folder.ledger.path, LedgerSummary), threading.Lock()
        self._known_ending: tuple[object, tuple[bool, int | None]] = (None, (False, None))

    def overview(self) -> dict[str, Any]:
        path = self._folder.path
        try:
            manifest = self._folder.stored_manifest() or {}
            with self._metrics_lock:
                lines = list(self._metrics.summary().first_and_last)
            config, step = manifest["config"], lines[-1]["step"] if lines else 0
            is_early, best_step = self._ending()
            is_finished = is_early or self._folder.model_step() == config["train"]["steps"] == step
            leaks = [leak_warning(**each) for each in manifest.get("held_out_in_training", [])]
            return {
                "path": str(path),
                "state": "live" if live.is_going(path) else "finished" if is_finished else "stopped",
                "step": step,
                "steps": config["train"]["steps"],
                "has_stopped_early": is_early,
                "best_step": best_step,
                "model": config["model"]["name"],
                "algorithm": config["train"]["algorithm"],
                "sources": list(config["mixture"]),
                "warnings": [*leaks, *signs(config, lines).values()],
            }
        except (TidemillError, OSError, LookupError, TypeError) as error:
            reason = str(error) if isinstance(error, TidemillError | OSError) else f"{path / 'run.json'} is damaged."
            return {"path": str(path), "state": "unreadable", "sources": [], "warnings": [reason]}

    def curves(self) -> dict[str, Any]:
        with self._metrics_lock:
            metrics = self._metrics.summary()
            curves, needs_caveats = metrics.curves(), metrics.has_unscored_tasks
        if needs_caveats:  # a long ledger takes seconds to read for the first time
            with self._ledger_lock:
                add_caveats(curves, self._ledger.summary().tally)
        return curves

    def config(self) -> dict[str, Any]:
        return (self._folder.stored_manifest() or {}).get("config", {})

    def steps(self, query: Query) -> list[int]:
        """The steps that had the query's task, or that have rollouts of its split if it names none."""
        if query.row is None or query.source is None:
            return [step for step, split in self._folder.rollout_files() if split == query.split]
        with self._ledger_lock:
            return sorted(set(self._ledger.summary().steps_of.get((query.split, query.source, query.row), ())))

    def groups(self, query: Query) -> dict[str, Any]:
        steps, task = self.steps(query), (query.source, query.row)
        failures = {} if None in task else self._failures(query.split, steps)
        its = {step: [each for each in some if (each.source, each.row) == task] for step, some in failures.items()}
        return find_groups(self._folder, query, steps, its)

    def task_rewards(self, query: Query) -> dict[str, Any]:
        return task_rewards(self._folder, query, self.steps(query))

    def evaluations(self, choice: Choice) -> dict[str, Any]:
        return compare_evaluations(self._folder, choice, lambda step: self._failures("eval", [step])[step])

    def failures(self) -> list[dict[str, Any]]:
        with self._ledger_lock:
            causes = self._ledger.summary().causes.values()
            return [asdict(each) for each in sorted(causes, key=lambda each: (each.outcome != "failed", -each.count))]

    def cluster(self) -> dict[str, Any]:
        if not (report := live.ask(self._folder.path)):
            return {"headlines": [], "sheets": []}
        return {
            "headlines": list(headlines(report)),
            "sheets": [
                {"title": title, "headings": headings, "rows": rows[:_MAX_TABLE_ROWS], "count": len(rows)}
                for title, headings, rows in tables(report)
                if rows
            ],
        }

    def _ending(self) -> tuple[bool, int | None]:
        """Whether it has stopped early, and its best step. Each reads all the metrics, so only a change asks again."""
        folder = self._folder
        if (state := (folder.metrics.size, folder.checkpoints(), folder.model_step())) != self._known_ending[0]:
            with contextlib.suppress(InputError):  # a damaged line of metrics must not hide the others
                self._known_ending = state, (folder.has_stopped_early(), folder.best_step())
        return self._known_ending[1]

    def _failures(self, split: str, steps: Sequence[int]) -> dict[int, list[Failure]]:
        with self._ledger_lock:
            failures = self._ledger.summary().failures
            return {step: list(failures.get((split, step), ())) for step in steps}


class Runs:
    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = [folder.expanduser().resolve() for folder in folders]
        if missing := [folder for folder in self._folders if not folder.is_dir()]:
            raise InputError(f"There is no folder {missing[0]}. Name a run's folder, or one above it.")
        parents = [folder.parent if (folder / "run.json").exists() else folder for folder in self._folders]
        self._base = Path(os.path.commonpath(parents))  # a run's name is its path from here
        self._known: dict[str, Run] = {}

    def find(self) -> dict[str, Run]:
        """Scan the folders again, and return their runs by name."""
        paths = sorted({path for folder in self._folders for path in _runs_in(folder, _MAX_DEPTH)})
        named = {os.fsencode(path.relative_to(self._base)).decode(errors="backslashreplace"): path for path in paths}
        self._known = {name: self._known.get(name) or Run(path) for name, path in named.items()}
        return self._known

    def named(self, name: str) -> Run | None:
        return self._known.get(name) or self.find().get(name)


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    try:
        if (folder / "run.json").is_file():
            yield folder
        elif depth:
            with os.scandir(folder) as entries:
                below = [Path(each) for each in entries if each.is_dir() and not each.name.startswith(".")]
            for each in below:
                yield from _runs_in(each, depth - 1)
    except OSError:  # the folder is another user's, or has just been removed
        return
