"""A checkpoint or an adapter is the trained model only on the base that it was trained on."""

from tidemill.core.errors import InputError
from tidemill.model.files import has_weights
from tidemill.model.source import Pretrained
from tidemill.run.folder.model_digest import changed_parts, digest_model
from tidemill.run.folder.run_folder import RunFolder


def check_base(run: RunFolder, base: Pretrained, *, is_adapter: bool) -> None:
    if not (stored := (run.stored_manifest() or {}).get("models", {}).get("model")):
        return
    parts = changed_parts(stored, digest_model(base._replace(adapter=None) if is_adapter else base))
    # A saved adapter has its own tokenizer.
    if parts := [part for part in parts if not is_adapter or part in ("weights", "config")]:
        raise InputError(
            f"{run.path} was trained on {stored['folder']}, and {base.folder} differs in its {' and '.join(parts)}. "
            "If a run has written that anew, the earlier model is beside it. Undo the change, or to go on with it, "
            f'delete "models" from {run.path / "run.json"}.'
        )


def check_base_of_adapter(model: Pretrained) -> None:
    """Only an adapter that is still in its run's folder has a record of its base."""
    if model.adapter and model.adapter != model.folder and has_weights(model.folder):
        saved = model.adapter.parent if model.adapter.name == "adapter" else model.adapter
        if (run := RunFolder(saved.parent)).has_manifest and saved.name.startswith(run.model.name):
            check_base(run, model, is_adapter=True)
