"""verl's protocol, for a program that brings its own controller and units.

Their replies carry no request id, so each request has its own socket, and a late reply is dropped.
"""

from itertools import chain
from typing import Any

import torch
import zmq
from tensordict import TensorDict

from tidemill.core.errors import quote
from tidemill.store.codec.columns import Column, from_cells, to_cells, to_tensordict
from tidemill.store.errors import StoreError, UnavailableError
from tidemill.store.protocol.heartbeats import open_socket
from tidemill.store.transferqueue.messages import PORTS, ZMQMessage, ZMQRequestType, ZMQServerInfo
from tidemill.store.transferqueue.metadata import BatchMeta


class ExternalServers:
    def __init__(
        self,
        client_id: str,
        controllers: dict[str, ZMQServerInfo],
        storages: dict[str, ZMQServerInfo],
        timeout_s: float,
    ) -> None:
        self._client_id = client_id
        self._servers = {"controller": controllers, "storage": storages}
        self._timeout_s = timeout_s

    def get_meta(
        self, fields: list[str], size: int, step: int, task_name: str | None, mode: str = "fetch"
    ) -> BatchMeta:
        body = {"data_fields": fields, "batch_size": size, "global_step": step, "task_name": task_name, "mode": mode}
        return self._ask("controller", next(iter(self._servers["controller"])), "GET_META", body)["metadata"]

    def put(self, data: Any, metadata: BatchMeta | None, step: int | None) -> BatchMeta:
        columns = _columns(dict(data.items()))
        if len(counts := set(map(len, columns.values()))) != 1:
            raise StoreError("A put needs at least one field, and the same number of rows in each.")
        count = counts.pop()
        if metadata is None:
            metadata = self.get_meta(list(columns), count, step or 0, None, "insert")
        if metadata.size != count:
            raise StoreError(f"There are values for {count} rows, but the metadata names {metadata.size}.")
        for storage, group in metadata.storage_meta_groups.items():
            rows = _tensordict({name: _pick(each, group.batch_indexes) for name, each in columns.items()}, group.size)
            body = {"global_indexes": group.global_indexes, "local_indexes": group.local_indexes, "field_data": rows}
            self._ask("storage", storage, "PUT_DATA", body)
        return metadata

    def get_data(self, metadata: BatchMeta) -> Any:
        groups, fields = metadata.storage_meta_groups, metadata.fields
        parts: dict[str, list[Column]] = {name: [] for name in fields}
        for storage, group in groups.items():
            data = self._ask("storage", storage, "GET_DATA", {"local_indexes": group.local_indexes, "fields": fields})
            given = dict(data["data"].items())
            for name, part in _columns({name: given.get(name, []) for name in fields}).items():
                if len(part) != group.size:
                    raise StoreError(f"{quote(storage)} gave {len(part)} rows of {quote(name)}, and not {group.size}.")
                parts[name].append(part)
        positions = list(chain.from_iterable(group.batch_indexes for group in groups.values()))
        order = sorted(range(metadata.size), key=positions.__getitem__)
        return _tensordict({name: _pick(_join(each), order) for name, each in parts.items()}, metadata.size)

    def clear(self, step: int) -> None:
        controllers, body = list(self._servers["controller"]), {"global_step": step}
        metadata = self._ask("controller", controllers[0], "GET_CLEAR_META", body)["metadata"]
        for controller in controllers:
            self._ask("controller", controller, "CLEAR_META", body)
        for storage, group in metadata.storage_meta_groups.items():
            self._ask("storage", storage, "CLEAR_DATA", {"local_indexes": group.local_indexes})

    def close(self) -> None:
        """Nothing stays open between calls."""

    def _ask(self, role: str, server: str, request: str, body: dict[str, Any]) -> dict[str, Any]:
        by_id = {info.id: info for info in self._servers[role].values()} | self._servers[role]
        if (info := by_id.get(server)) is None:
            raise StoreError(f"The metadata names the {role} {quote(server)}, which this client was not given.")
        endpoint = f"{f'[{info.ip}]' if ':' in info.ip else info.ip}:{info.ports[PORTS[role]]}"
        with open_socket(zmq.DEALER, endpoint) as socket:
            socket.connect(f"tcp://{endpoint}")
            socket.send(ZMQMessage(ZMQRequestType[request], self._client_id, body, info.id).serialize())
            if not socket.poll(1000 * self._timeout_s):
                raise UnavailableError(f"{quote(server)} did not answer {request} within {self._timeout_s:g} s.")
            reply = ZMQMessage.deserialize(socket.recv())
        if reply.request_type.name != f"{request}_RESPONSE":
            raise StoreError(f"{quote(server)} answered {request} with {reply.request_type.name}: {quote(reply.body)}")
        return reply.body


def _columns(given: dict[str, Any]) -> dict[str, Column]:
    return from_cells({name: to_cells(name, column) for name, column in given.items()}, nested=False)


def _pick(column: Column, positions: list[int]) -> Column:
    return column[positions] if isinstance(column, torch.Tensor) else [column[position] for position in positions]


def _join(parts: list[Column]) -> Column:
    dense = [part for part in parts if isinstance(part, torch.Tensor)]
    if len(dense) == len(parts) and len({part.shape[1:] for part in dense}) == 1:
        return torch.cat(dense)
    return list(chain.from_iterable(parts))


def _tensordict(columns: dict[str, Column], rows: int) -> TensorDict:
    return to_tensordict({name: to_cells(name, column) for name, column in columns.items()}, rows)
