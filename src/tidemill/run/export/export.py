"""An export from start to end. The folder has a model only once all of it is there, and nothing is overwritten."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from tidemill.chat.options import ChatOptions
from tidemill.core.errors import InputError, RunError, first_line
from tidemill.core.text_files import encodable
from tidemill.model.files import ADAPTER_CONFIG, CONFIG, read_json
from tidemill.model.source import find_pretrained
from tidemill.run.export.model_card import model_card
from tidemill.run.folder import durable
from tidemill.run.folder.weights import RunWeights, find_weights
from tidemill.run.monitor.display import Display

# Where rounding errs by more than this share of the training's change, the model may behave otherwise.
_NOTABLE_ERROR = 0.5


def export(
    name: str, folder: Path, display: Display, *, best: bool, as_adapter: bool, dtype: str | None
) -> dict[str, Any]:
    """Returns what `--json` prints."""
    if not (weights := find_weights(name, best=best)):
        raise InputError(f"{name} is no run's folder, and no checkpoint or model of one.")
    rank = weights.manifest["config"]["model"].get("lora", {}).get("rank", 0)
    if as_adapter and not rank:
        raise InputError(f"{name} has trained all its weights, so it has no adapter. Leave out --adapter.")
    if as_adapter and dtype:
        raise InputError("An adapter is written in float32, as it was trained. Leave out --dtype.")
    _warn_of_a_better_step(weights, display)
    with _filling(folder) as scratch, display:
        weights.check_base()
        base = None if as_adapter else _base_folder(weights, is_needed=not dtype)
        # These take seconds, which the faults above needn't wait for.
        from tidemill.run.export.rounding import Rounding
        from tidemill.run.export.writing import write_adapter, write_model

        rounding = Rounding(base, dtype)
        stored = str(rounding.dtype).removeprefix("torch.")
        if as_adapter:
            tokenizer = write_adapter(weights, scratch, display)
            form = f"This is its LoRA adapter, of rank {rank}."
        else:
            tokenizer = write_model(weights, scratch, rounding, display)
            form = f"The weights are in {stored}{f', with a LoRA adapter of rank {rank} merged in' if rank else ''}."
        lists_tools = tokenizer.chat.renderer(ChatOptions()).template.takes_tools
        card = model_card(weights, folder.resolve().name, form, is_adapter=as_adapter, lists_tools=lists_tools)
        (scratch / "README.md").write_text(encodable(card), "utf-8")
        size = sum(file.stat().st_size for file in scratch.rglob("*") if file.is_file())

    if base and "quantization_config" in read_json(base / CONFIG):
        display.warn(f"The base model is quantised, and this one is not: it is in {stored}.")
    if (error := rounding.relative_error or 0) > _NOTABLE_ERROR and (rank or _computed_in(weights) != stored):
        display.warn(
            f"Rounding to {stored} has moved the weights {error:.0%} as far as training did, so this model may do "
            "worse than the run's. Compare the two with tidemill eval --against, or export with "
            f"{'--adapter or ' if rank else ''}--dtype float32."
        )
    about = {"folder": str(folder), "step": weights.step, "base_model": weights.manifest["config"]["model"]["name"]}
    return about | {"adapter": as_adapter, "dtype": stored, "bytes": size, "rounding_error": rounding.relative_error}


def _warn_of_a_better_step(weights: RunWeights, display: Display) -> None:
    if (own := (rewards := weights.run.held_out_rewards()).get(weights.step)) is None:
        return
    this = f"This is step {weights.step}, with a held-out reward of {own:.2f}."
    if (best := weights.run.best_step()) and rewards[best] > own:
        display.warn(f"{this} Step {best} had {rewards[best]:.2f}: for that one, export the run with --best.")
    if rewards.get(0, own) > own:
        display.warn(f"{this} Before training, the model had {rewards[0]:.2f}.")


def _base_folder(weights: RunWeights, *, is_needed: bool) -> Path | None:
    """For its types. Its weights are not downloaded for that."""
    name = weights.manifest["config"]["model"]["name"]
    try:
        return find_pretrained(name, weights=False, may_lack_weights=True).folder
    except InputError as error:
        if is_needed:
            raise InputError(f"The base model's type is not known, so name one with --dtype. {error}") from None
    return None


def _computed_in(weights: RunWeights) -> str:
    """As far as the folder tells, or else `auto`."""
    saved = read_json((weights.run.model if weights.checkpoint else weights.path) / CONFIG)
    return saved.get("dtype") or weights.manifest["config"]["model"]["dtype"]


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Yields where to write. It is within the folder, which may be a mount point or the current one."""
    made = [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
    try:
        if not made and not (folder.is_dir() and all(map(durable.is_partial, folder.iterdir()))):
            raise InputError(f"{folder} is there already, and is no empty folder. Give another.")
        folder.mkdir(parents=True, exist_ok=True)
        durable.remove_partials(folder)
        (scratch := durable.scratch_in(folder)).mkdir()
    except OSError as error:
        raise InputError(f"{folder} can't be written: {error.strerror}. Give another folder.") from None
    try:
        yield scratch
        durable.settle(scratch)
        # Nothing loads the folder without its config.
        for entry in sorted(scratch.iterdir(), key=lambda entry: entry.name in (CONFIG, ADAPTER_CONFIG)):
            entry.rename(folder / entry.name)
    except (OSError, SafetensorError) as error:
        raise RunError(f"Writing to {folder} failed: {first_line(error)}.") from None
    finally:
        durable.remove_partials(folder)
        with suppress(OSError):  # only what is empty goes
            for each in made:
                each.rmdir()
