"""Between a field's values and the bytes of each of its rows.

tensordict takes seconds to import, which a runner can't afford. So any mapping of columns can be written, and only
`to_tensordict` imports it.
"""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import torch

from tidemill.store.wire import Bytes, FieldType, StoreError, encode

Column = torch.Tensor | list[Any]
"""A dense tensor, a list of tensors that differ in their first axis, or a list of JSON-like values."""

_DTYPES = {str(each).removeprefix("torch."): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


def to_cells(name: str, column: Any) -> tuple[FieldType, list[Bytes]]:
    if isinstance(column, torch.Tensor) and not column.is_nested and column.ndim:
        values, size = _bytes(column), math.prod(column.shape[1:]) * column.element_size()
        return _type("dense", column), [values[row * size : (row + 1) * size] for row in range(len(column))]
    if isinstance(column, torch.Tensor) and column.is_nested:
        column = column.unbind()
    elif hasattr(column, "tolist"):  # tensordict's stacks of other things than tensors
        column = column.tolist()
    if not isinstance(column, list | tuple):
        raise StoreError(f'Field "{name}" must be a tensor or a list, with an entry for each row.')
    if column and all(isinstance(row, torch.Tensor) and row.ndim for row in column):
        if len(types := {_type("ragged", row) for row in column}) > 1:
            raise StoreError(f'The rows of field "{name}" may differ only in the length of their first axis.')
        return types.pop(), [_bytes(row) for row in column]
    try:
        return FieldType("values"), [encode(value) for value in column]
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise StoreError(f'Field "{name}" holds something that is neither a tensor nor JSON-like: {error}') from None


def from_cells(field: FieldType, cells: Sequence[Bytes]) -> Column:
    """A column in memory of its own."""
    if field.kind == "values":
        return [msgspec.msgpack.decode(cell) for cell in cells]
    dtype, joined = _DTYPES[field.dtype], bytearray().join(cells)
    values = torch.frombuffer(joined, dtype=dtype) if joined else torch.empty(0, dtype=dtype)
    if field.kind == "dense":
        return values.view(len(cells), *field.shape)
    lengths = [len(cell) // max(1, math.prod(field.shape) * dtype.itemsize) for cell in cells]
    return list(values.view(sum(lengths), *field.shape).split(lengths))


def to_tensordict(types: dict[str, FieldType], columns: dict[str, Column], rows: int) -> Any:
    from tensordict import NonTensorData, NonTensorStack, TensorDict

    def entry(name: str, column: Column) -> Any:
        if types[name].kind == "values":
            return NonTensorStack(*(NonTensorData(value) for value in column))
        return column if types[name].kind == "dense" else torch.nested.as_nested_tensor(column, layout=torch.jagged)

    return TensorDict({name: entry(name, column) for name, column in columns.items()}, batch_size=[rows])


def _type(kind: Any, tensor: torch.Tensor) -> FieldType:
    return FieldType(kind, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape[1:]))


def _bytes(tensor: torch.Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(b"")
    flat = tensor.detach().cpu().resolve_conj().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data
