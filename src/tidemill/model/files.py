"""The files of a model's or an adapter's folder. Only safetensors count as weights: the older format is a pickle."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tidemill.core.errors import InputError, first_line

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"
PROCESSOR_TEMPLATE = "chat_template.json"
FILE_BYTES = 4 * 10**9
"""The most weights that are saved in one file, unless one weight has more."""

PROCESSOR_CONFIGS = [
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
]
_VOCABULARIES = [
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "tekken.json",
]
TOKENIZER_FILES = [*_VOCABULARIES, "merges.txt", "emoji.json", "special_tokens_map.json", "added_tokens.json"]
"""With its config and its templates, these make a tokenizer. Each has only some of them."""
BESIDE_TOKENIZER = [GENERATION_CONFIG, PROCESSOR_TEMPLATE, *PROCESSOR_CONFIGS]
"""What belongs to a model, and is saved neither with an adapter's weights nor with a tokenizer."""

_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", f"{NAMED_TEMPLATES}/*.jinja"]
_EMBEDDING = re.compile(
    r"\.(embed_tokens|embeddings?|embed_in|word_embeddings|wte|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
)


def config_and_tokenizer_files(folder: Path, adapter: Path | None = None) -> dict[str, bytes]:
    """All that describes a model, by file name. What was saved with the adapter takes the place of the base's."""
    files = _read(folder)
    if adapter is None:
        return files
    own = _read(adapter)
    own.pop(CONFIG, None)  # the weights are loaded by the base's
    if own.keys() & _VOCABULARIES:  # files of two tokenizers don't make one
        files = {name: data for name, data in files.items() if name not in [*TOKENIZER_FILES, TOKENIZER_CONFIG]}
    has_template = TEMPLATE in own or read_json(adapter / TOKENIZER_CONFIG).get("chat_template")
    if not has_template and (template := processor_template(adapter)):
        own[TEMPLATE] = template.encode()
    if has_template or template:
        files = {name: data for name, data in files.items() if "chat_template" not in name}
    if size := adapter_vocab_size(adapter):
        config = read_json(folder / CONFIG)
        (config.get("text_config") or config)["vocab_size"] = size
        own[CONFIG] = json.dumps(config).encode()
    return files | own


@contextlib.contextmanager
def unpacked(files: Mapping[str, bytes]) -> Iterator[Path]:
    """A temporary folder with these files."""
    with tempfile.TemporaryDirectory(prefix="tidemill-") as scratch:
        Path(scratch, NAMED_TEMPLATES).mkdir()
        for name, data in files.items():
            Path(scratch, name).write_bytes(data)
        yield Path(scratch)


def processor_template(folder: Path) -> str | None:
    """The chat template of a vision model's processor, in either of the places that a tokenizer doesn't look in."""
    found = (read_json(folder / name).get("chat_template") for name in (PROCESSOR_TEMPLATE, PROCESSOR_CONFIGS[0]))
    return next(filter(None, found), None)


def adapter_vocab_size(adapter: Path) -> int | None:
    """The rows of the embeddings that were saved with an adapter, as peft does if they have been resized."""
    try:
        with safe_open(adapter / ADAPTER_WEIGHTS, "numpy") as weights:
            names = filter(_EMBEDDING.search, weights.keys())
            return max((weights.get_slice(name).get_shape()[0] for name in names), default=None)
    except (OSError, SafetensorError) as error:
        raise InputError(f"model.name: the weights in {adapter} can't be loaded: {first_line(error)}") from None


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"model.name: {file} can't be read: {first_line(error)}") from None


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


def _read(folder: Path) -> dict[str, bytes]:
    # With an adapter's config among them, transformers would look for its weights.
    files = (file for each in _PATTERNS for file in folder.glob(each) if file.is_file() and file.name != ADAPTER_CONFIG)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
