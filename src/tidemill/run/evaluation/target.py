"""What an evaluation is to measure: one or two models, with the config and the tasks to sample them by."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tidemill.core.errors import InputError, quote
from tidemill.core.user_code import forget_user_files
from tidemill.data.config import is_hub_dataset
from tidemill.model.config import LoraConfig
from tidemill.model.source import errors_naming, find_pretrained
from tidemill.run.config import RunConfig, flattened
from tidemill.run.config.file import ConfigSource, load_config, model_name_of, sections_of
from tidemill.run.folder.code_digest import code_references
from tidemill.run.folder.manifest import FROM_PYTHON
from tidemill.run.folder.weights import RunWeights, find_weights
from tidemill.run.inputs.read import Inputs, code_of, only_sampling
from tidemill.run.inputs.sources import to_evaluate
from tidemill.run.result import Result

Named = str | os.PathLike[str] | Result
"""A run, a checkpoint, or a model's folder or hub name."""


@dataclass(frozen=True)
class EvalTarget:
    title: str
    inputs: Inputs
    checkpoint: Path | None
    """If set, its weights are loaded into the config's model."""
    warnings: Sequence[str] = ()


def load_target(
    named: Named,
    config: ConfigSource | None = None,
    data: Any = None,
    reward: Any = None,
    overrides: Sequence[str] = (),
    *,
    best: bool = False,
) -> EvalTarget:
    name = _name_of(named)
    weights = find_weights(name, best=best)
    # With tasks of its own, a run's model is asked as any other is.
    is_bare = not weights or (data is not None and weights.path == Path(name).resolve() and not weights.checkpoint)
    given: dict[str, Any] = {} if weights and not is_bare else {"model.name": name}
    if data is not None:
        given["data.eval"] = Path(data).absolute() if isinstance(data, Path) and not is_hub_dataset(data) else data
    if reward:
        given |= {"reward.name": reward, "reward.args": {}, "reward.parts": {}}

    if config is None and isinstance(named, Result) and named._config:
        config = _inheriting(sections_of(named._config))
    is_stored, warnings = config is None and not is_bare, []
    if config is None and weights and is_stored:
        config = _inheriting(_stored_sections(weights))
    elif config is None and data is None:
        raise InputError(f"{name} is no run's folder, so say what to ask it: with --data FILE, or --config FILE.")
    elif config is None:
        config = {"data": {"train": data}, "reward": {"name": "exact_match"}}
        if weights:
            own = f"without its run's prompts, workflow, reward and limits. For those, name the run, {weights.run.path}"
            warnings.append(f"{name} is evaluated as any model is, {own}.")
    elif isinstance(config, Mapping) and data is not None and not flattened(config).keys() & {"data.train", "mixture"}:
        given["data.train"] = given["data.eval"]  # which a config must have
    if weights and any(each.partition("=")[0].strip() == "model.name" for each in overrides):
        warnings.append(f"--set model.name has no effect, since {name} has its own model.")
    loaded = only_sampling(load_config(config, overrides, given))
    if weights and is_stored:
        _require_what_was_given_from_python(name, weights, loaded)

    if not (held_out := {label: source for label, source in loaded.sources.items() if source.data.eval}):
        raise InputError("The config has no data.eval. Name the tasks with --data FILE.")
    if not all(source.reward.by_key() or source.workflow.may_score for source in held_out.values()):
        raise InputError("The config has no reward. Name one with --reward, such as exact_match.")
    forget_user_files()
    sources = [to_evaluate(label, source) for label, source in held_out.items()]
    target = _target(name, loaded.model.name, weights, Inputs(loaded, sources, code_of(loaded)))
    return replace(target, warnings=warnings)


def with_other_model(target: EvalTarget, named: Named) -> EvalTarget:
    """The same tasks, prompts, reward and limits."""
    name = _name_of(named)
    if not (weights := find_weights(name)):
        with errors_naming("--against"):
            find_pretrained(model_name_of(name), weights=False)
    return _target(name, model_name_of(name), weights, target.inputs)


def _name_of(named: Named) -> str:
    if not isinstance(named, str | os.PathLike | Result) or not str(named):
        raise InputError(
            f"{named!r:.80} can't be evaluated. Name a run, a checkpoint, or a model's folder or hub name."
        )
    return str(named.folder if isinstance(named, Result) else named)


def _target(name: str, model_name: str, weights: RunWeights | None, inputs: Inputs) -> EvalTarget:
    model = replace(inputs.config.model, name=model_name, lora=LoraConfig())
    if weights:
        weights.check_base()
        is_run = weights.path != Path(name).resolve()
        name = f"{name} at step {weights.step}" if is_run else name
        model = replace(model, name=weights.model_name, lora=weights.lora)
    inputs = replace(inputs, config=replace(inputs.config, model=model))
    return EvalTarget(name, inputs, weights.checkpoint if weights else None)


def _stored_sections(weights: RunWeights) -> dict[str, Any]:
    def with_stored_rows(label: str, tables: Mapping[str, Any]) -> dict[str, Any]:
        is_stored = tables["data"].get("eval") == FROM_PYTHON and (rows := weights.run.held_out_rows(label)).is_file()
        return {**tables, "data": tables["data"] | ({"eval": rows} if is_stored else {})}

    # A run's cluster may be long gone, and its blocks are not worth asking for.
    own = {key: section for key, section in weights.manifest["config"].items() if key not in ("cluster", "fleet")}
    mixture = {label: with_stored_rows(label, tables) for label, tables in own.get("mixture", {}).items()}
    return with_stored_rows("", own) | {"mixture": mixture}


def _inheriting(sections: dict[str, Any]) -> dict[str, Any]:
    """Without what a mixture's files have taken from the common sections, so that overriding those reaches them."""

    def own(tables: Mapping[str, Any], common: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in tables.items() if key not in common or value != common[key]}

    sources = sections.get("mixture", {}).items()
    mixture = {label: own(each, sections) | {"data": own(each["data"], sections["data"])} for label, each in sources}
    return sections | {"mixture": mixture}


def _require_what_was_given_from_python(name: str, weights: RunWeights, config: RunConfig) -> None:
    fix = "Give it again, or pass the result of tidemill.train to tidemill.evaluate."
    for source in config.sources.values():
        if isinstance(source.data.eval, Path) and source.data.eval.name == FROM_PYTHON:
            raise InputError(f"{name} was given its held-out rows from Python, and JSON can't hold them. {fix}")
    for key, reference, arguments in code_references(config):
        if arguments and weights.manifest.get("code", {}).get(key, {}).get("has_json_arguments") is False:
            fix = "Give its config with --config, or pass the result of tidemill.train to tidemill.evaluate."
            raise InputError(f"{name} gave {key} arguments that JSON can't hold, so its folder lacks them. {fix}")
        module = reference.rpartition(":")[0] if isinstance(reference, str) else ""
        if module in ("__main__", "functools") or (module and not module.endswith(".py") and "<" in reference):
            raise InputError(f"{name} was given {key} from Python, as {quote(reference)}, which no file has. {fix}")
