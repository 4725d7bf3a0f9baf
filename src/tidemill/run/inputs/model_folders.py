"""The folders of a run's model, its teacher and its auxiliary models. It needs neither Ray nor transformers."""

import os
from dataclasses import dataclass, replace
from functools import partial

from tidemill.core.errors import InputError
from tidemill.model.source import Pretrained, errors_naming, find_pretrained
from tidemill.run.config import RunConfig
from tidemill.run.folder.damage.verifying import refuse_damaged_model
from tidemill.run.folder.saved_model import has_any_weights


@dataclass(frozen=True)
class ModelFolders:
    model: Pretrained
    others: dict[str, Pretrained]
    """The folders of the teacher and the auxiliary models, by section."""


def find_model_folders(config: RunConfig, *, may_lack_weights: bool = False) -> ModelFolders:
    """The folders have their configs and tokenizers, but perhaps no weights yet. By default, a local one has."""
    check_keys(config)
    folders = _find(config, weights=False, may_lack_weights=may_lack_weights)
    for model in (folders.model, *folders.others.values()):
        for folder in filter(has_any_weights, filter(None, model)):
            refuse_damaged_model(folder)
    return folders


def check_keys(config: RunConfig) -> None:
    for label, model in config.auxiliary.items():
        if model.key_variable and not os.environ.get(model.key_variable):
            raise InputError(f"auxiliary.{label}.key_variable names an environment variable that is not set.")


def fetch_weights(config: RunConfig, folders: ModelFolders) -> None:
    if _find(config, weights=True) != folders:
        raise InputError("A model has changed on the hub since it was checked. Run this again.")


def with_adapter_folders(config: RunConfig, folders: ModelFolders) -> RunConfig:
    """The config for the processes that load the models. An adapter on the hub goes by its folder in the cache."""
    names = {section: str(each.adapter) for section, each in folders.others.items() if each.adapter}
    auxiliary = {
        label: replace(each, name=names.get(f"auxiliary.{label}", each.name))
        for label, each in config.auxiliary.items()
    }
    model = replace(config.model, name=str(folders.model.adapter or config.model.name))
    teacher = replace(config.teacher, name=names.get("teacher", config.teacher.name))
    return replace(config, model=model, teacher=teacher, auxiliary=auxiliary)


def _find(config: RunConfig, *, weights: bool, may_lack_weights: bool = False) -> ModelFolders:
    find = partial(find_pretrained, may_lack_weights=may_lack_weights)
    own, others = find(config.model.name, weights=weights), {}
    if config.model.lora.rank and own.adapter:
        fix = "Save that run with model.lora.merge = true, and start from its merged model."
        raise InputError(f"model.name is an adapter, and a new one needs a whole model as its base. {fix}")
    for section, model in config.other_models.items():
        if model.name and (section == "teacher" or not model.url):
            with errors_naming(f"{section}.name"):
                others[section] = find(model.name, weights=weights and not model.url)
    return ModelFolders(own, others)
