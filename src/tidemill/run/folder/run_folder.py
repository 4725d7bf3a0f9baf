"""The run folder, format version 1.

One process locks it at a time, and changes nothing in it before it is known to be this run's. A checkpoint stores the
lengths of the ledger and the metrics, and a resume truncates both to those. So each task and step is there once.
A saved model is never removed, and nor is a file that a user has put here.
"""

import fcntl
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tidemill.core.errors import InputError, listing
from tidemill.run.folder import durable, saved_model
from tidemill.run.folder.best import best_of, has_run_out, held_out_rewards
from tidemill.run.folder.changes import Changes, find_changes
from tidemill.run.folder.manifest import FORMAT_VERSION, Manifest, differences

_LOCK = ".lock"
_ROLLOUTS = re.compile(r"([0-9]{6,})-(train|eval|sampled)\.parquet")
_CHECKPOINT_FILE = re.compile(r"(weights|optimizer)[-0-9of]*\.safetensors|state\.json|\..*")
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
    keep_checkpoints: int = 0
    """As it was when this checkpoint was written. A resume with a lower number doesn't remove it any sooner."""

    def __post_init__(self) -> None:
        self.left_behind = {int(number): step for number, step in self.left_behind.items()}  # JSON's keys are text


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.ledger = durable.JsonLines(path / "ledger.jsonl")
        self.metrics = durable.JsonLines(path / "metrics.jsonl")
        self.journal = path / "journal.bin"
        self.model = path / "model"
        self.blocks = path / "blocks"
        self.servers = path / "servers"
        self._manifest = path / "run.json"
        self._rollouts = path / "rollouts"
        self._checkpoints = path / "checkpoints"

    @property
    def has_manifest(self) -> bool:
        return os.path.isfile(self._manifest)  # noqa: PTH113

    def data_digests(self) -> dict[str, str]:
        with self._reading(self._manifest):
            return dict(self._stored()["data_sha256"]) if self.has_manifest else {}

    def check(self, manifest: Manifest) -> list[str]:
        """Refuse a folder that this run can't start or resume in. Returns the changes to warn of, and makes none."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. {_ELSEWHERE}.")
        if not self._manifest.exists():
            entries = self.path.iterdir() if self.path.exists() else []
            if any(entry.name not in (_LOCK, ".DS_Store") and not durable.is_partial(entry) for entry in entries):
                raise InputError(f"{self.path} is not empty, and is not a run's folder. {_ELSEWHERE}.")
            return []
        with self._reading(self._manifest):
            changes = differences(self._stored(), manifest)
        # A run that never recorded anything has nothing to lose to a corrected config.
        if changes and (self.metrics.size or self.checkpoints()):
            further = f" To train on from its weights, set model.name to {self.model}." if self.model_step() else ""
            raise InputError(
                f"{self.path} holds another run: {'; '.join(changes)}. {_ELSEWHERE}, or undo that to resume.{further}"
            )
        self._check_progress(manifest)
        return self._check_changes(manifest) if self._saved_step() else []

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

    def last_step(self, manifest: Manifest) -> int:
        """Where the run ends, as far as is known: at `train.steps`, or where it stands if its patience has run out."""
        train, saved = manifest["config"]["train"], self._saved_step()
        if not (saved and train["patience"]) or self._changes(manifest).mended:
            return train["steps"]
        rewards = {step: reward for step, reward in self.held_out_rewards().items() if step <= saved}
        return saved if has_run_out(train["patience"], rewards) else train["steps"]

    def has_stopped_early(self) -> bool:
        """Whether `train.patience` or a callback has ended the run, and it has not gone on since."""
        marker = self._model_marker()
        return bool(marker.get("stopped_early")) and marker["step"] == self._recorded_step()

    def is_finished(self, steps: int, merged: bool) -> bool:
        return self.has_model(steps, merged) and self._recorded_step() == steps

    def has_model(self, step: int, merged: bool) -> bool:
        """A merged model has its adapter with it, so it serves where none is asked for."""
        marker = self._model_marker()
        is_there = marker["step"] == step and saved_model.has_any_weights(self.model)
        return is_there and (marker.get("merged", False) or not merged)

    def model_step(self, earlier: Path | None = None) -> int:
        """The step of the saved model, or of an earlier one. 0 if there is none."""
        return self._model_marker(earlier)["step"]

    def stored_manifest(self) -> Manifest | None:
        """None if this is no run's folder."""
        if not self._manifest.is_file():
            return None
        with self._reading(self._manifest):
            return (stored := self._stored()) | {"config": dict(stored["config"])}

    def outdates_journal(self, manifest: Manifest) -> bool:
        """Whether there are recorded groups that this config, model or code might not have sampled and scored so."""
        if not self.journal.exists():
            return False
        stored, changes = self._stored(), self._changes(manifest)
        is_compared = all(key in stored for key in ("code", "models"))
        return not is_compared or bool(differences(stored, manifest) or changes.refused or changes.mended)

    def roll_back(self, manifest: Manifest) -> Progress:
        """Return the folder to its last checkpoint, or to the start."""
        progress = self._progress()
        if self.outdates_journal(manifest):
            self.journal.unlink()
        ranking = self._ranking_under(manifest, progress.step) if progress.step else {}
        durable.write_json(self._manifest, manifest | {"has_checkpoint": bool(progress.step)} | ranking)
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

    def held_out_rewards(self, *unwritten: dict[str, Any]) -> dict[int, float]:
        """Those that compare: since the reward's or the workflow's code last changed. It takes further lines too."""
        first = (self.stored_manifest() or {}).get("code_changed_at", 0)
        with self._reading(self.metrics.path):
            return held_out_rewards(line for line in [*self.metrics.read(), *unwritten] if line["step"] >= first)

    def best_step(self) -> int | None:
        """The step of the checkpoint that `train.keep_best` keeps, if that is set."""
        keeps_best = (self.stored_manifest() or {}).get("config", {}).get("train", {}).get("keep_best")
        return best_of(self.held_out_rewards(), map(step_of, self.checkpoints())) if keeps_best else None

    @contextmanager
    def new_checkpoint(self, progress: Progress, keep: int) -> Iterator[Path]:
        """Yields the folder to put the weights in. Older checkpoints go only once this one is complete."""
        self.ledger.sync()
        self.metrics.sync()
        with durable.atomic_write(self.checkpoint(progress.step)) as partial:
            partial.mkdir()
            durable.write_json(partial / "state.json", asdict(progress) | {"keep_checkpoints": keep})
            yield partial
        if (stored := self.stored_manifest()) and not stored.get("has_checkpoint"):
            durable.write_json(self._manifest, stored | {"has_checkpoint": True})
        spared = [self.best_step(), *(stored or {}).get("earlier_best", [])]
        for newer, old in enumerate(reversed(self.checkpoints())):
            if newer >= keep and step_of(old) not in spared and _may_be_removed(old, newer):
                durable.remove_folder(old)

    @contextmanager
    def new_model(
        self, step: int, merged: bool, say: Callable[[str], None], *, is_early: bool = False
    ) -> Iterator[Path]:
        with durable.atomic_write(self.model) as partial:
            partial.mkdir()
            yield partial
            durable.write_json(
                partial / "tidemill.json",
                {"step": step, "merged": merged} | ({"stopped_early": True} if is_early else {}),
            )
            if os.path.lexists(self.model):
                kept = saved_model.set_aside(self.model, self.model_step(), partial)
                say(f"The earlier model is now in {kept}. Delete it if you don't need it.")

    def _ranking_under(self, manifest: Manifest, step: int) -> Manifest:
        """What `run.json` says of the best checkpoint after a resume. One that loses its rank thereby is kept."""
        stored = self._stored()
        ranking: Manifest = {key: stored[key] for key in ("code_changed_at", "earlier_best") if key in stored}
        if is_mended := bool(self._changes(manifest).mended):
            ranking["code_changed_at"] = step + 1
        if (is_mended or not manifest["config"]["train"]["keep_best"]) and (best := self.best_step()):
            ranking["earlier_best"] = [*ranking.get("earlier_best", []), best]
        return ranking

    def _saved_step(self) -> int:
        return max(self.checkpoint_step(), self.model_step())

    def _changes(self, manifest: Manifest) -> Changes:
        with self._reading(self._manifest):
            return find_changes(self._stored(), manifest)

    def _check_changes(self, manifest: Manifest) -> list[str]:
        if (changes := self._changes(manifest)).refused:
            causes = "; ".join(cause for each in changes.refused.values() for cause in each)
            raise InputError(
                f"{self.path} holds another run: {causes}. {_ELSEWHERE}, or undo that to resume. "
                f"To resume with the change, delete {listing(changes.refused)} from {self._manifest}."
            )
        was, now = self._stored()["config"]["train"], manifest["config"]["train"]
        stays_stopped = self.has_stopped_early() and all(was[key] == now[key] for key in ("steps", "patience"))
        if changes.mended and (stays_stopped or self._saved_step() >= now["steps"]):
            raise InputError(
                f"{self.path} holds a finished run, and since then {' and '.join(changes.mended)}. {_ELSEWHERE} to "
                "train anew, or raise train.steps or train.patience to go on from its weights."
            )
        return changes.allowed + changes.mended

    def _check_progress(self, manifest: Manifest) -> None:
        progress, config = self._progress(), manifest["config"]
        steps, merged = config["train"]["steps"], config["model"]["lora"]["merge"]
        if progress.step > steps:
            raise InputError(f"{self.path} is already at step {progress.step}, past train.steps. {_ELSEWHERE}.")
        if progress.step == steps and progress.left_behind:
            raise InputError(f"{self.path} has left tasks behind for a later step. Raise train.steps above {steps}.")
        if self.model_step() > progress.step and not self.is_finished(self.last_step(manifest), merged):
            raise InputError(
                f"{self.path} has a model of step {self.model_step()}, but its checkpoint is gone. "
                f"To train it further, set model.name to {self.model}. {_ELSEWHERE}."
            )
        if not progress.step and not self.model_step() and self._has_had_a_checkpoint():
            raise InputError(
                f"{self.path} has the records of {self._recorded_step()} steps, but its checkpoints and its model are "
                f"gone. {_ELSEWHERE}, or delete this one to start over."
            )
        for journal, size in ((self.ledger, progress.ledger_bytes), (self.metrics, progress.metrics_bytes)):
            if journal.size < size:
                raise InputError(f"{journal.path} is shorter than at the last checkpoint. Restore it to resume.")

    def _has_had_a_checkpoint(self) -> bool:
        step = self._recorded_step()
        with self._reading(self._manifest):
            stored = self._stored()
            return step > 0 and stored.get("has_checkpoint", 0 < stored["config"]["train"]["checkpoint_every"] < step)

    def _recorded_step(self) -> int:
        with self._reading(self.metrics.path):
            return next((line["step"] for line in self.metrics.read()[-1:]), 0)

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

    def _model_marker(self, model: Path | None = None) -> dict[str, Any]:
        if not (marker := (model or self.model) / "tidemill.json").exists():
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


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _may_be_removed(checkpoint: Path, newer: int) -> bool:
    """Whether it holds nothing of the user's, and there are as many `newer` ones as its own run kept."""
    try:
        keep = json.loads((checkpoint / "state.json").read_bytes()).get("keep_checkpoints", 0)
    except (OSError, ValueError, AttributeError):
        keep = 0
    return newer >= keep and all(_CHECKPOINT_FILE.fullmatch(file.name) for file in checkpoint.iterdir())
