"""The files of a model's folder. Only safetensors count as weights: the older format is a pickle."""

import json
from pathlib import Path

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

_DESCRIPTION = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def description_files(folder: Path) -> list[Path]:
    """Its config and its tokenizer."""
    return sorted({file for pattern in _DESCRIPTION for file in folder.glob(pattern) if file.is_file()})


def has_weights(folder: Path) -> bool:
    if (folder / WEIGHTS).is_file():
        return True
    return bool(shards := shards_of(folder)) and all((folder / shard).is_file() for shard in shards)


def shards_of(folder: Path) -> list[str]:
    """Those that its index names, if it has one that can be read."""
    try:
        return sorted({str(shard) for shard in json.loads((folder / INDEX).read_bytes())["weight_map"].values()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []
