"""The checkpoint that a run resumes from: its latest that is sound, and whose part of the records is too.

What is passed over is kept in `damaged/`, with the records and rollouts of the steps that are thereby undone.
"""

import shutil
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from tidemill.core.errors import InputError
from tidemill.run.folder import durable, saved_model
from tidemill.run.folder.contents import Progress, RunContents, read_progress, step_of
from tidemill.run.folder.damage.checksums import FILE, Checksum, Checksums, Damaged
from tidemill.run.folder.damage.verifying import verify_checkpoint, verify_record


class ResumePoint(NamedTuple):
    progress: Progress
    passed_over: dict[Path, Damaged]
    """The later checkpoints, latest first, each with what is wrong."""


def find_resume_point(run: RunContents, *, only_lengths: bool = False) -> ResumePoint:
    """With `only_lengths`, no tensor is read. Raises if there are checkpoints and none is sound."""
    passed_over: dict[Path, Damaged] = {}
    for checkpoint in reversed(run.checkpoints()):
        try:
            verify_checkpoint(checkpoint, only_lengths=True)
            progress = verified_progress(run, checkpoint)
            verify_checkpoint(checkpoint, only_lengths=only_lengths)
            return ResumePoint(progress, passed_over)
        except Damaged as damage:
            passed_over[checkpoint] = damage
    if damages := list(passed_over.values()):
        raise refusal(run, next((each for each in damages if is_of_a_record(run, each)), damages[0]))
    return ResumePoint(Progress(), {})


def verified_progress(run: RunContents, checkpoint: Path) -> Progress:
    """Raises `Damaged` unless the ledger and the metrics are sound as far as the checkpoint covers them."""
    progress, checksums = _covered(run, checkpoint)
    for record, length in _lengths(run, progress):
        if not _is_to_be_salvaged(record):
            verify_record(record, length, checksums.records.get(record.path.name))
    return progress


def record_damage(run: RunContents) -> Damaged | None:
    """Of the ledger or the metrics, as far as the last checkpoint covers them."""
    try:
        for checkpoint in run.checkpoints()[-1:]:
            verified_progress(run, checkpoint)
    except Damaged as damage:
        return damage if is_of_a_record(run, damage) else None
    return None


def is_of_a_record(run: RunContents, damage: Damaged) -> bool:
    return damage.file in (run.ledger.path, run.metrics.path)


def refusal(run: RunContents, damage: Damaged) -> InputError:
    """For damage that no checkpoint gets round."""
    file = damage.file
    if is_of_a_record(run, damage):
        how = "rename it to" if file.exists() else "put an empty file in its place, named"
        fix = f"or to go on without the lines that are lost, {how} {_given_up(file).name}."
        return InputError(f"{damage} Restore it from a copy, {fix}")
    if file.name == FILE:
        return InputError(f"{damage} Restore it from a copy, or delete it to resume with fewer checks.")
    model = f", and rename {run.model}" if run.model.exists() else ""
    return InputError(
        f"{damage} The run has no sound checkpoint to go back to. Restore the file from a copy. Or, to train again "
        f"from the start, delete {file.parents[1]} and {run.metrics.path}{model}."
    )


def fall_back(run: RunContents, point: ResumePoint, warn: Callable[[str], None]) -> None:
    """Set aside what is later than the point, before a roll-back would delete it."""
    step, kept = point.progress.step, _new_place(run, next(iter(point.passed_over)).name)
    for folder in ("checkpoints", "rollouts"):
        (kept / folder).mkdir(parents=True)
    for record in (run.ledger, run.metrics):
        if record.path.is_file():
            shutil.copyfile(record.path, kept / record.path.name)
    for file in (run.rollouts(*each) for each in run.rollout_files() if each[0] > step):
        file.rename(kept / "rollouts" / file.name)
    if run.model_step() > step:  # or it would pass for the model of the steps that are trained again
        earlier = saved_model.set_aside(run.model, run.model_step())
        warn(f"The model is of a later step than the run goes back to, so it is now in {earlier}.")
    for checkpoint in point.passed_over:
        checkpoint.rename(kept / "checkpoints" / checkpoint.name)
    causes = " ".join(dict.fromkeys(map(str, point.passed_over.values())))
    warn(f"{causes} The run goes back to the checkpoint of step {step}. What came after it is kept in {kept}.")


def salvage_records(run: RunContents, warn: Callable[[str], None]) -> None:
    """Write anew, from its sound lines, each record that a user has given up. The checkpoints then cover those."""
    for record in filter(_is_to_be_salvaged, (run.ledger, run.metrics)):
        text = (given_up := _given_up(record.path)).read_bytes()
        with durable.atomic_write(record.path) as partial:
            partial.write_bytes(durable.sound_lines(text))
        for checkpoint in run.checkpoints():
            try:
                progress, checksums = _covered(run, checkpoint)
            except Damaged:  # which is said if the run comes to need it
                continue
            sound = durable.sound_lines(text[: dict(_lengths(run, progress))[record]])
            checksums.records[record.path.name] = Checksum(len(sound), crc32(sound))
            checksums.write(checkpoint)
        (kept := _new_place(run, record.path.name)).parent.mkdir(exist_ok=True)
        warn(f"{record.path} now has only the sound lines of the damaged file, which is {given_up.rename(kept)}.")


def _covered(run: RunContents, checkpoint: Path) -> tuple[Progress, Checksums]:
    """The lengths of the records are those of their checksums, which a salvage has kept up to date."""
    progress, checksums = read_progress(checkpoint), Checksums.read(checkpoint)
    if progress.step != step_of(checkpoint):
        raise Damaged(checkpoint / "state.json", f"it is of step {progress.step}")
    ledger, metrics = (
        checksums.records.get(record.path.name, Checksum(length)).bytes for record, length in _lengths(run, progress)
    )
    return replace(progress, ledger_bytes=ledger, metrics_bytes=metrics), checksums


def _lengths(run: RunContents, progress: Progress) -> list[tuple[durable.JsonLines, int]]:
    return [(run.ledger, progress.ledger_bytes), (run.metrics, progress.metrics_bytes)]


def _given_up(record: Path) -> Path:
    return record.with_name(f"{record.name}.damaged")


def _is_to_be_salvaged(record: durable.JsonLines) -> bool:
    return _given_up(record.path).is_file() and not record.path.exists()


def _new_place(run: RunContents, name: str) -> Path:
    places = (run.damaged / f"{name}{f'-{number}' if number > 1 else ''}" for number in count(1))
    return next(place for place in places if not place.exists())
