"""The folders of a run's model, its teacher and its auxiliary models. It needs neither Ray nor transformers."""

import os
from dataclasses import dataclass
from pathlib import Path

from tidemill.core.errors import InputError
from tidemill.model.source import errors_in_section, find_model
from tidemill.run.config import RunConfig


@dataclass(frozen=True)
class ModelFolders:
    model: Path
    others: dict[str, Path]
    """The folders of the teacher and the auxiliary models, by section."""


def find_model_folders(config: RunConfig) -> ModelFolders:
    """The folders have their configs and tokenizers, but perhaps no weights yet."""
    for label, model in config.auxiliary.items():
        if model.key_variable and not os.environ.get(model.key_variable):
            raise InputError(f"auxiliary.{label}.key_variable names an environment variable that is not set.")
    return _find(config, weights=False)


def fetch_weights(config: RunConfig, folders: ModelFolders) -> None:
    if _find(config, weights=True) != folders:
        raise InputError("A model has changed on the hub since it was checked. Run this again.")


def _find(config: RunConfig, *, weights: bool) -> ModelFolders:
    own, others = find_model(config.model.name, weights=weights), {}
    for section, model in config.other_models.items():
        if model.name and (section == "teacher" or not model.url):
            with errors_in_section(section):
                others[section] = find_model(model.name, weights=weights and not model.url)
    return ModelFolders(own, others)
