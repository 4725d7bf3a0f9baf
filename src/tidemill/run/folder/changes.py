"""What has changed since a run was last started, though its config may resume it: models, code and libraries.

What `run.json` has no digest of is not compared. That is so for the runs of earlier releases, and it is how a user who
means a change goes on.
"""

from dataclasses import dataclass, field
from pathlib import Path

from tidemill.run.folder.manifest import Manifest, differences
from tidemill.run.folder.model_digest import changed_parts

# A teacher only scores the student's ids.
_NOT_FOR_A_TEACHER = ("chat template", "end tokens")


@dataclass
class Changes:
    refused: dict[str, list[str]] = field(default_factory=dict)
    """By the entry of `run.json` that they differ from."""
    allowed: list[str] = field(default_factory=list)
    mended: list[str] = field(default_factory=list)
    """Changes of a reward or a workflow, which are allowed while there are steps left to train with them."""


def find_changes(stored: Manifest, given: Manifest) -> Changes:
    changes = Changes(allowed=differences(stored, given, resumable=True))
    _compare_models(stored, given, changes)
    _compare_code(stored, given, changes)
    for package in ("tidemill", "transformers"):
        if (was := stored.get("versions", {}).get(package)) not in (None, now := given["versions"][package]):
            changes.allowed.append(f"{package} was at version {was}, and is now at {now}")
    return changes


def _compare_models(stored: Manifest, given: Manifest, changes: Changes) -> None:
    for section, now in given["models"].items():
        if not (was := stored.get("models", {}).get(section)):
            continue
        parts = [part for part in changed_parts(was, now) if section != "teacher" or part not in _NOT_FOR_A_TEACHER]
        has_moved = was["folder"] != now["folder"]
        if parts:
            places = f"is now {now['folder']} and was {was['folder']}" if has_moved else f"is {now['folder']}"
            changes.refused.setdefault("models", []).append(
                f"the model of {section}.name, which {places}, has changed in its {' and '.join(parts)}"
            )
        elif not has_moved and len({each.get("weights_modified") for each in (was, now)} - {None}) > 1:
            changes.allowed.append(
                f"the weights of {section}.name were written again, though a sample of them is equal"
            )


def _compare_code(stored: Manifest, given: Manifest, changes: Changes) -> None:
    # Each minor version of Python compiles to other bytecode.
    pythons = [each.get("versions", {}).get("python", "").rpartition(".")[0] for each in (stored, given)]
    for key, now in given["code"].items():
        if not (was := stored.get("code", {}).get(key)):
            continue
        refusal = None
        if was["arguments_sha256"] != now["arguments_sha256"]:
            refusal = f"{key} has other arguments, or is a partial of another function"
        elif pythons[0] != pythons[1]:
            changes.allowed.append(f"the code of {key} can't be compared with that under Python {pythons[0]}")
        elif was["sha256"] == now["sha256"]:
            continue
        elif _are_two_files(was["file"], now["file"]):
            refusal = f"{key} was in {was['file']}, which is still there, and is now other code in {now['file']}"
        elif key.startswith("train.") and stored.get("diverged"):
            changes.allowed.append(f"the code of {key} has changed")
        elif key.startswith("train."):
            refusal = f"the code of {key} has changed"
        else:  # a reward or a workflow may be mended
            place = f" in {now['file']}" if now["file"] else ""
            changes.mended.append(f"the code of {key}{place} has changed")
        if refusal:
            changes.refused.setdefault("code", []).append(refusal)


def _are_two_files(was: str | None, now: str | None) -> bool:
    """Whether the code has neither moved nor been edited, but another file has taken its place in the config."""
    return bool(was and now and Path(was).is_file() and Path(was).read_bytes() != Path(now).read_bytes())
