"""Where everything is in a run's folder, and reading it. Nothing here changes the folder."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tidemill.core.errors import InputError
from tidemill.run.folder import durable, saved_model
from tidemill.run.folder.best import best_of, has_run_out, held_out_rewards
from tidemill.run.folder.changes import Changes, find_changes
from tidemill.run.folder.damage.checksums import Damaged, reading
from tidemill.run.folder.damage.verifying import verify_model
from tidemill.run.folder.manifest import FORMAT_VERSION, Manifest

MANIFEST_COPY = "run.json.bak"
"""In each checkpoint."""
ELSEWHERE = "Give another folder with --out"
_ROLLOUTS = re.compile(r"([0-9]{6,})-(train|eval|sampled)\.parquet")


@dataclass
class Progress:
    """Where a run stands after a step. A checkpoint's `state.json`."""

    step: int = 0
    position: int = 0
    """One more than the highest number among the training tasks of the steps so far."""
    in_flight: list[int] = field(default_factory=list)
    """Lower task numbers that later steps were still running. A resume runs them first."""
    left_behind: dict[int, int] = field(default_factory=dict)
    """The numbers of the tasks that over-rollout has left for later, each with the step that left it."""
    ledger_bytes: int = 0
    metrics_bytes: int = 0
    """The length of the metrics before this step's line, which may yet gain an evaluation."""
    metrics: dict[str, Any] = field(default_factory=dict)
    """This step's line of metrics."""
    keep_checkpoints: int = 0
    """As it was when this checkpoint was written. A resume with a lower number doesn't remove it any sooner."""
    is_interim: bool = False
    """It was saved only to keep the journal short. It takes the place of no checkpoint that was asked for."""

    def __post_init__(self) -> None:
        self.left_behind = {int(number): step for number, step in self.left_behind.items()}  # JSON's keys are text


