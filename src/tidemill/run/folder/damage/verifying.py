"""Whether a checkpoint, a saved model or a record is as it was written. If not, a check raises `Damaged`.

What an earlier release wrote has no checksums. It must then parse, be whole, and hold values that training can give.
"""

import json
from functools import lru_cache
from pathlib import Path

import numpy as np
from safetensors import safe_open

from tidemill.core.errors import InputError
from tidemill.run.folder import durable, saved_model
from tidemill.run.folder.damage.checksums import FILE, Checksum, Checksums, Damaged, reading
from tidemill.trainer.shards import find_shards

_SLOW_TO_READ_BYTES = 2**26


def verify_checkpoint(folder: Path, *, only_lengths: bool = False, only_weights: bool = False) -> None:
    checksums, stems = Checksums.read(folder), ("weights",) if only_weights else ("weights", "optimizer")
    if not checksums.files:
        for shard in [each for stem in stems for each in find_shards(folder, stem)]:
            _verify_header(shard)
            if not only_lengths:
                _verify_values(shard)
        return
    names = [name for name in checksums.files if name.startswith(stems) or not only_weights]
    for name in names:
        checksums.files[name].verify_length(folder / name)
    if not only_lengths:
        checksums.verify_contents(folder, names)


def verify_record(record: durable.JsonLines, length: int, checksum: Checksum | None) -> None:
    """Its first `length` bytes, if there is no checksum."""
    if checksum:
        checksum.verify(record.path)
        return
    with reading(record.path):
        text = record.path.read_bytes()[:length] if length else b""
    if len(text) < length:
        raise Damaged(record.path, f"it has {len(text):,} bytes, and had {length:,}")
    if durable.sound_lines(text) != text:
        raise Damaged(record.path, "some of its lines can't be parsed")


def verify_model(folder: Path) -> None:
    """A user may edit the files beside the weights, so those need only be there and readable."""
    checksums = Checksums.read(folder).files
    own = (file.name for file in folder.iterdir() if file.is_file() and saved_model.is_of_the_model(file.name))
    for name in checksums or own:
        if not (file := folder / name).parent.exists():  # a merged model is whole without its adapter
            continue
        if file.suffix != ".safetensors":
            _verify_text(file)
        elif checksum := checksums.get(name):
            checksum.verify_length(file)
            verify = _verify_once if checksum.bytes > _SLOW_TO_READ_BYTES else _verify_once.__wrapped__
            verify(checksum, file, file.stat().st_ctime_ns)
        else:
            _verify_header(file)


def refuse_damaged_model(folder: Path) -> None:
    """If it is one that Tidemill has saved."""
    try:
        if (folder / saved_model.MARKER).exists():
            verify_model(folder)
    except Damaged as damage:
        meant = f" If the change is meant, delete {folder / FILE}." if (folder / FILE).exists() else ""
        fix = "Restore it from a copy, or repeat its run's command, which writes the last model again."
        raise InputError(f"{damage} {fix}{meant}") from None


@lru_cache(1024)
def _verify_once(checksum: Checksum, file: Path, changed_at: int) -> None:
    """A command asks about its model several times."""
    checksum.verify(file)


def _verify_text(file: Path) -> None:
    with reading(file):
        text = file.read_bytes()
        if file.suffix == ".json":
            json.loads(text)
    if file.suffix == ".jinja" and (not text or b"\0" in text):
        raise Damaged(file, "it is no text")


def _verify_header(file: Path) -> None:
    """safetensors refuses a file that is not as long as its header says."""
    with reading(file):
        file.open("rb").close()  # since safetensors reports any failure to open as a missing file
        with safe_open(file, "np"):
            pass


def _verify_values(shard: Path) -> None:
    with reading(shard), safe_open(shard, "np") as tensors:
        for name in tensors.offset_keys():
            if not np.isfinite(values := tensors.get_tensor(name)).all():
                raise Damaged(shard, f"{name} is not finite")
            if shard.name.startswith("weights") and not values.any() and _has_been_updated(shard, name):
                raise Damaged(shard, f"{name} is all zeros")


def _has_been_updated(weights: Path, name: str) -> bool:
    """Only matrices outside an adapter count. Others may start as zeros, which a learning rate of 0 would keep."""
    if "lora_" in name or not (state := weights.with_name(weights.name.replace("weights", "optimizer"))).exists():
        return False
    with reading(state), safe_open(state, "np") as tensors:
        if (entry := f"{name}/exp_avg_sq") not in tensors.offset_keys():
            return False
        return (squares := tensors.get_tensor(entry)).ndim > 1 and bool(squares.any())
