"""`run.json`: what a run is, and whether a config may resume it."""

import json
import platform
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, asdict, fields, is_dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tidemill.core.commands import with_paths
from tidemill.core.errors import listing, quote
from tidemill.core.options import Options
from tidemill.data.config import MemoryRows
from tidemill.run.config import CODE_KEYS, LABELLED, RunConfig, TrainConfig
from tidemill.run.folder.code_digest import digest_code
from tidemill.run.inputs.read import Inputs

FORMAT_VERSION = 1
FROM_PYTHON = "<rows from Python>"
"""In the stored config, in place of a task file's path."""

Manifest = dict[str, Any]

# They may change, and yet bear on what is learnt. An auxiliary model's keys have no section.
_NOTABLE = {
    "model.dtype",
    "teacher.dtype",
    "teacher.url",
    "dtype",
    "url",
    "engine.kind",
    "reward.timeout_s",
    "train.max_staleness",
    "train.take_ready",
    "scheduler.over_rollout.ratio",
}
# They may change once a run has diverged, so that it can go on from its last checkpoint.
_AGAINST_DIVERGENCE = {
    f"train.{name}"
    for name in (
        *("learning_rate", "schedule", "warmup_steps", "weight_decay", "max_grad_norm", "adam_beta1", "adam_beta2"),
        "kl_coefficient",
    )
}


def describe(inputs: Inputs, stored_digests: Mapping[str, str] | None = None) -> Manifest:
    """The digests of its `models` are to be filled in, once they are on this machine.

    A task file that has not changed keeps the digest that the run has stored.
    """
    digests = {}
    for source in inputs.sources:
        for split, file in (("train", source.train), ("eval", source.eval)):
            stored = (stored_digests or {}).get(name := "/".join(filter(None, [source.name, split])))
            digests[name] = file and file.digest
            if file and stored and stored != file.digest and file.had_digest(stored):
                digests[name] = stored
                file.warnings.append(
                    f"{file.path}: the release that began this run changed some of the file's values, such as by "
                    "adding null keys. They are now read as they were written, which may change rewards."
                )
    return {
        "format_version": FORMAT_VERSION,
        "config": _plain(inputs.config),
        "data_sha256": digests,
        "code": digest_code(inputs.config),
        "models": {},
        "held_out_in_training": inputs.leaks,
        "versions": {"python": platform.python_version()}
        | {package: version(package) for package in ("tidemill", "torch", "transformers", "ray")},
    }


def differences(stored: Manifest, given: Manifest, *, resumable: bool = False, only: str | None = None) -> list[str]:
    """The changes of config that would alter the run's meaning, or else the `resumable` ones that deserve a warning.

    `only` leaves out every other option, but not other rows or other labels. Files may move: task files are known by
    their rows, and models by their digests.
    """

    def is_named(key: str, shown: str, may_change: bool, was: Any, now: Any) -> bool:
        if only:
            return key == only
        if stored.get("diverged") and key in _AGAINST_DIVERGENCE:
            return resumable
        if resumable:
            return key in _NOTABLE or (key == "train.steps" and given["config"]["train"]["schedule"] != "constant")
        if key == "workflow.tool_parser" and (was, now) == ("hermes", None):  # the first release's default
            return False
        digests = (each.get("models", {}).get(shown.removesuffix(".name"), {}) for each in (stored, given))
        return not may_change and not all("weights" in digest.get("sha256", {}) for digest in digests)

    def compare(kind: Any, before: Any, after: Any, section: str, under: tuple[str, ...]) -> Iterator[str]:
        """`under` is the table and the label, for a section of a mixture's source or of an auxiliary model."""
        if kind is TrainConfig:
            before = asdict(TrainConfig()) | before  # whose defaults depend on each other
        for option in fields(kind):
            key, shown = section + option.name, ".".join([*under, section + option.name])
            if is_dataclass(option.type):
                yield from compare(option.type, before.get(option.name, {}), after[option.name], f"{key}.", under)
                continue
            # An option that is newer than the stored run was, in effect, at its default.
            default = option.default if option.default_factory is MISSING else option.default_factory()
            was, now = before.get(option.name, default), after[option.name]
            if key in LABELLED and list(was) != list(now):
                yield f"{key} had {listing(was)}, and now has {listing(now)}"
            elif key in LABELLED:
                for name in now:
                    yield from compare(LABELLED[key], was[name], now[name], "", (key, name))
            elif key in ("data.train", "data.eval") and was and now:
                name = "/".join([*under[1:], option.name])
                if not resumable and stored["data_sha256"][name] != given["data_sha256"][name]:
                    yield f"{shown} had other rows"
            elif _portable(key, was, after) != _portable(key, now, after) and is_named(
                key, shown, option.metadata["resumable"], was, now
            ):
                yield f"{shown} was {quote(was)}, and is now {quote(now)}"

    return list(compare(RunConfig, stored["config"], given["config"], "", ()))


def _portable(key: str, value: Any, section: Mapping[str, Any]) -> Any:
    def by_names(command: Any) -> Any:
        is_words = isinstance(command, list)
        return with_paths(command, lambda word: Path(word).name if word[:1] == "/" else word) if is_words else command

    if key == "workflow.command":
        return by_names(value)
    if key == "workflow.mcp_servers":
        return list(map(by_names, value))
    if key == "workflow.args" and section["environment"] == "verifiers":
        return value | {"env": by_names([str(value.get("env"))]), "python": None}
    if key == "reward.parts":
        return {label: part | {"name": Path(part["name"]).name} for label, part in value.items()}
    if key == "workflow.tools":
        return [Path(tool).name for tool in value]
    return Path(value).name if key in CODE_KEYS and value else value


def _plain(value: Any) -> Any:
    def name(thing: Any) -> Any:
        if isinstance(thing, Options):
            return vars(thing)
        if isinstance(thing, MemoryRows):
            return FROM_PYTHON
        if isinstance(thing, Path):
            return str(thing)
        named = thing if hasattr(thing, "__qualname__") else type(thing)
        return f"{named.__module__}:{named.__qualname__}"

    return json.loads(json.dumps(value, default=name))
