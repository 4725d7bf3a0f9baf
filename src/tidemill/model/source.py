"""Turning a model's name into a folder on this machine."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tidemill.core.errors import InputError
from tidemill.model.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, has_weights, read_json


class Pretrained(NamedTuple):
    """Where a model is on this machine."""

    folder: Path
    adapter: Path | None = None
    """An adapter that is merged into the model of `folder` on loading."""


def find_pretrained(name: str, *, weights: bool, may_lack_weights: bool = False) -> Pretrained:
    """The model's folder has its config and tokenizer. Its weights are downloaded only if asked for."""
    folder = _folder_of(name, weights)
    if (adapter := find_adapter(str(folder))) and not (adapter / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"model.name: the adapter in {name} lacks its weights in safetensors form.")
    if adapter and not has_weights(adapter):  # a model beside an adapter is its base, as in transformers
        settings = read_json(adapter / ADAPTER_CONFIG)
        if not ((base := settings.get("base_model_name_or_path")) and isinstance(base, str)):
            raise InputError(f"model.name: {adapter / ADAPTER_CONFIG} has no base_model_name_or_path.")
        name, folder = base, _folder_of(base, weights, settings.get("revision"))
        if find_adapter(str(folder)):
            raise InputError(f"model.name: the base of {adapter} is {name}, which holds an adapter too. Merge that.")
    if not (folder / CONFIG).is_file():
        inner = folder / "model"
        fix = f"Did you mean {inner}?" if inner.is_dir() else "Name a model saved by transformers."
        if (folder / "state.json").is_file():
            fix = "If it is a checkpoint, write it as a model with tidemill export."
        raise InputError(f"model.name: {name} has no config.json. {fix}")
    if (weights or (_is_local(name) and not may_lack_weights)) and not has_weights(folder):
        raise InputError(
            f"model.name: {name} lacks its weights in safetensors form. "
            "Load it with transformers and write it to a folder with save_pretrained."
        )
    return Pretrained(folder, adapter)


def find_model(name: str, *, weights: bool) -> Path:
    """The model's folder. For an adapter, this is the base model's."""
    return find_pretrained(name, weights=weights).folder


def find_adapter(name: str) -> Path | None:
    """The folder, if `name` is one that holds an adapter."""
    return Path(name) if Path(name, ADAPTER_CONFIG).is_file() else None


def _is_local(name: str) -> bool:
    return Path(name).is_absolute() or Path(name).is_dir()


def _folder_of(name: str, weights: bool, revision: str | None = None) -> Path:
    if not _is_local(name):
        from tidemill.model.hub import download

        return download(name, weights=weights, revision=revision)
    if not Path(name).is_dir():
        raise InputError(f"model.name: no folder {name}.")
    return Path(name).absolute()


@contextlib.contextmanager
def errors_naming(key: str) -> Iterator[None]:
    """Make the block's errors name that key or flag in place of `model.name`."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace("model.name", key, 1)) from None
