"""Quick ways into and out of jagged tensors and TensorDicts.

The public ways go through dispatch in Python, and for a small batch take longer than all the rest of a call. These use
private parts of torch and tensordict, and fall back on the public ways where those parts are gone.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Jagged(NamedTuple):
    values: Tensor
    offsets: Tensor
    axis: int
    """Of `values`, and of a row."""


def take_apart(column: Any) -> Jagged | None:
    """None unless it is a jagged tensor with no gaps between its rows."""
    if not hasattr(column, "offsets") or column.lengths() is not None:
        return None
    try:
        return Jagged(vars(column)["_values"], column.offsets(), column._ragged_idx - 1)
    except (KeyError, AttributeError):
        axis = [isinstance(size, int) for size in column.shape].index(False)
        return Jagged(column.values(), column.offsets(), axis - 1)


def put_together(parts: Jagged, lengths: Sequence[int]) -> Tensor:
    longest = max(lengths)  # without which, padding it would go to the sum of them all
    try:
        from torch.nested._internal import nested_tensor

        tensor = nested_tensor.NestedTensor(parts.values, parts.offsets, _ragged_idx=parts.axis + 1)
        tensor._metadata_cache["max_seqlen"] = _length_marker(longest)
        return tensor
    except (ImportError, AttributeError, TypeError):
        return torch.nested.nested_tensor_from_jagged(
            parts.values, parts.offsets, jagged_dim=parts.axis + 1, max_seqlen=longest
        )


@lru_cache(maxsize=16)
def _length_marker(length: int) -> Tensor:
    marker = torch.empty(length, 0)
    torch._dynamo.mark_dynamic(marker, 0)  # or torch.compile would compile again for each length
    return marker


def tensordict_of(entries: dict[str, Any], rows: int) -> Any:
    """Each entry must have that many rows."""
    from tensordict import TensorDict

    return getattr(TensorDict, "_new_unsafe", TensorDict)(entries, batch_size=torch.Size([rows]))
