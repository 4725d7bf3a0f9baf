"""TransferQueue's side of `store.py`. Its settings come from the environment."""

import os
import time
from typing import Any

from parts.store.cases import report

from tidemill.cluster.runtime.private import private_ray

POLL_S = float(os.environ.get("POLL_S", "0"))


class TransferQueue:
    def __init__(self) -> None:
        import transfer_queue
        from omegaconf import OmegaConf

        # Out of polling mode, its controller sleeps for whole seconds, and serves nobody meanwhile.
        units = {"SimpleStorage": {"num_data_storage_units": 2}}
        transfer_queue.init(OmegaConf.create({"controller": {"polling_mode": True}, "backend": units}))
        self._client = transfer_queue.get_client()

    def __reduce__(self) -> Any:
        return type(self), ()

    def put(self, rows: Any, step: int) -> None:
        self._client.put(rows, partition_id=str(step))

    def get_meta(self, fields: list[str], size: int, step: int) -> Any:
        while not (meta := self._client.get_meta(fields, size, str(step), task_name="train")).size:
            time.sleep(POLL_S)
        return meta

    def get_data(self, meta: Any) -> Any:
        return self._client.get_data(meta)

    def ack(self, meta: Any) -> None:
        """It has no leases."""

    def clear(self, step: int) -> None:
        self._client.clear_partition(str(step))


if __name__ == "__main__":
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 8}'  # each of its actors reserves one
    with private_ray():
        client = TransferQueue()
        report(lambda case: client)
