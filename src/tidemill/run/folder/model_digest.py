"""Digests of the models that a run starts from, by which a resume knows them again.

Large weights are sampled, from every tensor. Training, merging or converting a model changes the sample.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tidemill.core.errors import InputError, first_line
from tidemill.model import files
from tidemill.model.source import Pretrained, errors_naming, find_pretrained
from tidemill.run.config import RunConfig

SAMPLE_BYTES = 64 * 2**20
_PIECES = 4
_THREADS = 16  # on a network file system, the time goes into waiting
_INCIDENTAL_KEYS = {"transformers_version", "peft_version", "_name_or_path", "base_model_name_or_path", "use_cache"}

ModelDigest = dict[str, Any]


def digest_models(config: RunConfig) -> dict[str, ModelDigest]:
    """By section. One that isn't on this machine is left out, and no weights are downloaded."""
    digests = {}
    for section, model in {"model": config.model, **config.other_models}.items():
        is_served = bool(getattr(model, "url", None))
        if is_served and section != "teacher":
            continue
        try:
            found = find_pretrained(str(model.name), weights=False)
        except InputError:
            continue
        if is_served or files.has_weights(found.folder):
            with errors_naming(f"{section}.name"):
                digests[section] = digest_model(found, with_weights=not is_served)
    return digests


def digest_model(model: Pretrained, *, with_weights: bool = True) -> ModelDigest:
    """`sha256` has a digest for each part, under the name that a message calls it by."""
    folder, adapter = model
    described = files.config_and_tokenizer_files(folder, adapter)
    tokenizer = [*files.TOKENIZER_FILES, files.TOKENIZER_CONFIG]
    digest: ModelDigest = {"folder": str(adapter or folder)}
    try:
        parts = {
            "config": _settings(described[files.CONFIG]),
            "tokenizer": _contents({name: data for name, data in described.items() if name in tokenizer}),
            "chat template": _contents({name: data for name, data in described.items() if "chat_template" in name}),
            "end tokens": json.loads(described.get(files.GENERATION_CONFIG, "{}")).get("eos_token_id"),
        }
        if with_weights:
            is_whole = (folder / files.WEIGHTS).is_file()
            shards = [folder / name for name in ([files.WEIGHTS] if is_whole else files.shard_names(folder))]
            parts["weights"], parts["adapter"] = _tensors(shards), None
            if adapter:
                settings = _settings((adapter / files.ADAPTER_CONFIG).read_bytes())
                if isinstance(targets := settings.get("target_modules"), list):
                    targets.sort()  # peft writes them from a set
                parts["adapter"] = [settings, _tensors([adapter / files.ADAPTER_WEIGHTS])]
                shards.append(adapter / files.ADAPTER_WEIGHTS)
            if sum(shard.stat().st_size for shard in shards) > SAMPLE_BYTES:
                digest["weights_modified"] = max(int(shard.stat().st_mtime) for shard in shards)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"model.name: the files in {adapter or folder} can't be loaded: {first_line(error)}") from None
    sha256 = {name: _sha256(json.dumps(part, sort_keys=True).encode()) for name, part in parts.items()}
    return digest | {"sha256": sha256}


def changed_parts(stored: ModelDigest, given: ModelDigest) -> list[str]:
    return [name for name, digest in given["sha256"].items() if stored["sha256"].get(name, digest) != digest]


def _settings(data: bytes) -> dict[str, Any]:
    return {key: value for key, value in json.loads(data).items() if key not in _INCIDENTAL_KEYS}


def _contents(described: Mapping[str, bytes]) -> dict[str, str]:
    return {name: _sha256(data) for name, data in described.items()}


def _tensors(shards: list[Path]) -> dict[str, Any]:
    """The type, shape and digest of each tensor, whichever shard it is in."""
    with contextlib.ExitStack() as stack:
        tensors = {}
        for shard in shards:
            file = stack.enter_context(shard.open("rb"))
            length = min(int.from_bytes(file.read(8), "little"), shard.stat().st_size)
            for name, entry in json.loads(file.read(length)).items():
                if name != "__metadata__":
                    start, stop = entry["data_offsets"]
                    tensors[name] = (file.fileno(), 8 + length + start, stop - start, entry)
        is_small = sum(size for _, _, size, _ in tensors.values()) <= SAMPLE_BYTES
        piece = SAMPLE_BYTES if is_small else max(1, SAMPLE_BYTES // len(tensors) // _PIECES)

        def sample(name: str) -> list[Any]:
            descriptor, start, size, entry = tensors[name]
            # The first piece is at the start and the last at the end, where the rows of added tokens are.
            offsets = {max(0, size - piece) * index // (_PIECES - 1) for index in range(_PIECES)}
            data = b"".join(os.pread(descriptor, min(piece, size), start + offset) for offset in sorted(offsets))
            return [entry["dtype"], entry["shape"], _sha256(data)]

        with ThreadPoolExecutor(_THREADS) as threads:
            return dict(zip(tensors, threads.map(sample, tensors), strict=True))


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
