"""The trainer's end of a broadcast of weights to servers. Nothing that passes is pickled.

Each server has a process group of its own with the trainer's rank 0, so servers come and go without the others. No
call here waits for a server: its answer over HTTP is what says that it has joined, or has a bucket.
"""

import logging
import secrets
import socket
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tidemill.core.errors import first_line
from tidemill.engine.servers.backend import BroadcastFailed, Rendezvous, WeightInfo

_TIMEOUT = timedelta(minutes=10)
_ID_TIMEOUT = timedelta(minutes=1)
_c10d: Any = dist  # which doesn't export its backends' classes to type checkers

Bucket = list[tuple[str, Tensor]]


def buckets(weights: Iterable[tuple[str, Tensor]], bucket_bytes: int) -> Iterator[Bucket]:
    """Of whole weights. Each ends with the one that fills it."""
    bucket, size = Bucket(), 0
    for name, weight in weights:
        bucket.append((name, weight.contiguous()))
        if (size := size + weight.nbytes) >= bucket_bytes:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


class Channel:
    """The process group with one server's workers, which join it at `rendezvous`.

    With `by_nccl_id` they are told NCCL's own id. Otherwise they use torch, and meet in a store on `address`.
    """

    def __init__(self, device: torch.device, address: str, workers: int, *, by_nccl_id: bool) -> None:
        self._device, self._size, name = device, 1 + workers, f"tidemill-{secrets.token_hex(16)}"
        self._thread = ThreadPoolExecutor(1, "broadcast")
        self._group: Any = None
        backend = "nccl" if device.type == "cuda" else "gloo"
        if by_nccl_id:
            if backend != "nccl":
                raise BroadcastFailed(f"This server takes them only over NCCL, and the model is on {device.type}.")
            self._submit(self._connect, store := _c10d.HashStore())
            self._submit(lambda: self._group.allreduce([torch.zeros(1, device=device)]).wait())  # as the workers do
            store.wait(["0"], _ID_TIMEOUT)  # torch leaves there the id of a group's first communicator
            self.rendezvous = Rendezvous(name, backend, self._size, nccl_id=bytes(store.get("0")))
            return
        listener = socket.create_server((address, 0))  # torch's own would listen on every address
        port = listener.getsockname()[1]
        store = _c10d.TCPStore(address, port, None, True, _TIMEOUT, False, master_listen_fd=listener.detach())
        for prefix in (name, f"{name}/", f"{device.type}/"):  # the workers' torch nests a group's keys so
            store = _c10d.PrefixStore(prefix, store)
        self._submit(self._connect, store)
        self.rendezvous = Rendezvous(name, backend, self._size, address=address, port=port)

    def send(self, bucket: Bucket) -> None:
        def send() -> None:
            for _, weight in bucket:
                self._group.broadcast(weight, 0).wait()

        self._submit(send)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        threading.Thread(target=self._abort, daemon=True).start()

    def _connect(self, store: Any) -> None:
        if self._device.type == "cuda":
            self._group = _c10d.ProcessGroupNCCL(store, 0, self._size, _c10d.ProcessGroupNCCL.Options())
            self._group.eager_connect_single_device(torch.device("cuda", self._device.index or 0))
        else:
            self._group = _c10d.ProcessGroupGloo(store, 0, self._size, _TIMEOUT)

    def _submit(self, function: Callable[..., object], *arguments: Any) -> None:
        def run() -> None:
            try:
                function(*arguments)
            except Exception as error:
                logging.getLogger(__name__).warning("A broadcast of weights has failed: %s", first_line(error))
                self._abort()  # so that the server fails too, and doesn't wait

        self._thread.submit(run)

    def _abort(self) -> None:
        group, self._group = self._group, None
        if group:
            group.abort()


class WeightSender:
    """The channels to a run's servers, by the engines' names."""

    def __init__(self, device: torch.device, address: str, workers: int, *, by_nccl_id: bool) -> None:
        self._new_channel = lambda: Channel(device, address, workers, by_nccl_id=by_nccl_id)
        self._channels: dict[str, Channel] = {}

    def open(self, names: Iterable[str]) -> dict[str, Rendezvous]:
        """Returns where to join, for those that had no channel."""
        new = [name for name in names if name not in self._channels]
        try:
            for name in new:
                self._channels[name] = self._new_channel()
        except (RuntimeError, OSError) as error:
            raise BroadcastFailed(f"The trainer can't open a process group: {first_line(error)}") from None
        return {name: self._channels[name].rendezvous for name in new}

    def send(self, names: Iterable[str], bucket: Bucket) -> list[WeightInfo]:
        for name in names:
            self._channels[name].send(bucket)
        return [WeightInfo(name, str(each.dtype).removeprefix("torch."), [*each.shape]) for name, each in bucket]

    def close(self, names: Collection[str]) -> None:
        for name in self._channels.keys() & names:
            self._channels.pop(name).close()
