"""From the values that Arrow gives to those that were written into it. No I/O.

Arrow gives every object of a column every key that any of them has, and fills in nulls. It gives a map as pairs, and
what `datasets` holds as `Json` as text. Graders unpickle `Struct`, so pyarrow is imported only where it is used.
"""

import copy
from collections.abc import Callable
from typing import Any

from tidemill.chat.messages import from_json_text
from tidemill.data.columns import normalized

Restore = Callable[[Any], Any]

_FOR_TEMPLATES = ("tools", "chat_template_kwargs")


class Struct(dict[str, Any]):
    """An object without its null keys. One may have been written as null, so `struct[key]` still gives None for it."""

    null_keys: tuple[str, ...] = ()

    def __missing__(self, key: str) -> None:
        if key not in self.null_keys:
            raise KeyError(key)

    def __eq__(self, other: object) -> bool:
        """An object is equal with those nulls or without them."""
        if not isinstance(other, dict):
            return NotImplemented
        kept = {key: value for key, value in other.items() if value is not None or key not in self.null_keys}
        return dict(self) == kept

    def __ne__(self, other: object) -> bool:
        return not self == other

    def copy(self) -> "Struct":
        return copy.copy(self)


def restorer(column: Any) -> Restore:
    """For an Arrow field, the function that turns each of its values into what was written."""
    return _restorer(column.type, is_plain=normalized(column.name) in _FOR_TEMPLATES)


def _restorer(kind: Any, *, is_plain: bool, is_item: bool = False) -> Restore:
    """What a chat template reads must be plain dicts, since to Jinja a `Struct` would have its null keys defined."""
    import numpy as np
    from pyarrow import types

    if getattr(kind, "extension_name", "") == "arrow.json":
        return from_json_text  # `datasets` stores some text as it is
    if types.is_float32(kind) or types.is_float16(kind):
        narrow = np.float32 if types.is_float32(kind) else np.float16
        return _unless_null(lambda value: float(str(narrow(value))))  # 0.1, and not 0.10000000149
    if types.is_map(kind):
        return _unless_null(_map_restorer(_restorer(kind.item_type, is_plain=is_plain)))
    if types.is_struct(kind):
        return _unless_null(_struct_restorer(kind, is_plain=is_plain, is_item=is_item))
    if kind.num_fields == 1 and hasattr(kind, "value_type"):  # each kind of list
        item = _restorer(kind.value_type, is_plain=is_plain, is_item=True)
        return _unchanged if item is _unchanged else _unless_null(lambda values: list(map(item, values)))
    return _unchanged


def _unless_null(restore: Restore) -> Restore:
    return lambda value: None if value is None else restore(value)


def _struct_restorer(kind: Any, *, is_plain: bool, is_item: bool) -> Restore:
    from pyarrow import types

    is_message = is_item and not is_plain and all(kind.get_field_index(name) >= 0 for name in ("role", "content"))
    is_plain |= is_message
    fields = {field.name: _restorer(field.type, is_plain=is_plain) for field in kind}
    # A key that never has a value can only be there because it was written as null.
    kept = {"content"} if is_message else {field.name for field in kind if types.is_null(field.type)}

    def restore(value: dict[str, Any]) -> dict[str, Any]:
        result = {key: fields[key](item) for key, item in value.items() if item is not None or key in kept}
        if is_plain or len(result) == len(value):
            return result
        struct = Struct(result)
        struct.null_keys = tuple(key for key in value if key not in result)
        return struct

    return restore


def _map_restorer(item: Restore) -> Restore:
    def restore(pairs: list[tuple[Any, Any]]) -> Any:
        pairs = [(key, item(value)) for key, value in pairs]
        fits_json = all(isinstance(key, str | int) for key, _ in pairs) and len(dict(pairs)) == len(pairs)
        return dict(pairs) if fits_json else pairs

    return restore


def _unchanged(value: Any) -> Any:
    return value