class RunContents:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.ledger = durable.JsonLines(path / "ledger.jsonl")
        self.metrics = durable.JsonLines(path / "metrics.jsonl")
        self.journal = path / "journal.bin"
        self.model = path / "model"
        self.blocks = path / "blocks"
        self.servers = path / "servers"
        self.damaged = path / "damaged"
        self.manifest = path / "run.json"
        self._rollouts = path / "rollouts"
        self._checkpoints = path / "checkpoints"

    @property
    def has_manifest(self) -> bool:
        return os.path.isfile(self.manifest)  # noqa: PTH113

    @property
    def is_a_run_s(self) -> bool:
        """Whether a run has been here, whatever has become of its `run.json`."""
        return all(map(os.path.isdir, (self._rollouts, self._checkpoints))) and self.ledger.path.exists()

    def stored_manifest(self) -> Manifest | None:
        """None if this is no run's folder."""
        if not (self.has_manifest or self.is_a_run_s):
            return None
        with self.reading_manifest() as stored:
            return stored | {"config": dict(stored["config"])}

    @contextmanager
    def reading_manifest(self) -> Iterator[Manifest]:
        """What the block misses in it counts as damage too."""
        try:
            with reading(self.manifest):
                stored = json.loads(self.manifest.read_bytes())
                if (version := stored["format_version"]) > FORMAT_VERSION:
                    raise InputError(f"{self.path} is of format {version}. Upgrade Tidemill to open it.")
                yield stored
        except Damaged as damage:
            raise InputError(self._with_mend(damage)) from None

    def data_digests(self) -> dict[str, str]:
        if not self.has_manifest:
            return {}
        with self.reading_manifest() as stored:
            return dict(stored["data_sha256"])

    def changes(self, manifest: Manifest) -> Changes:
        with self.reading_manifest() as stored:
            return find_changes(stored, manifest)

    def last_step(self, manifest: Manifest) -> int:
        """Where the run ends, as far as is known: at `train.steps`, or where it stands if its patience has run out."""
        train, saved = manifest["config"]["train"], self.saved_step()
        if not (saved and train["patience"]) or self.changes(manifest).mended:
            return train["steps"]
        rewards = {step: reward for step, reward in self.held_out_rewards().items() if step <= saved}
        return saved if has_run_out(train["patience"], rewards) else train["steps"]

    def recorded_step(self) -> int:
        return next((line["step"] for line in self._steps()[-1:]), 0)

    def saved_step(self) -> int:
        return max(self.checkpoint_step(), self.model_step())

    def has_stopped_early(self) -> bool:
        """Whether `train.patience` or a callback has ended the run, and it has not gone on since."""
        marker = self._model_marker()
        return bool(marker.get("stopped_early")) and marker["step"] == self.recorded_step()

    def is_finished(self, steps: int, merged: bool) -> bool:
        return self.recorded_step() == steps and self.has_model(steps, merged)

    def has_model(self, step: int, merged: bool) -> bool:
        """A sound one. A merged model has its adapter with it, so it serves where none is asked for."""
        marker = self._model_marker()
        is_there = marker["step"] == step and saved_model.has_any_weights(self.model)
        return is_there and (marker.get("merged", False) or not merged) and not self.model_damage()

    def model_damage(self) -> Damaged | None:
        """It reads the whole model."""
        try:
            if self.model.is_dir():
                verify_model(self.model)
        except Damaged as damage:
            return damage
        return None

    def model_step(self, earlier: Path | None = None) -> int:
        """The step of the saved model, or of an earlier one. 0 if there is none, or it doesn't say."""
        return self._model_marker(earlier)["step"]

    def held_out_rows(self, source: str) -> Path:
        """Where those that were given from Python are kept."""
        return self.path / "tasks" / f"{'-'.join(filter(None, ['eval', source]))}.jsonl"

    def rollouts(self, step: int, split: str) -> Path:
        return self._rollouts / f"{step:06d}-{split}.parquet"

    def rollout_files(self) -> list[tuple[int, str]]:
        """The step and the split of each file of rollouts, oldest first."""
        names = os.listdir(self._rollouts) if self._rollouts.is_dir() else []  # noqa: PTH208
        return sorted((int(found[1]), found[2]) for found in map(_ROLLOUTS.fullmatch, names) if found)

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self._checkpoints.glob("step-*") if path.name[5:].isdecimal()]
        return sorted(found, key=step_of)

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:06d}"

    def checkpoint_step(self) -> int:
        """The step of the last checkpoint, or 0 if there is none."""
        return max(map(step_of, self.checkpoints()), default=0)

    def held_out_rewards(self, lines: list[dict[str, Any]] | None = None) -> dict[int, float]:
        """Those that compare: since the reward's or the workflow's code last changed. `lines` stand for the metrics."""
        first = (self.stored_manifest() or {}).get("code_changed_at", 0)
        return held_out_rewards(line for line in self._steps(lines) if line["step"] >= first)

    def best_step(self) -> int | None:
        """The step of the checkpoint that `train.keep_best` keeps, if that is set."""
        keeps_best = (self.stored_manifest() or {}).get("config", {}).get("train", {}).get("keep_best")
        return best_of(self.held_out_rewards(), map(step_of, self.checkpoints())) if keeps_best else None

    def _steps(self, lines: list[dict[str, Any]] | None = None) -> list[dict[str, Any]]:
        """The metrics are read before they are verified."""
        return [line for line in lines or self.metrics.read() if isinstance(line.get("step"), int)]

    def _model_marker(self, model: Path | None = None) -> dict[str, Any]:
        with suppress(Damaged), reading(marker := (model or self.model) / saved_model.MARKER):
            stored = json.loads(marker.read_bytes())
            return stored | {"step": int(stored["step"])}
        return {"step": 0}

    def _with_mend(self, damage: Damaged) -> str:
        if not (self.is_a_run_s or self.checkpoints()):
            return f"{self.manifest} is damaged, or is not Tidemill's. Delete it. {ELSEWHERE} if it is another's."
        if copies := [copy for each in self.checkpoints() if (copy := each / MANIFEST_COPY).is_file()]:
            return f"{damage} Copy {copies[-1]} to it."
        if self.saved_step():
            return f"{damage} Restore it from a copy, or take it from another run of the same config."
        return f"{damage} The run has saved nothing yet, so empty its folder, and it starts again."


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def read_progress(checkpoint: Path) -> Progress:
    with reading(state := checkpoint / "state.json"):
        return Progress(**json.loads(state.read_bytes()))
