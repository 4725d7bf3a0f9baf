"""The experience store: rows of named fields, from many producers to many consumers.

A controller knows which fields of which rows are ready and who has consumed them. Storage units hold the bytes.
Ray places those processes. Clients reach them over TCP, and through shared memory on the same host.
"""

from typing import TYPE_CHECKING

from tidemill.core.lazy import lazy_exports

if TYPE_CHECKING:
    from tidemill.store.client import connect
    from tidemill.store.dataset import Dataset
    from tidemill.store.errors import LostRowsError, StaleRowsError, StoreError, UnavailableError
    from tidemill.store.meta import BatchMeta
    from tidemill.store.samplers import EqualTokens, WholeGroups
    from tidemill.store.server import serve

__all__ = [
    "BatchMeta",
    "Dataset",
    "EqualTokens",
    "LostRowsError",
    "StaleRowsError",
    "StoreError",
    "UnavailableError",
    "WholeGroups",
    "connect",
    "serve",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "client": ["connect"],
        "dataset": ["Dataset"],
        "errors": ["LostRowsError", "StaleRowsError", "StoreError", "UnavailableError"],
        "meta": ["BatchMeta"],
        "samplers": ["EqualTokens", "WholeGroups"],
        "server": ["serve"],
    },
)
