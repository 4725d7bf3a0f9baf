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
from tidemill.run.config import RunConfig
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
        config = sections_of(named._config)
    is_stored = config is None and not is_bare
    if config is None and weights and is_stored:
        config = _stored_sections(weights)
    elif config is None and data is None:
        raise InputError(f"{name} is no run's folder, so say what to ask it: with --data FILE, or --config FILE.")
    elif config is None:
        config = {"data": {"train": data}, "reward": {"name": "exact_match"}}
    loaded = only_sampling(load_config(config, overrides, given))
    if is_stored:
        _require_what_was_given_from_python(name, loaded)

    if not (held_out := {label: source for label, source in loaded.sources.items() if source.data.eval}):
        raise InputError("The config has no data.eval. Name the tasks with --data FILE.")
    if not all(source.reward.by_key() or source.workflow.may_score for source in held_out.values()):
        raise InputError("The config has no reward. Name one with --reward, such as exact_match.")
    forget_user_files()
    sources = [to_evaluate(label, source) for label, source in held_out.items()]
    return _target(name, loaded.model.name, weights, Inputs(loaded, sources, code_of(loaded)))


def with_other_model(target: EvalTarget, named: Named) -> EvalTarget:
    """The same tasks, prompts, reward and limits."""
    name = _name_of(named)
    return _target(name, model_name_of(name), find_weights(name), target.inputs)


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


def _require_what_was_given_from_python(name: str, config: RunConfig) -> None:
    fix = "Give it again, or pass the result of tidemill.train to tidemill.evaluate."
    for source in config.sources.values():
        if isinstance(source.data.eval, Path) and source.data.eval.name == FROM_PYTHON:
            raise InputError(f"{name} was given its held-out rows from Python, and JSON can't hold them. {fix}")
    for key, reference, _ in code_references(config):
        module = reference.rpartition(":")[0] if isinstance(reference, str) else ""
        if module in ("__main__", "functools") or (module and not module.endswith(".py") and "<" in reference):
            raise InputError(f"{name} was given {key} from Python, as {quote(reference)}, which no file has. {fix}")
