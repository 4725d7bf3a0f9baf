"""Converting a column, which is one field of a batch of rows, to cells and back.

torch and tensordict take seconds to import. So any mapping of columns can be written, torch is imported only for a
column of tensors or arrays, and tensordict only by `to_tensordict`.
"""

import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tidemill.core.errors import quote
from tidemill.store.codec.values import decode_values, encode_values
from tidemill.store.errors import StoreError
from tidemill.store.protocol.wire import MAX_NAME, MAX_ROW_AXES, Buffer, FieldType

if TYPE_CHECKING:
    from torch import Tensor

Column: TypeAlias = "Tensor | list[Any]"
"""A dense tensor, a list of tensors, or a list of JSON-like values."""

_VALUES = FieldType("values")


class Cells(NamedTuple):
    """A column as the store keeps it: one buffer, and the size of each row's part of it."""

    type: FieldType
    sizes: list[int]
    values: Buffer
    """May be a view of the caller's own memory."""


def to_cells(name: str, column: Any, like: FieldType | None = None) -> Cells:
    """Rows of equal shape don't show which axis is ragged, so they take the ragged axis of `like`, or else axis 0."""
    if not isinstance(name, str) or len(name) > MAX_NAME:
        raise StoreError(f"A field's name is a string of at most {MAX_NAME} characters, and not {name!r:.80}.")
    try:
        cells = _encode(column, like)
    except ValueError as error:
        raise StoreError(f"Field {quote(name)} can't be stored: {error}.") from None
    if len(cells.type.shape) > MAX_ROW_AXES:
        raise StoreError(f"Field {quote(name)} can't be stored: a row may have at most {MAX_ROW_AXES} axes.")
    return cells


@cache
def _tensors() -> Any:
    """The module that needs torch. An import statement would look it up again for every column."""
    return import_module("tidemill.store.codec.tensors")


def _encode(column: Any, like: FieldType | None) -> Cells:
    if isinstance(column, Cells):
        return column
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    if isinstance(column, tensor):
        return _tensors().encode(column, like)
    if isinstance(column, np.ndarray) and column.dtype.kind not in "biufc":
        column = column.tolist()
    if tensordict := sys.modules.get("tensordict"):
        if isinstance(column, tensordict.NonTensorStack | tensordict.NonTensorData):
            column = column.tolist()
        elif isinstance(column, tensordict.TensorDictBase):
            raise ValueError("it is a nested TensorDict. Put the result of flatten_keys()")
    rows = column if isinstance(column, list | tuple) else [column]
    if rows and all(isinstance(each, (np.ndarray, tensor)) for each in rows):
        return _tensors().encode(column, like)
    if rows is not column:
        raise ValueError("it must be a tensor or a list, with an entry for each row")
    try:
        encoded = encode_values(rows)
    except ValueError as error:
        raise ValueError(f"its rows must all be tensors or all JSON-like, but {error}") from None
    return Cells(_VALUES, list(map(len, encoded)), np.frombuffer(b"".join(encoded), np.uint8))


def from_cells(fields: Mapping[str, Cells], *, nested: bool) -> dict[str, Column]:
    """The columns take ownership of the buffers. Rows of different shapes become a `nested` tensor, or else a list."""
    columns: dict[str, Column] = {}
    # Jagged tensors can be added and multiplied only if they share their offsets.
    offsets: dict[tuple[int, ...], Tensor] | None = {} if nested else None
    for name, cells in fields.items():
        try:
            columns[name] = _decode(cells, offsets)
        except (KeyError, ValueError, RuntimeError, TypeError) as error:
            raise StoreError(f"The bytes of field {quote(name)} are not those of {cells.type}: {error}") from None
    return columns


def _decode(cells: Cells, offsets: "dict[tuple[int, ...], Tensor] | None") -> Column:
    if cells.type.kind == "values":
        return decode_values(cells.values.data, len(cells.sizes))
    return _tensors().decode(cells, offsets)


def to_tensordict(fields: Mapping[str, Cells], rows: int) -> Any:
    from tensordict import NonTensorStack

    from tidemill.store.codec.torch_internals import make_tensordict

    columns = from_cells(fields, nested=True).items()
    return make_tensordict(
        {name: NonTensorStack(*each) if isinstance(each, list) else each for name, each in columns}, rows
    )
