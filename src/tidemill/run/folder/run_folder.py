"""The run folder, format version 1.

One process locks it at a time, and changes nothing in it before it is known to be this run's. A checkpoint stores the
lengths of the ledger and the metrics, and a resume truncates both to those. So each task and step is there once.
"""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tidemill.core.errors import InputError
from tidemill.run.folder import durable
from tidemill.run.folder.manifest import FORMAT_VERSION, Manifest, differences

_LOCK = ".lock"
_ROLLOUTS = re.compile(r"([0-9]{6,})-(train|eval|sampled)\.parquet")
_ELSEWHERE = "Give another folder with --out"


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

    def __post_init__(self) -> None:
        self.left_behind = {int(number): step for number, step in self.left_behind.items()}  # JSON's keys are text


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.ledger = durable.Journal(path / "ledger.jsonl")
        self.metrics = durable.Journal(path / "metrics.jsonl")
        self.model = path / "model"
        self.blocks = path / "blocks"
        self.servers = path / "servers"
        self._manifest = path / "run.json"
        self._rollouts = path / "rollouts"
        self._checkpoints = path / "checkpoints"

    def check(self, manifest: Manifest) -> None:
        """Refuse a folder that this run can't start or resume in. Changes nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. {_ELSEWHERE}.")
        if not self._manifest.exists():
            entries = self.path.iterdir() if self.path.exists() else []
            if any(entry.name not in (_LOCK, ".DS_Store") and not durable.is_partial(entry) for entry in entries):
                raise InputError(f"{self.path} is not empty, and is not a run's folder. {_ELSEWHERE}.")
            return
        with self._reading(self._manifest):
            changes = differences(self._stored(), manifest)
        # A run that never recorded anything has nothing to lose to a corrected config.
        if changes and (self.metrics.size or self.checkpoints()):
            raise InputError(
                f"{self.path} holds another run: {'; '.join(changes)}. {_ELSEWHERE}, or undo that to resume."
            )
        config = manifest["config"]
        self._check_progress(config["train"]["steps"], config["model"]["lora"]["merge"])

    @contextmanager
    def lock(self, manifest: Manifest) -> Iterator[None]:
        """Lock the folder for the block. The kernel releases the lock however this process ends.

        A folder that is made here is removed again if the block leaves nothing in it.
        """
        try:
            self.check(manifest)
            made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / _LOCK).open("a")
        except OSError as error:
            raise InputError(f"{self.path} can't be written: {error.strerror}. {_ELSEWHERE}.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_ours = os.fstat(lock.fileno()).st_nlink > 0  # or its holder has just removed it
            except BlockingIOError:
                is_ours = False
            if not is_ours:
                raise InputError(f"{self.path} is in use by a run that is still going. {_ELSEWHERE}.")
            self.check(manifest)  # again, since another run may have had it until now
            try:
                yield
            finally:
                if made and not self._manifest.exists():
                    with suppress(OSError):
                        (self.path / _LOCK).unlink()
                        for folder in made:
                            folder.rmdir()

    def is_finished(self, steps: int, merged: bool | None = None) -> bool:
        """If `merged` is given, a LoRA run's model must also have been saved in that form."""
        if merged is not None and self._model_marker().get("merged", False) != merged:
            return False
        with self._reading(self.metrics.path):
            return self.model_step() == steps and [line["step"] for line in self.metrics.read()[-1:]] == [steps]

    def model_step(self) -> int:
        """The step of the saved model, or 0 if there is none."""
        return self._model_marker()["step"]

    def stored_manifest(self) -> Manifest | None:
        """None if this is no run's folder."""
        if not self._manifest.is_file():
            return None
        with self._reading(self._manifest):
            return (stored := self._stored()) | {"config": dict(stored["config"])}

    def roll_back(self, manifest: Manifest) -> Progress:
        """Return the folder to its last checkpoint, or to the start."""
        progress = self._progress()
        durable.write_json(self._manifest, manifest)
        for folder in (self._rollouts, self._checkpoints, self.path):
            folder.mkdir(exist_ok=True)
            durable.remove_partials(folder)
        self.ledger.truncate(progress.ledger_bytes)
        self.metrics.truncate(progress.metrics_bytes)
        for step, split in self.rollout_files():
            if step > progress.step:
                self.rollouts(step, split).unlink(missing_ok=True)
        if "eval/reward" not in progress.metrics:
            for split in ("eval", "sampled"):
                self.rollouts(progress.step, split).unlink(missing_ok=True)
        return progress

    def rollouts(self, step: int, split: str) -> Path:
        return self._rollouts / f"{step:06d}-{split}.parquet"

    def rollout_files(self) -> list[tuple[int, str]]:
        """The step and the split of each file of rollouts, oldest first."""
        names = os.listdir(self._rollouts) if self._rollouts.is_dir() else []  # noqa: PTH208
        return sorted((int(found[1]), found[2]) for found in map(_ROLLOUTS.fullmatch, names) if found)

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self._checkpoints.glob("step-*") if path.name[5:].isdecimal()]
        return sorted(found, key=lambda path: int(path.name[5:]))

    def checkpoint_step(self) -> int:
        """The step of the last checkpoint, or 0 if there is none."""
        return max((int(path.name[5:]) for path in self.checkpoints()), default=0)

    @contextmanager
    def new_checkpoint(self, progress: Progress, keep: int) -> Iterator[Path]:
        """Yields the folder to put the weights in. Older checkpoints go only once this one is complete."""
        self.ledger.sync()
        self.metrics.sync()
        with durable.atomic_write(self._checkpoints / f"step-{progress.step:06d}") as partial:
            partial.mkdir()
            yield partial
            durable.write_json(partial / "state.json", asdict(progress))
        for old in self.checkpoints()[:-keep]:
            durable.remove_folder(old)

    @contextmanager
    def new_model(self, step: int, merged: bool) -> Iterator[Path]:
        with durable.atomic_write(self.model) as partial:
            partial.mkdir()
            yield partial
            durable.write_json(partial / "tidemill.json", {"step": step, "merged": merged})

    def _check_progress(self, steps: int, merged: bool) -> None:
        progress = self._progress()
        if progress.step > steps:
            raise InputError(f"{self.path} is already at step {progress.step}, past train.steps. {_ELSEWHERE}.")
        if progress.step == steps and progress.left_behind:
            raise InputError(f"{self.path} has left tasks behind for a later step. Raise train.steps above {steps}.")
        if self.model_step() > progress.step and not self.is_finished(steps, merged):
            raise InputError(
                f"{self.path} has a model of step {self.model_step()}, but its checkpoint is gone. "
                f"To train it further, set model.name to {self.model}. {_ELSEWHERE}."
            )
        for journal, size in ((self.ledger, progress.ledger_bytes), (self.metrics, progress.metrics_bytes)):
            if journal.size < size:
                raise InputError(f"{journal.path} is shorter than at the last checkpoint. Restore it to resume.")

    def _stored(self) -> Manifest:
        stored = json.loads(self._manifest.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.path} is of format {stored['format_version']}. Upgrade Tidemill to open it.")
        return stored

    def _progress(self) -> Progress:
        if not (checkpoints := self.checkpoints()):
            return Progress()
        with self._reading(state := checkpoints[-1] / "state.json"):
            return Progress(**json.loads(state.read_bytes()))

    def _model_marker(self) -> dict[str, Any]:
        if not (marker := self.model / "tidemill.json").exists():
            return {"step": 0}
        with self._reading(marker):
            stored = json.loads(marker.read_bytes())
            return stored | {"step": int(stored["step"])}

    @contextmanager
    def _reading(self, file: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"{file} is damaged, or is not Tidemill's. {_ELSEWHERE}.") from None
