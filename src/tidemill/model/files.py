"""The files of a model's folder. Only safetensors count as weights: the older format is a pickle."""

import json
from pathlib import Path

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

_DESCRIPTION_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def config_and_tokenizer_files(folder: Path) -> list[Path]:
    """The files of the model's config and tokenizer."""
    return sorted({file for pattern in _DESCRIPTION_PATTERNS for file in folder.glob(pattern) if file.is_file()})


def has_weights(folder: Path) -> bool:
    if (folder / WEIGHTS).is_file():
        return True
    return bool(shards := shard_names(folder)) and all((folder / shard).is_file() for shard in shards)


def shard_names(folder: Path) -> list[str]:
    """The shard files that the folder's index names. Empty if it has no readable index."""
    try:
        return sorted({str(shard) for shard in json.loads((folder / INDEX).read_bytes())["weight_map"].values()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []
