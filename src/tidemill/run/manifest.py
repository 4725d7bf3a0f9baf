"""`run.json`: what a run is, and whether a config may resume it."""

import json
import platform
from dataclasses import MISSING
from functools import reduce
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tidemill.core.errors import quote
from tidemill.run.config import all_options
from tidemill.run.inputs import Inputs

FORMAT_VERSION = 1

Manifest = dict[str, Any]


def describe(inputs: Inputs) -> Manifest:
    config: dict[str, dict[str, Any]] = {}
    for key, _ in all_options():
        section, name = key.split(".")
        config.setdefault(section, {})[name] = _plain(reduce(getattr, [section, name], inputs.config))
    return {
        "format_version": FORMAT_VERSION,
        "config": config,
        "data_sha256": {"train": inputs.train.digest, "eval": inputs.eval.digest if inputs.eval else None},
        "versions": {"python": platform.python_version()}
        | {package: version(package) for package in ("tidemill", "torch", "transformers", "ray")},
    }


def differences(stored: Manifest, given: Manifest) -> list[str]:
    """The changes that would alter the run's meaning. Its files may move: task files are known by their rows."""
    found = []
    for key, option in all_options():
        section, name = key.split(".")
        # An option that is newer than the stored run was, in effect, at its default.
        default = option.default if option.default_factory is MISSING else option.default_factory()
        was, now = stored["config"].get(section, {}).get(name, default), given["config"][section][name]
        if key in ("data.train", "data.eval") and was and now:
            if stored["data_sha256"][name] != given["data_sha256"][name]:
                found.append(f"{key} had other rows")
        elif not option.metadata["resumable"] and _portable(key, was) != _portable(key, now):
            found.append(f"{key} was {quote(was)}, and is now {quote(now)}")
    return found


def _portable(key: str, value: Any) -> Any:
    return Path(value).name if key in ("reward.name", "workflow.name") and value else value


def _plain(value: Any) -> Any:
    def name(thing: Any) -> str:
        if isinstance(thing, Path):
            return str(thing)
        named = thing if hasattr(thing, "__qualname__") else type(thing)
        return f"{named.__module__}:{named.__qualname__}"

    return json.loads(json.dumps(value, default=name))
