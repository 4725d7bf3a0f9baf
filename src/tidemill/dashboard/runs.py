"""Finds the runs in some folders, and gathers what the page shows of each. The methods are thread-safe."""

import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tidemill.core.errors import InputError, TidemillError
from tidemill.dashboard.journals import JournalFollower, LedgerSummary, MetricsSummary
from tidemill.dashboard.rollouts import Query, find_groups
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

    def overview(self) -> dict[str, Any]:
        path = self._folder.path
        try:
            manifest = self._folder.stored_manifest() or {}
            with self._metrics_lock:
                lines = list(self._metrics.summary().first_and_last)
            config, step = manifest["config"], lines[-1]["step"] if lines else 0
            is_finished = self._folder.model_step() == config["train"]["steps"] == step
            leaks = [leak_warning(**each) for each in manifest.get("held_out_in_training", [])]
            return {
                "path": str(path),
                "state": "live" if live.is_going(path) else "finished" if is_finished else "stopped",
                "step": step,
                "steps": config["train"]["steps"],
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
            return self._metrics.summary().curves()

    def config(self) -> dict[str, Any]:
        return (self._folder.stored_manifest() or {}).get("config", {})

    def groups(self, query: Query) -> dict[str, Any]:
        if query.row is None or query.source is None:
            steps = [step for step, split in self._folder.rollout_files() if split == query.split]
        else:
            with self._ledger_lock:
                steps = sorted(set(self._ledger.summary().steps_of.get((query.split, query.source, query.row), ())))
        return find_groups(self._folder, query, steps)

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
