"""Whether a run may start or resume in a folder. Nothing here changes the folder, or reads a checkpoint's tensors."""

from tidemill.core.errors import InputError, listing
from tidemill.run.folder import durable
from tidemill.run.folder.contents import ELSEWHERE, RunContents, step_of
from tidemill.run.folder.damage import recovery
from tidemill.run.folder.manifest import Manifest, differences

LOCK = ".lock"


def check_folder(run: RunContents, manifest: Manifest) -> list[str]:
    """Returns the changes to warn of."""
    if run.path.exists() and not run.path.is_dir():
        raise InputError(f"{run.path} is a file. {ELSEWHERE}.")
    if not (run.manifest.exists() or run.is_a_run_s):
        entries = run.path.iterdir() if run.path.exists() else []
        if any(entry.name not in (LOCK, ".DS_Store") and not durable.is_partial(entry) for entry in entries):
            raise InputError(f"{run.path} is not empty, and is not a run's folder. {ELSEWHERE}.")
        return []
    with run.reading_manifest() as stored:
        changes = differences(stored, manifest)
    # A run that never recorded anything has nothing to lose to a corrected config.
    if changes and (run.metrics.size or run.checkpoints()):
        further = f" To train on from its weights, set model.name to {run.model}." if run.model_step() else ""
        raise InputError(
            f"{run.path} holds another run: {'; '.join(changes)}. {ELSEWHERE}, or undo that to resume.{further}"
        )
    if run.is_finished(run.last_step(manifest), manifest["config"]["model"]["lora"]["merge"]):
        if damage := recovery.record_damage(run):  # it has no more need of its checkpoints
            raise recovery.refusal(run, damage)
    else:
        _check_progress(run, stored, manifest["config"]["train"]["steps"])
    if run.saved_step():
        return _check_changes(run, stored, manifest)
    return run.changes(manifest).allowed if run.journal.exists() else []


def _check_changes(run: RunContents, stored: Manifest, manifest: Manifest) -> list[str]:
    if (changes := run.changes(manifest)).refused:
        causes = "; ".join(cause for each in changes.refused.values() for cause in each)
        raise InputError(
            f"{run.path} holds another run: {causes}. {ELSEWHERE}, or undo that to resume. "
            f"To resume with the change, delete {listing(changes.refused)} from {run.manifest}."
        )
    was, now = stored["config"]["train"], manifest["config"]["train"]
    stays_stopped = run.has_stopped_early() and all(was[key] == now[key] for key in ("steps", "patience"))
    if changes.mended and (stays_stopped or run.saved_step() >= now["steps"]):
        raise InputError(
            f"{run.path} holds a finished run, and since then {' and '.join(changes.mended)}. {ELSEWHERE} to "
            "train anew, or raise train.steps or train.patience to go on from its weights."
        )
    return changes.allowed + changes.mended


def _check_progress(run: RunContents, stored: Manifest, steps: int) -> None:
    progress, passed_over = recovery.find_resume_point(run, only_lengths=True)
    if progress.step > steps:
        raise InputError(f"{run.path} is already at step {progress.step}, past train.steps. {ELSEWHERE}.")
    if progress.step == steps and progress.left_behind:
        raise InputError(f"{run.path} has left tasks behind for a later step. Raise train.steps above {steps}.")
    is_ahead = run.model_step() > max([progress.step, *map(step_of, passed_over)])
    if (is_ahead or not progress.step) and (damage := run.model_damage()):
        again = f"rename {run.model}" + ("" if progress.step else f" and delete {run.metrics.path}")
        raise InputError(f"{damage} Its checkpoint is gone. Restore it from a copy, or to train it again, {again}.")
    if is_ahead:
        raise InputError(
            f"{run.path} has a model of step {run.model_step()}, but its checkpoint is gone. "
            f"To train it further, set model.name to {run.model}. {ELSEWHERE}."
        )
    if not progress.step and (step := run.recorded_step()):
        every = stored["config"]["train"].get("checkpoint_every", 0)
        if stored.get("has_checkpoint", 0 < every < step):
            raise InputError(
                f"{run.path} has the records of {step} steps, but its checkpoints and its model are gone. "
                f"Restore {run.checkpoint(step).parent}, or delete {run.metrics.path} to train again from the start."
            )
