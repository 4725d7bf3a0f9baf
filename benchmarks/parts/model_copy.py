"""A copy of SmolLM2 that never ends an answer, so that every side samples exactly as many tokens as it may.

The weights and the prompts' ids are the original's. But the id that ends a turn becomes an ordinary character, since
both Tidemill and TRL stop at a special token that ends a turn in the template. The end token gets an id beyond the
model's vocabulary, which can't be sampled.
"""

import json
import re
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

_END = "<|im_end|>"
# ASCII's "end of transmission", which the vocabulary lacks, and how a byte-level tokenizer spells it.
_CHARACTER, _SPELLING = "\x04", "Ą"


def endless_copy(source: Path, folder: Path, layers: int | None = None) -> Path:
    """With `layers`, it has only that many of the first."""

    def read(name: str) -> Any:
        return json.loads((source / f"{name}.json").read_text())

    config, tokenizer, options = read("config"), read("tokenizer"), read("tokenizer_config")
    vocabulary, unreachable = tokenizer["model"]["vocab"], config["vocab_size"]
    vocabulary[_SPELLING], vocabulary[_END] = vocabulary[_END], unreachable
    next(token for token in tokenizer["added_tokens"] if token["content"] == _END)["id"] = unreachable
    del options["added_tokens_decoder"]
    template = options["chat_template"].replace(_END, _CHARACTER)
    files = {
        "config": config | {"eos_token_id": None, "num_hidden_layers": layers or config["num_hidden_layers"]},
        "tokenizer": tokenizer,
        "tokenizer_config": options | {"chat_template": template, "pad_token": options["unk_token"]},
    }
    folder.mkdir()
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    if layers:
        _save_first_layers(source / "model.safetensors", folder / "model.safetensors", layers)
    else:
        (folder / "model.safetensors").symlink_to(source / "model.safetensors")
    return folder


def _save_first_layers(source: Path, target: Path, layers: int) -> None:
    def is_kept(name: str) -> bool:
        return not (found := re.search(r"layers\.(\d+)", name)) or int(found[1]) < layers

    save_file({name: each for name, each in load_file(source).items() if is_kept(name)}, target, {"format": "pt"})
