"""Converting a message's body to JSON-like values and back. Any other type becomes a list that starts with a tag."""

from typing import Any

import msgspec
import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase

from tidemill.store import meta
from tidemill.store.codec.columns import Cells, from_cells, to_cells
from tidemill.store.errors import StoreError
from tidemill.store.protocol.wire import FieldType
from tidemill.store.transferqueue.metadata import BatchMeta, FieldMeta, SampleMeta


def flatten(value: Any) -> Any:
    match value:
        case NonTensorStack():
            return ["stack", *map(flatten, value.tolist())]
        case NonTensorData():
            return ["constant", flatten(value.data), list(value.batch_size)]
        case TensorDictBase():
            return ["tensordict", flatten(dict(value.items())), list(value.batch_size)]
        case torch.Tensor():
            field, sizes, values = to_cells("tensor", value if value.is_nested else value[None])
            return ["tensor", msgspec.to_builtins(field), sizes, values.tobytes()]
        case BatchMeta():
            samples = [flatten(list(vars(sample).values())) for sample in value.samples]
            return ["batch", msgspec.to_builtins(value._native), *samples]
        case FieldMeta():
            return ["field", *map(flatten, vars(value).values())]
        case torch.dtype():
            return ["dtype", str(value).removeprefix("torch.")]
        case torch.Size():
            return ["size", *value]
        case tuple() | list():
            return ["tuple" if isinstance(value, tuple) else "list", *map(flatten, value)]
        case dict():
            return {key: flatten(each) for key, each in value.items()}
    return int(value) if isinstance(value, int) and not isinstance(value, bool) else value


def restore(value: Any) -> Any:
    match value:
        case ["stack", *rows]:
            return NonTensorStack(*map(restore, rows))
        case ["constant", data, batch_size]:
            return NonTensorData(restore(data), batch_size=batch_size)
        case ["tensordict", entries, batch_size]:
            return TensorDict(restore(entries), batch_size=batch_size)
        case ["tensor", field, sizes, bytes(values)]:
            field = msgspec.convert(field, FieldType)
            cells = Cells(field, msgspec.convert(sizes, list[int]), np.frombuffer(values, np.uint8).copy())
            column = from_cells({"tensor": cells}, nested=True)["tensor"]
            return column[0] if field.kind == "dense" else column
        case ["batch", native, *samples]:
            batch = BatchMeta(SampleMeta(*restore(sample)) for sample in samples)
            batch._native = None if native is None else msgspec.convert(native, meta.BatchMeta)
            return batch
        case ["field", *parts]:
            return FieldMeta(*map(restore, parts))
        case ["dtype", str(name)] if isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        case ["size", *sizes]:
            return torch.Size(sizes)
        case ["tuple" | "list" as kind, *items]:
            return (tuple if kind == "tuple" else list)(map(restore, items))
        case list():
            raise StoreError("The message holds something of an unknown kind.")
        case dict():
            return {key: restore(each) for key, each in value.items()}
    return value
