"""A step's rows as a torch dataset."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset

from tidemill.store.client import Client, connect
from tidemill.store.meta import BatchMeta
from tidemill.store.samplers import Sampler


@dataclass(eq=False)
class Dataset(IterableDataset[dict[str, Any]]):
    """Yields batches until none has come for `timeout` seconds. Each is a dict, since a DataLoader takes no TensorDict.

    A batch is acknowledged when the next is asked for, and with `clear` it is also removed then. Any number of
    iterators, in any processes, share the rows between them. With no sampler, the last batch may be short.
    """

    address: str = field(repr=False)
    data_fields: Sequence[str]
    batch_size: int
    global_step: int
    task_name: str
    timeout: float | None = 60
    _: KW_ONLY
    sampler: Sampler | None = None
    min_version: int | None = None
    max_version: int | None = None
    clear: bool = False

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with connect(self.address) as client:
            for meta in self._batches(client):
                columns = client.get_data(meta).items()
                yield {name: each if isinstance(each, Tensor) else each.tolist() for name, each in columns}
                client.ack(meta)
                if self.clear:
                    client.clear(meta)

    def _batches(self, client: Client) -> Iterator[BatchMeta]:
        get_meta = partial(
            client.get_meta, self.data_fields, min_version=self.min_version, max_version=self.max_version
        )
        with suppress(TimeoutError):
            while True:
                yield get_meta(self.batch_size, self.global_step, self.task_name, self.timeout, sampler=self.sampler)
        with suppress(TimeoutError):
            while self.sampler is None:
                yield get_meta(1, self.global_step, self.task_name, 0, sampler=lambda rows, _: rows[: self.batch_size])
