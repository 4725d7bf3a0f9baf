"""The experience store: rows of named fields, from many producers to many consumers.

A controller knows which fields of which rows are ready and who has consumed them. Storage units hold the bytes.
Ray places those processes, and clients reach them over ZeroMQ.
"""

from typing import TYPE_CHECKING

from tidemill.core.lazy import lazy_exports

if TYPE_CHECKING:
    from tidemill.store.client import connect
    from tidemill.store.meta import BatchMeta
    from tidemill.store.server import serve
    from tidemill.store.wire import StaleRowsError, StoreError

__all__ = ["BatchMeta", "StaleRowsError", "StoreError", "connect", "serve"]

__getattr__ = lazy_exports(
    __name__,
    {"client": ["connect"], "meta": ["BatchMeta"], "server": ["serve"], "wire": ["StaleRowsError", "StoreError"]},
)
