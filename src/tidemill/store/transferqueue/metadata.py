"""verl's per-sample view of a batch. It is kept in columns, and the samples are built on demand."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from tidemill.store import meta
from tidemill.store.meta import pick, positions_by_key

READY = 1


@dataclass
class FieldMeta:
    name: str
    dtype: Any = None
    shape: Any = None
    production_status: int = 0


@dataclass
class SampleMeta:
    global_step: int
    global_index: int
    storage_id: str
    local_index: int
    fields: dict[str, FieldMeta]


@dataclass
class StorageMetaGroup:
    """The samples of a batch that one unit holds."""

    storage_id: str
    batch_indexes: list[int]
    global_indexes: list[int]
    local_indexes: list[int]

    @property
    def size(self) -> int:
        return len(self.batch_indexes)


class BatchMeta:
    def __init__(self, samples: Iterable[SampleMeta] = ()) -> None:
        samples = list(samples)
        self.global_indexes = [sample.global_index for sample in samples]
        self._steps = [sample.global_step for sample in samples]
        self._storage_ids = [sample.storage_id for sample in samples]
        self._local_indexes = [sample.local_index for sample in samples]
        self._fields = [sample.fields for sample in samples]
        self._native: meta.BatchMeta | None = None

    @classmethod
    def _of(cls, native: meta.BatchMeta) -> Self:
        self = cls()
        self.global_indexes = self._local_indexes = native.rows
        self._steps, self._storage_ids = native._steps, [f"storage_{unit}" for unit in native._units]
        self._fields = [{name: FieldMeta(name, production_status=READY) for name in native.fields}] * len(native)
        self._native = native
        return self

    def __len__(self) -> int:
        return self.size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BatchMeta) and self.samples == other.samples

    def __repr__(self) -> str:
        return f"<BatchMeta of {self.size} samples, fields={self.fields}>"

    @property
    def size(self) -> int:
        return len(self.global_indexes)

    @property
    def fields(self) -> list[str]:
        """The fields that every sample has, whatever their production status."""
        distinct = list({id(each): each for each in self._fields}.values())
        return [name for name in (distinct[0] if distinct else ()) if all(name in each for each in distinct)]

    @property
    def samples(self) -> list[SampleMeta]:
        columns = (self._steps, self.global_indexes, self._storage_ids, self._local_indexes, self._fields)
        return list(map(SampleMeta, *columns))

    @property
    def storage_meta_groups(self) -> dict[str, StorageMetaGroup]:
        return {
            storage: StorageMetaGroup(storage, list(at), pick(self.global_indexes, at), pick(self._local_indexes, at))
            for storage, at in positions_by_key(self._storage_ids).items()
        }
