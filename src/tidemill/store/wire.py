"""The store's messages. Nothing here is pickled.

A request is the frames `token, id, header, *payload`, and its reply `id, header, *payload`. A header is MessagePack,
checked against the types below. The payload is two frames for each field: the rows' sizes, and their bytes.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Literal

import msgspec
import numpy as np

from tidemill.core.errors import TidemillError
from tidemill.store.meta import BatchMeta

Bytes = bytes | memoryview


class StoreError(TidemillError):
    """The store refused a call, or didn't answer it."""


class StaleRowsError(StoreError):
    """The rows have been cleared, or are no longer leased to this consumer."""


class FieldType(msgspec.Struct, frozen=True, array_like=True):
    kind: Literal["dense", "ragged", "values"]
    dtype: str = ""
    shape: tuple[int, ...] = ()
    """Of one row, after the ragged axis if there is one."""

    def __str__(self) -> str:
        return "plain values" if self.kind == "values" else f"{self.kind} {self.dtype} {list(self.shape)}"


class Call(msgspec.Struct, tag=True):
    """A request's header."""


class Reserve(Call):
    """To the controller, before writing: room for new rows of `step`, or for more fields of `rows`."""

    fields: dict[str, FieldType]
    sizes: list[int]
    step: int | None = None
    rows: list[int] | None = None


class Commit(Call):
    """To the controller, after writing: the fields are ready."""

    rows: list[int]
    fields: list[str]


class Lease(Call):
    fields: list[str]
    count: int
    step: int
    task_name: str
    timeout_s: float


class Acknowledge(Call):
    rows: list[int]
    task_name: str


class Clear(Call):
    """To the controller: forget a step, or some rows. The reply names them, for the units."""

    step: int | None = None
    rows: list[int] = []


class Write(Call):
    rows: list[int]
    fields: dict[str, FieldType]


class Read(Call):
    rows: list[int]
    fields: list[str]


class Drop(Call):
    rows: list[int]


AnyCall = Reserve | Commit | Lease | Acknowledge | Clear | Write | Read | Drop


class Reply(msgspec.Struct, omit_defaults=True):
    meta: BatchMeta = msgspec.field(default_factory=BatchMeta)
    fields: dict[str, FieldType] = {}
    error: Literal["refused", "stale", "timeout"] | None = None
    message: str = ""

    @staticmethod
    def failure(error: Exception) -> "Reply":
        if isinstance(error, TimeoutError):
            return Reply(error="timeout", message=str(error))
        return Reply(error="stale" if isinstance(error, StaleRowsError) else "refused", message=str(error))

    def check(self) -> None:
        if self.error:
            raise {"refused": StoreError, "stale": StaleRowsError, "timeout": TimeoutError}[self.error](self.message)


encode = msgspec.msgpack.Encoder().encode
decode_call = msgspec.msgpack.Decoder(AnyCall).decode
decode_reply = msgspec.msgpack.Decoder(Reply).decode


def join_cells(cells: Sequence[Bytes]) -> list[Bytes]:
    """One field's two frames, from the bytes of each of its rows."""
    return [np.array([len(cell) for cell in cells], dtype="<u8").tobytes(), b"".join(cells)]


def split_cells(payload: Sequence[Bytes], fields: int, rows: int) -> list[list[memoryview]]:
    """The bytes of each row of each field, as views of `payload`."""
    if len(payload) != 2 * fields or any(len(sizes) != 8 * rows for sizes in payload[::2]):
        raise StoreError("The message's frames don't match its header.")
    columns = []
    for sizes, values in zip(payload[::2], payload[1::2], strict=True):
        offsets = [0, *accumulate(np.frombuffer(sizes, dtype="<u8").tolist())]
        if offsets[-1] != len(values):
            raise StoreError("The message's sizes don't match its bytes.")
        columns.append([memoryview(values)[start:end] for start, end in pairwise(offsets)])
    return columns


def format_address(token: str, endpoints: Sequence[str]) -> str:
    """The controller's endpoint comes first."""
    return f"tidemill-store://{token}@{','.join(endpoints)}"


def parse_address(address: str) -> tuple[bytes, list[str]]:
    token, _, endpoints = address.removeprefix("tidemill-store://").partition("@")
    if not address.startswith("tidemill-store://") or "," not in endpoints:
        raise StoreError("That is not a store's address. Pass the `address` of what `serve` returned.")
    return token.encode(), [f"tcp://{endpoint}" for endpoint in endpoints.split(",")]
