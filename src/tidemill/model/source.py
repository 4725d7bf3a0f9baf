"""Turning a model's name into a folder on this machine."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from tidemill.core.errors import InputError
from tidemill.model.files import CONFIG, has_weights

_ADAPTER_CONFIG = "adapter_config.json"


def find_model(name: str, *, weights: bool) -> Path:
    """The model's folder, with its config and tokenizer. Weights are downloaded only if asked for.

    For an adapter, this is the base model's folder.
    """
    if adapter := find_adapter(name):
        name = _base_model_name(adapter)
    folder = Path(name)
    if not (local := folder.is_absolute() or folder.is_dir()):
        from tidemill.model.hub import download

        folder = download(name, weights=weights)
    if not folder.is_dir():
        raise InputError(f"model.name: no folder {folder}.")
    if not (folder / CONFIG).is_file():
        inner = folder / "model"
        fix = f"Did you mean {inner}?" if inner.is_dir() else "Name a model saved by transformers."
        raise InputError(f"model.name: {name} has no config.json. {fix}")
    if (weights or local) and not has_weights(folder):
        raise InputError(
            f"model.name: {name} lacks its weights in safetensors form. "
            "Load it with transformers and write it to a folder with save_pretrained."
        )
    return folder


def find_adapter(name: str) -> Path | None:
    """The folder, if `name` is one that holds an adapter and no model."""
    folder = Path(name)
    return folder if (folder / _ADAPTER_CONFIG).is_file() and not (folder / CONFIG).is_file() else None


def _base_model_name(adapter: Path) -> str:
    if not (adapter / "adapter_model.safetensors").is_file():
        raise InputError(f"model.name: the adapter in {adapter} lacks its weights in safetensors form.")
    try:
        base = json.loads((adapter / _ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    except (OSError, ValueError, LookupError, TypeError):
        base = None
    if not (base and isinstance(base, str)):
        raise InputError(f"model.name: {adapter / _ADAPTER_CONFIG} has no base_model_name_or_path.")
    return base


@contextlib.contextmanager
def errors_in_section(section: str) -> Iterator[None]:
    """Make the block's errors name `SECTION.name` in place of `model.name`."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace("model.name", f"{section}.name", 1)) from None
