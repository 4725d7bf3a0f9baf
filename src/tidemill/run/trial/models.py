"""The models of a trial, in this process: whatever gives the replies, and those of `[auxiliary]`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tidemill.model.config import ModelConfig
from tidemill.model.source import errors_naming, find_pretrained
from tidemill.run.config import RunConfig
from tidemill.run.folder.base_model import check_base_of_adapter
from tidemill.run.inputs.model_folders import check_keys
from tidemill.run.inputs.read import file_warnings, warnings_by
from tidemill.run.interrupts import InCaller
from tidemill.run.monitor.display import Display
from tidemill.run.trial.plan import Trial
from tidemill.serving.local import with_the_models


@dataclass(frozen=True)
class Models:
    title: str
    policy: Any
    auxiliary: list[Any]


async def load_models(trial: Trial, display: Display, in_caller: InCaller) -> Models:
    """Each kind is imported only if it is used, since a server's replies need no transformers."""
    config = trial.inputs.config
    check_keys(config)
    load: Callable[..., Any] = _at_url if trial.player.url else _from_files
    title, policy = await load(trial, display, in_caller)
    return Models(title, policy, [await _auxiliary(config, label, in_caller) for label in config.auxiliary])


async def _at_url(trial: Trial, display: Display, in_caller: InCaller) -> tuple[str, Any]:
    from tidemill.run.trial.api_model import KEY_VARIABLE, ApiModel

    model = ApiModel(url := str(trial.player.url), os.getenv(KEY_VARIABLE))
    name = await with_the_models(model.choose(trial.player.model, trial.inputs.config.model.name))
    for warning in file_warnings(trial.inputs):
        display.warn(warning)
    return f"{name} at {url}", model


async def _from_files(trial: Trial, display: Display, in_caller: InCaller) -> tuple[str, Any]:
    config, replies = trial.inputs.config, trial.player.replies
    found = await in_caller(lambda: find_pretrained(config.model.name, weights=False, may_lack_weights=bool(replies)))
    from tidemill.model.text import Tokenizer

    tokenizer = Tokenizer(found.folder, config.model.context_length, found.adapter)
    for warning in await warnings_by(tokenizer, trial.inputs):
        display.warn(warning)
    if replies:
        from tidemill.run.trial.scripted_model import ScriptedModel

        return "your replies", ScriptedModel(found.folder, config.model, tokenizer, replies)

    from tidemill.run.actors.learner import Learner

    display.doing("loading the model")
    found = await in_caller(lambda: find_pretrained(config.model.name, weights=True))
    await in_caller(trial.weights.check_base if trial.weights else lambda: check_base_of_adapter(found))
    model, checkpoint = Learner(), trial.weights and trial.weights.checkpoint
    options = replace(config.model, name=str(found.adapter or config.model.name))
    display.model_loaded(await with_the_models(model.load(found.folder, options, config.engine, not checkpoint)))
    if checkpoint:
        await with_the_models(model.load_weights(checkpoint))
    return trial.player.model or config.model.name, model


async def _auxiliary(config: RunConfig, label: str, in_caller: InCaller) -> Any:
    """A local one is loaded when it is first asked."""
    if (each := config.auxiliary[label]).url:
        from tidemill.serving.actors.remote_model import RemoteModel

        await with_the_models(
            (model := RemoteModel(label, each.name, each.url, os.getenv(each.key_variable or ""))).ready()
        )
        return model
    from tidemill.serving.actors.frozen_model import FrozenModel

    with errors_naming(f"auxiliary.{label}.name"):
        found = await in_caller(lambda: find_pretrained(each.name, weights=True))
    device = config.model.device if each.device == "auto" else each.device
    return FrozenModel(found.folder, ModelConfig(name=str(found.adapter or each.name), device=device, dtype=each.dtype))
