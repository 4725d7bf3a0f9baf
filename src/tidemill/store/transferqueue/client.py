"""verl's client, over a Tidemill store or over a program's own servers."""

from collections.abc import Sequence
from typing import Any

from tidemill.store import meta
from tidemill.store.client import connect
from tidemill.store.errors import StoreError
from tidemill.store.transferqueue.external_servers import ExternalServers
from tidemill.store.transferqueue.messages import ZMQServerInfo
from tidemill.store.transferqueue.metadata import BatchMeta

Infos = ZMQServerInfo | dict[str, ZMQServerInfo]


class _NoStepError(StoreError, AssertionError):
    pass


class _NativeStore:
    def __init__(self, address: str, timeout_s: float) -> None:
        self._client = connect(address)
        self._timeout_s = timeout_s

    def get_meta(self, fields: list[str], size: int, step: int, task_name: str | None) -> BatchMeta:
        return BatchMeta._of(self._client.get_meta(fields, size, step, task_name or "default", self._timeout_s))

    def put(self, data: Any, metadata: BatchMeta | None, step: int | None) -> BatchMeta:
        rows, step = (None, step) if metadata is None else (_native(metadata), None)
        return BatchMeta._of(self._client.put(data, global_step=step, metadata=rows, timeout=self._timeout_s))

    def get_data(self, metadata: BatchMeta) -> Any:
        data = self._client.get_data(rows := _native(metadata))
        if rows.task_name is not None:
            self._client.ack(rows)
        return data

    def clear(self, step: int) -> None:
        self._client.clear(global_step=step)

    def close(self) -> None:
        self._client.close()


def _native(metadata: BatchMeta) -> meta.BatchMeta:
    if metadata._native is None and metadata.size:
        raise StoreError("A Tidemill store takes only the metadata that it gave, and none that is built from samples.")
    return metadata._native or meta.BatchMeta()


class TransferQueueClient:
    def __init__(self, client_id: str, controller_infos: Infos, storage_infos: Infos, *, timeout: float = 60) -> None:
        self.client_id = client_id
        self._controllers, self._storages = (
            {infos.id: infos} if isinstance(infos, ZMQServerInfo) else dict(infos)
            for infos in (controller_infos, storage_infos)
        )
        if not self._controllers:
            raise StoreError("A client needs at least one controller.")
        address = next(iter(self._controllers.values()))._store
        self._servers = (
            _NativeStore(address, timeout)
            if address
            else ExternalServers(client_id, self._controllers, self._storages, timeout)
        )

    def put(self, data: Any, metadata: BatchMeta | None = None, global_step: int | None = None) -> BatchMeta:
        if metadata is None and global_step is None:
            raise _NoStepError("Give put a global_step, for new rows, or metadata, for more fields of existing ones.")
        return self._servers.put(data, metadata, global_step)

    def get_meta(
        self, data_fields: Sequence[str], batch_size: int, global_step: int, *, task_name: str | None = None
    ) -> BatchMeta:
        return self._servers.get_meta(meta.field_names(data_fields), batch_size, global_step, task_name)

    def get_data(self, metadata: BatchMeta) -> Any:
        """On a Tidemill store, this also acknowledges the rows."""
        return self._servers.get_data(metadata)

    def clear(self, global_step: int) -> None:
        self._servers.clear(global_step)

    def close(self) -> None:
        self._servers.close()
