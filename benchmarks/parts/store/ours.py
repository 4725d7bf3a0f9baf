"""Tidemill's side of `store.py`, with leases and the token on, as they always are."""

from typing import Any

from parts.store.cases import report

from tidemill import store


class Tidemill:
    def __init__(self, address: str, shared_memory: bool) -> None:
        self._client = store.connect(address, shared_memory=shared_memory)

    def put(self, rows: Any, step: int) -> None:
        self._client.put(rows, global_step=step)

    def get_meta(self, fields: list[str], size: int, step: int) -> Any:
        return self._client.get_meta(fields, size, step, "train")

    def get_data(self, meta: Any) -> Any:
        return self._client.get_data(meta)

    def ack(self, meta: Any) -> None:
        self._client.ack(meta)

    def clear(self, step: int) -> None:
        self._client.clear(global_step=step)


if __name__ == "__main__":
    with store.serve(units=2) as server:
        shared, tcp = Tidemill(server.address, shared_memory=True), Tidemill(server.address, shared_memory=False)
        report(lambda case: tcp if case.endswith("_tcp") else shared)
