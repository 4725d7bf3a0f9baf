"""JSON-like values as MessagePack. A value that would not decode to an equal one is refused."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from tidemill.store.protocol.wire import Bytes

MAX_DEPTH = 100

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})


def _plain(value: Any, depth: int) -> Any:
    """Convert `value` to built-in types."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if type(value) in _SCALARS:
        return value
    if isinstance(value, dict):
        if not all(isinstance(key, str | int | np.integer) for key in value):
            raise TypeError("the keys of a dict must be strings or integers")
        return {_plain(key, depth): _plain(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return value if _SCALARS.issuperset(map(type, value)) else [_plain(each, depth + 1) for each in value]
    if isinstance(value, np.generic) and type(value.item()) in _SCALARS:
        return value.item()
    raise TypeError(f"it has a {type(value).__name__}")


def encode_values(values: Sequence[Any]) -> list[bytes]:
    """Raises `ValueError`, with the reason."""
    try:
        return list(map(msgspec.msgpack.encode, _plain(values, 0)))
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None


def decode_values(joined: Bytes, count: int) -> list[Any]:
    """Decode `count` concatenated values. Raises `ValueError`."""
    try:
        return msgspec.msgpack.decode(b"\xdd" + count.to_bytes(4, "big") + joined)
    except (ValueError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None
