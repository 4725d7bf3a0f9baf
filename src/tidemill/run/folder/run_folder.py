"""The run folder, format version 1, as a run changes it.

One process locks it at a time, and changes nothing in it before it is known to be this run's. A checkpoint stores the
lengths of the ledger and the metrics, and a resume truncates both to those. So each task and step is there once.
A saved model is never removed, and nor is a file that a user has put here.
"""

import fcntl
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from tidemill.core.errors import InputError
from tidemill.run.folder import durable, saved_model
from tidemill.run.folder.contents import ELSEWHERE, MANIFEST_COPY, Progress, RunContents, read_progress, step_of
from tidemill.run.folder.damage import recovery
from tidemill.run.folder.damage.checksums import Checksum, Checksums, Damaged
from tidemill.run.folder.damage.verifying import verify_checkpoint
from tidemill.run.folder.manifest import Manifest, differences
from tidemill.run.folder.refusals import LOCK, check_folder

__all__ = ["Progress", "RunFolder", "step_of"]

_CHECKPOINT_FILE = re.compile(r"(weights|optimizer)[-0-9of]*\.safetensors|(state|checksums)\.json|run\.json\.bak|\..*")
_AMENDING = threading.Lock()  # a checkpoint is completed on a thread of its own


class RunFolder(RunContents):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._covered: dict[durable.JsonLines, Checksum] = {}
        """How far the last checkpoint has read each record, so that the next reads only what is new."""

    def check(self, manifest: Manifest) -> list[str]:
        """Refuse a folder that this run can't start or resume in. Returns the changes to warn of, and makes none."""
        return check_folder(self, manifest)

    @contextmanager
    def lock(self, manifest: Manifest) -> Iterator[None]:
        """Lock the folder for the block. The kernel releases the lock however this process ends.

        A folder that is made here is removed again if the block leaves nothing in it.
        """
        try:
            self.check(manifest)
            made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / LOCK).open("a")
        except OSError as error:
            raise InputError(f"{self.path} can't be written: {error.strerror}. {ELSEWHERE}.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_ours = os.fstat(lock.fileno()).st_nlink > 0  # or its holder has just removed it
            except BlockingIOError:
                is_ours = False
            if not is_ours:
                raise InputError(f"{self.path} is in use by a run that is still going. {ELSEWHERE}.")
            self.check(manifest)  # again, since another run may have had it until now
            try:
                yield
            finally:
                if made and not self.manifest.exists():
                    with suppress(OSError):
                        (self.path / LOCK).unlink()
                        for folder in made:
                            folder.rmdir()

    def outdates_journal(self, manifest: Manifest) -> bool:
        """Whether there are recorded groups that this config, model or code might not have sampled and scored so.

        Those that a run has diverged on count too, since they would only lead there again.
        """
        if not self.journal.exists():
            return False
        stored, changes = self.stored_manifest() or {}, self.changes(manifest)
        is_compared = all(key in stored for key in ("code", "models")) and not stored.get("diverged")
        rescored = differences(stored, manifest, only="reward.timeout_s")
        return not is_compared or bool(differences(stored, manifest) or changes.refused or changes.mended or rescored)

    def roll_back(self, manifest: Manifest, warn: Callable[[str], None] = warnings.warn) -> Progress:
        """Return the folder to its last sound checkpoint, which is read in full, or to the start."""
        recovery.salvage_records(self, warn)
        progress, passed_over = point = recovery.find_resume_point(self)
        if passed_over:
            recovery.fall_back(self, point, warn)
        if self.model_step() in (0, progress.step) and (damage := self.model_damage()):
            warn(f"{damage} The run writes its model anew when it ends.")
        if self.outdates_journal(manifest):
            self.journal.unlink()
        ranking = self._ranking_under(manifest, progress.step) if progress.step else {}
        durable.write_json(self.manifest, manifest | {"has_checkpoint": bool(progress.step)} | ranking)
        for folder in (self._rollouts, self._checkpoints, self.path):
            folder.mkdir(exist_ok=True)
            durable.remove_partials(folder)
        self.ledger.truncate(progress.ledger_bytes)
        self.metrics.truncate(progress.metrics_bytes)
        self._covered.clear()
        for step, split in self.rollout_files():
            if step > progress.step:
                self.rollouts(step, split).unlink(missing_ok=True)
        if "eval/reward" not in progress.metrics:
            for split in ("eval", "sampled"):
                self.rollouts(progress.step, split).unlink(missing_ok=True)
        return progress

    def mark_diverged(self) -> None:
        """The next start may then change the optimiser's options and the loss."""
        self._amend_manifest("diverged")

    @contextmanager
    def new_checkpoint(
        self, progress: Progress, keep: int, known: Mapping[str, tuple[int, int]] | None = None, *, rotates: bool = True
    ) -> Iterator[Path]:
        """Yields the folder to put the weights in. Older checkpoints go only once this one is complete.

        The block may put the lengths and CRCs of its files into `known`, so that they need not be read back.
        """
        with durable.atomic_write(self.checkpoint(progress.step)) as partial:
            partial.mkdir()
            yield partial
            durable.write_json(partial / "state.json", asdict(progress) | {"keep_checkpoints": keep})
            checksums = Checksums.compute(partial, known)
            for record, length in ((self.ledger, progress.ledger_bytes), (self.metrics, progress.metrics_bytes)):
                record.sync()
                self._covered[record] = self._covered.get(record, Checksum()).extended(record.path, length)
                checksums.records[record.path.name] = self._covered[record]
            checksums.write(partial)
            if stored := self.stored_manifest():
                durable.write_json(partial / MANIFEST_COPY, stored | {"has_checkpoint": True})
        self._amend_manifest("has_checkpoint")
        if rotates:
            self._remove_old_checkpoints(keep)

    @contextmanager
    def new_model(
        self, step: int, merged: bool, say: Callable[[str], None], *, is_early: bool = False
    ) -> Iterator[Path]:
        with durable.atomic_write(self.model) as partial:
            partial.mkdir()
            yield partial
            saved_model.mark_complete(partial, step, merged, is_early=is_early)
            if os.path.lexists(self.model):
                kept = saved_model.set_aside(self.model, self.model_step(), partial)
                say(f"The earlier model is now in {kept}. Delete it if you don't need it.")

    def _amend_manifest(self, flag: str) -> None:
        with _AMENDING:
            if (stored := self.stored_manifest()) and not stored.get(flag):
                durable.write_json(self.manifest, stored | {flag: True})

    def _remove_old_checkpoints(self, keep: int) -> None:
        spared, newer = [self.best_step(), *(self.stored_manifest() or {}).get("earlier_best", [])], 0
        saved = {checkpoint: _progress_of(checkpoint) for checkpoint in reversed(self.checkpoints())}
        interim = [checkpoint for checkpoint, progress in saved.items() if progress.is_interim]
        wanted = [*saved][:1] + interim[: max(0, keep - (len(saved) - len(interim)))]
        for checkpoint, progress in saved.items():
            is_old = checkpoint not in wanted if progress.is_interim else newer >= max(keep, progress.keep_checkpoints)
            newer += not progress.is_interim and _seems_sound(checkpoint)
            is_all_ours = all(_CHECKPOINT_FILE.fullmatch(file.name) for file in checkpoint.iterdir())
            if is_old and is_all_ours and step_of(checkpoint) not in spared:
                durable.remove_folder(checkpoint)

    def _ranking_under(self, manifest: Manifest, step: int) -> Manifest:
        """What `run.json` says of the best checkpoint after a resume. One that loses its rank thereby is kept."""
        stored = self.stored_manifest() or {}
        ranking: Manifest = {key: stored[key] for key in ("code_changed_at", "earlier_best") if key in stored}
        if (is_mended := bool(self.changes(manifest).mended)) or ranking.get("code_changed_at", 0) > step:
            ranking["code_changed_at"] = step + 1
        if (is_mended or not manifest["config"]["train"]["keep_best"]) and (best := self.best_step()):
            ranking["earlier_best"] = [*ranking.get("earlier_best", []), best]
        return ranking


def _seems_sound(checkpoint: Path) -> bool:
    try:
        verify_checkpoint(checkpoint, only_lengths=True)
    except InputError:
        return False
    return True


def _progress_of(checkpoint: Path) -> Progress:
    try:
        return read_progress(checkpoint)
    except Damaged:
        return Progress()
