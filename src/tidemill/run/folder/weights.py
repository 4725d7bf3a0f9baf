"""The weights that a path names: a run's latest or best, one of its checkpoints, or one of its saved models.

They are verified. Damaged ones are refused, since any others would not be the weights that were asked for.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from tidemill.core.errors import InputError, listing
from tidemill.model.config import LoraConfig
from tidemill.model.source import find_adapter, find_pretrained
from tidemill.run.folder.base_model import check_base
from tidemill.run.folder.damage import recovery
from tidemill.run.folder.damage.checksums import Damaged
from tidemill.run.folder.damage.verifying import refuse_damaged_model, verify_checkpoint
from tidemill.run.folder.manifest import Manifest
from tidemill.run.folder.run_folder import RunFolder, step_of


@dataclass(frozen=True)
class RunWeights:
    run: RunFolder
    manifest: Manifest
    step: int
    path: Path
    """A checkpoint or a saved model."""

    @property
    def checkpoint(self) -> Path | None:
        return self.path if self.path.parent.name == "checkpoints" and self.path.parent != self.run.path else None

    @property
    def model_name(self) -> str:
        """The model to load. A checkpoint's weights then go into it."""
        return self.manifest["config"]["model"]["name"] if self.checkpoint else str(self.path)

    @property
    def lora(self) -> LoraConfig:
        """The adapter that the model needs, to take the checkpoint."""
        return LoraConfig(**self.manifest["config"]["model"].get("lora", {})) if self.checkpoint else LoraConfig()

    def check_base(self) -> None:
        """Fetch the model that these weights go on, if they aren't whole, and refuse it if it has changed."""
        if self.checkpoint or find_adapter(self.model_name):
            check_base(self.run, find_pretrained(self.model_name, weights=True), is_adapter=not self.checkpoint)


def find_weights(name: str | os.PathLike[str], *, best: bool = False) -> RunWeights | None:
    """None if the name is of no run's, as for a model on the hub."""
    if (weights := _find(name, best=best)) and weights.checkpoint:
        try:
            verify_checkpoint(weights.checkpoint, only_weights=True)
        except Damaged as damage:
            others = [each for each in weights.run.checkpoints() if each != weights.checkpoint]
            instead = f", or name another checkpoint, such as {others[-1]}" if others else ""
            raise InputError(f"{damage} Restore it from a copy{instead}.") from None
    elif weights:
        refuse_damaged_model(weights.path)
    return weights


def _find(name: str | os.PathLike[str], *, best: bool) -> RunWeights | None:
    path = Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111
    if manifest := (run := RunFolder(path)).stored_manifest():
        return RunWeights(run, manifest, *(_best(run) if best else _latest(run)))
    if best:
        raise InputError(f"{name} is no run's folder, so it has no best checkpoint.")
    if path.parent.name == "checkpoints" and (manifest := (run := RunFolder(path.parents[1])).stored_manifest()):
        if path not in (kept := run.checkpoints()):
            raise InputError(f"There is no checkpoint {name}. The run has {listing(each.name for each in kept)}.")
        return RunWeights(run, manifest, step_of(path), path)
    run = RunFolder(path.parent)
    if path.name.startswith(run.model.name) and run.has_manifest and (step := run.model_step(path)):
        return RunWeights(run, run.stored_manifest() or {}, step, path)
    if os.path.isfile(path / "state.json") and any(path.glob("weights*.safetensors")):  # noqa: PTH113
        raise InputError(f"{name} is a checkpoint outside its run's folder. Put it back into that one's checkpoints/.")
    return None


def _latest(run: RunFolder) -> tuple[int, Path]:
    if run.model_step() >= max(1, run.checkpoint_step()):
        return run.model_step(), run.model
    if not run.model_step() and (damage := run.model_damage()):  # so its step is not known
        raise InputError(f"{damage} Restore it from a copy, or repeat the run's command, which writes it again.")
    if not (checkpoints := run.checkpoints()):
        raise InputError(f"{run.path} has no model or checkpoint yet.")
    return step_of(checkpoints[-1]), checkpoints[-1]


def _best(run: RunFolder) -> tuple[int, Path]:
    if (damage := recovery.record_damage(run)) and damage.file == run.metrics.path:
        raise InputError(f"{damage} Restore it from a copy, or name a checkpoint in place of --best.")
    if not (step := run.best_step()):
        kept = listing(each.name for each in run.checkpoints())
        raise InputError(f"{run.path} has no best checkpoint, which takes train.keep_best. Its checkpoints: {kept}.")
    return step, run.model if step == run.model_step() else run.checkpoint(step)
