"""A field's values as the store keeps them: one buffer, and the size of each row's part of it.

dense      every row has the same shape
ragged     one axis varies; it comes first in the cell
irregular  several vary; each cell starts with its shape, as int64s
values     MessagePack
"""

from typing import NamedTuple

from tidemill.store.arena import Buffer
from tidemill.store.wire import FieldType


class Cells(NamedTuple):
    type: FieldType
    sizes: list[int]
    values: Buffer
    """It may be the caller's own memory."""
