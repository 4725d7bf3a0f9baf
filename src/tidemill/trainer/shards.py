"""The names of a checkpoint's files. It imports no torch, so that a command can verify a checkpoint quickly."""

from pathlib import Path


def shard_name(stem: str, rank: int, ranks: int) -> str:
    return f"{stem}.safetensors" if ranks == 1 else f"{stem}-{rank + 1:05d}-of-{ranks:05d}.safetensors"


def find_shards(folder: Path, stem: str) -> list[Path]:
    """Those that there should be, in the ranks' order. Any shard's name says how many ranks have written."""
    counts = (path.stem.rpartition("-")[2] for path in folder.glob("*-of-*.safetensors"))
    ranks = max((int(count) for count in counts if count.isdecimal()), default=1)
    return [folder / shard_name(stem, rank, ranks) for rank in range(ranks)]
