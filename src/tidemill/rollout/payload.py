"""Pickling for the trip between the scheduler and a runner, over Ray's own channel.

Each task and each outcome is a payload of its own, so one that can't be packed or unpacked fails alone, and not
the whole call that carries it. Tensors go as their bytes, many times faster than by torch's own pickling. Ray's
references go beside the bytes, where Ray can see and count them.
"""

import io
import operator
import pickle
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import ray
from ray import cloudpickle

Payload = tuple[bytes, tuple[Any, ...]]
"""The bytes and the references. A plain tuple is the quickest to send, and the garbage collector passes over it."""


def pack(value: Any) -> Payload:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.references = []
    pickler.dump(value)
    return buffer.getvalue(), tuple(pickler.references)


def unpack(payload: Payload) -> Any:
    data, references = payload
    if not references:
        return pickle.loads(data)
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.references = references
    return unpickler.load()


def pack_code(code: Any) -> Payload:
    """Packs a class or its name with this process's `sys.path`. A module that can't be imported goes by value."""
    module = sys.modules.get(getattr(code, "__module__", ""))
    if module is None or module.__name__ == "__main__" or _can_be_imported(module.__name__.partition(".")[0]):
        data, references = pack(code)
    else:
        cloudpickle.register_pickle_by_value(module)
        try:
            data, references = pack(code)
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    return pickle.dumps((sys.path, data)), references


class CodePacker:
    """`pack_code` with a cache for the classes of a script or notebook, which take milliseconds to pack.

    One is packed again once any global there, or any attribute of its own, has been given a new value.
    """

    def __init__(self) -> None:
        self._packed: dict[str, tuple[list[Any], Payload]] = {}

    def __call__(self, code: Any) -> Payload:
        if not isinstance(code, type) or code.__module__ != "__main__" or "<locals>" in code.__qualname__:
            return pack_code(code)
        scopes = [sys.modules["__main__"], *code.__mro__]
        values = [code, *(value for scope in scopes for value in vars(scope).values())]
        before, payload = self._packed.get(code.__qualname__, ([], None))
        if payload is None or len(before) != len(values) or not all(map(operator.is_, before, values)):
            self._packed[code.__qualname__] = values, (payload := pack_code(code))
        return payload


@lru_cache(maxsize=64)
def unpack_code(payload: Payload) -> Any:
    search_path, data = pickle.loads(payload[0])
    sys.path += [entry for entry in search_path if entry not in sys.path]
    return unpack((data, payload[1]))


@cache
def _can_be_imported(name: str) -> bool:
    return any(finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))


class _Pickler(cloudpickle.CloudPickler):
    references: list[Any]

    def reducer_override(self, value: Any) -> Any:
        if (torch := sys.modules.get("torch")) and type(value) is torch.Tensor:
            try:
                array = value.numpy()
            except (TypeError, RuntimeError):  # it has a gradient, or a type, layout or device that NumPy lacks
                return NotImplemented
            return _tensor, (bytearray(array.tobytes()), array.dtype.str, array.shape)
        if isinstance(value, ray.ObjectRef):
            self.references.append(value)
            return _reference, (len(self.references) - 1,)
        if value is _tensor or value is _reference:
            return NotImplemented
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    references: tuple[Any, ...]

    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        found = super().find_class(module, name)
        return self.references.__getitem__ if found is _reference else found


def _tensor(data: bytearray, dtype: str, shape: tuple[int, ...]) -> Any:
    import torch

    return torch.from_numpy(np.ndarray(shape, dtype, data))


def _reference(index: int) -> Any:
    raise AssertionError("_Unpickler puts the payload's own references in its place")
