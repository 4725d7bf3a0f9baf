"""Converting a column of tensors to cells and back."""

import math
from array import array
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tidemill.store.codec.columns import Cells
from tidemill.store.codec.torch_internals import Jagged, make_jagged, split_jagged
from tidemill.store.protocol.wire import Buffer, FieldType

_NAMES = {each: str(each).removeprefix("torch.") for each in vars(torch).values() if isinstance(each, torch.dtype)}
# Quantized dtypes are left out: making such a tensor from raw bytes crashes torch.
_DTYPES = {name: dtype for dtype, name in _NAMES.items() if not name.startswith("q")}


def encode(column: Any, like: FieldType | None) -> Cells:
    """`column` is a tensor or an array, or a list of those. Raises `ValueError`, with the reason."""
    if isinstance(column, list | tuple):
        return _encode_rows([_from_numpy(row) if isinstance(row, np.ndarray) else row for row in column], like)
    if isinstance(column, np.ndarray):
        column = _from_numpy(column)
    if parts := split_jagged(column):
        return _encode_jagged(parts)
    return _encode_rows(column.unbind(), like) if column.is_nested else _encode_dense(column)


def _encode_dense(column: Tensor) -> Cells:
    if not column.ndim:
        raise ValueError("it needs an entry for each row, and is a single number")
    rows, *shape = column.shape
    sizes = [math.prod(shape) * column.element_size()] * rows
    return Cells(_field_type("dense", column, shape, 0), sizes, _bytes(column))


def _encode_jagged(parts: Jagged) -> Cells:
    values, axis = parts.values, parts.axis
    shape = list(values.shape)
    shape[axis] = -1
    field, offsets = _field_type("ragged", values, shape, axis), parts.offsets.tolist()
    sizes = [(end - start) * field.token_bytes for start, end in pairwise(offsets)]
    first = offsets[0] * field.token_bytes
    return Cells(field, sizes, _bytes_along(values, axis)[first : first + sum(sizes)])


def _encode_rows(rows: Sequence[Any], like: FieldType | None) -> Cells:
    if not rows or not all(isinstance(row, Tensor) and not row.is_nested for row in rows):
        raise ValueError("each of its rows must be one plain tensor")
    if len({(row.dtype, row.ndim) for row in rows}) > 1:
        raise ValueError("its rows differ in their dtype or their number of axes")
    if not rows[0].ndim:
        return _encode_dense(torch.stack(list(rows)))
    shapes = [row.shape for row in rows]
    varying = {axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1}
    if like and like.kind != "dense" and len(like.shape) == len(shapes[0]):
        varying |= {axis for axis, size in enumerate(like.shape) if size < 0}
    axis = min(varying, default=0)
    shape = [-1 if each == axis else size for each, size in enumerate(shapes[0])]
    if len(varying) > 1:
        parts = [np.concatenate([np.array(row.shape, "<i8").view(np.uint8), _bytes(row)]) for row in rows]
        field = FieldType("irregular", _NAMES[rows[0].dtype], (-1,) * len(shape), rows[0].element_size())
    else:
        parts = [_bytes_along(row, axis) for row in rows]
        field = _field_type("ragged", rows[0], shape, axis)
    return Cells(field, list(map(len, parts)), np.concatenate(parts))


def _field_type(kind: Any, tensor: Tensor, shape: list[int], axis: int) -> FieldType:
    token_bytes = math.prod(shape[:axis] + shape[axis + 1 :]) * tensor.element_size()
    return FieldType(kind, _NAMES[tensor.dtype], tuple(shape), max(1, token_bytes))


def _from_numpy(given: np.ndarray[Any, Any]) -> Any:
    if given.dtype.kind not in "biufc":
        return given.tolist()
    try:
        return torch.from_numpy(np.require(given, given.dtype.newbyteorder("="), ["C", "W"]))
    except TypeError:
        raise ValueError(f"torch has no {given.dtype}") from None


def _bytes_along(tensor: Tensor, axis: int) -> Buffer:
    values = _bytes(tensor.movedim(axis, 0) if axis else tensor)
    # If the other axes are empty, one byte per element of this axis records its length.
    return values if len(values) else np.zeros(tensor.shape[axis], np.uint8)


def _bytes(tensor: Tensor) -> Buffer:
    try:
        return tensor.numpy().ravel().view(np.uint8)
    except (TypeError, RuntimeError, ValueError):  # it has a dtype that numpy lacks, or a gradient, or is on a GPU
        pass
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        raise ValueError("sparse, quantized and meta tensors must be made dense first")
    if not (count := tensor.numel()):
        return np.empty(0, np.uint8)
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().as_strided([count], [1])
    return flat.view(torch.uint8).numpy()


def decode(cells: Cells, offsets: dict[tuple[int, ...], Tensor] | None) -> Tensor | list[Tensor]:
    """Rows of different shapes become a list, or a nested tensor if given `offsets`, a cache of offsets by lengths."""
    field, sizes, buffer = cells
    dtype = _DTYPES[field.dtype]
    if field.kind == "dense":
        return _tensor(buffer, dtype, [len(sizes), *field.shape])
    if field.kind == "irregular":
        rows = [
            _decode_irregular(cell, dtype, len(field.shape)) for cell in np.split(buffer, list(accumulate(sizes[:-1])))
        ]
        return rows if offsets is None else torch.nested.as_nested_tensor(rows)
    axis, lengths = field.shape.index(-1), tuple([size // field.token_bytes for size in sizes])
    others = field.shape[:axis] + field.shape[axis + 1 :]
    values = _tensor(buffer[:0] if 0 in others else buffer, dtype, [sum(lengths), *others])
    values = values.movedim(0, axis).contiguous() if axis else values
    if offsets is None:
        return list(values.split_with_sizes(lengths, axis))
    if lengths not in offsets:
        offsets[lengths] = torch.frombuffer(array("q", accumulate(lengths, initial=0)), dtype=torch.int64)
    return make_jagged(Jagged(values, offsets[lengths], axis), lengths)


def _decode_irregular(cell: Buffer, dtype: torch.dtype, axes: int) -> Tensor:
    return _tensor(cell[8 * axes :].copy(), dtype, np.frombuffer(cell, "<i8", axes).tolist())


def _tensor(buffer: Buffer, dtype: torch.dtype, shape: list[int]) -> Tensor:
    flat = torch.frombuffer(buffer, dtype=dtype) if len(buffer) else torch.empty(0, dtype=dtype)
    return flat if [flat.numel()] == shape else flat.view(shape)
