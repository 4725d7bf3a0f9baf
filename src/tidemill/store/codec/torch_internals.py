"""Fast paths for taking jagged tensors apart, and for building them and TensorDicts.

The public calls dispatch in Python, which for a small batch takes longer than the rest of a put or a read. These
functions use private parts of torch and tensordict, and fall back on the public calls in a release that lacks them.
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
    """The ragged axis of `values`, which is also that of each row."""


def split_jagged(column: Any) -> Jagged | None:
    """Returns None unless `column` is a jagged tensor with no gaps between its rows."""
    if not hasattr(column, "offsets") or column.lengths() is not None:
        return None
    try:
        return Jagged(vars(column)["_values"], column.offsets(), column._ragged_idx - 1)
    except (KeyError, AttributeError):
        axis = [isinstance(size, int) for size in column.shape].index(False)
        return Jagged(column.values(), column.offsets(), axis - 1)


def make_jagged(parts: Jagged, lengths: Sequence[int]) -> Tensor:
    longest = max(lengths)  # without it, to_padded_tensor would pad to the sum of the lengths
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


def make_tensordict(entries: dict[str, Any], rows: int) -> Any:
    """The caller guarantees that each entry has `rows` rows."""
    from tensordict import TensorDict

    return getattr(TensorDict, "_new_unsafe", TensorDict)(entries, batch_size=torch.Size([rows]))
