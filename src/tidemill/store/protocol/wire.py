"""The store's messages and their limits. Nothing here is pickled.

A request or a reply is a header and a payload of up to two frames. A header is MessagePack, checked against the types
below. A cell is one field of one row. A table is a frame with a little-endian int64 for each cell, field after field.
"""

from array import array
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from tidemill.store.errors import LostRowsError, StaleRowsError, StoreError, UnavailableError
from tidemill.store.stats import Stats

MAX_MESSAGE_BYTES = 64 * 2**20
MAX_REPLY_BYTES = 2**31
MAX_ROWS = 2**20  # per call
MAX_CELLS = 2**22  # per call
MAX_FIELDS = 1024  # per step
MAX_NAME = 256
MAX_ROW_AXES = 16
CHUNK_BYTES = 4 * 2**20
"""Values cross a socket in chunks of this size, so no message grows with the size of a put."""
PEER_BYTES = 16
"""A connection begins with a proof of the token, and then a random id of this size."""

Bytes = bytes | memoryview
Buffer = NDArray[np.uint8]
Sizes = list[list[int]]
"""The size of each cell in bytes, by field and then by row."""
Name = Annotated[str, Meta(max_length=MAX_NAME)]
Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Count = Annotated[int, Meta(ge=1, le=MAX_ROWS)]
Seconds = Annotated[float, Meta(ge=0)]
Numbers = Annotated[list[Number], Meta(max_length=MAX_ROWS)]
Names = Annotated[tuple[Name, ...], Meta(min_length=1, max_length=MAX_FIELDS)]


class FieldType(msgspec.Struct, frozen=True, array_like=True):
    """How the cells of a field are laid out.

    dense      every row has the same shape
    ragged     one axis varies, and it comes first in the cell
    irregular  several axes vary, and each cell starts with its shape, as int64s
    values     each cell is one MessagePack value
    """

    kind: Literal["dense", "ragged", "irregular", "values"]
    dtype: Name = ""
    shape: Annotated[tuple[Annotated[int, Meta(ge=-1)], ...], Meta(max_length=MAX_ROW_AXES)] = ()
    """The shape of one row, with -1 for an axis that varies."""
    token_bytes: Annotated[int, Meta(ge=1)] = 1
    """A cell's length is its size divided by this."""

    def __str__(self) -> str:
        shape = ", ".join("*" if size < 0 else str(size) for size in self.shape)
        return "plain values" if self.kind == "values" else f"{self.kind} {self.dtype} [{shape}]"


Types = Annotated[dict[Name, FieldType], Meta(min_length=1, max_length=MAX_FIELDS)]


class RowQuery(msgspec.Struct, frozen=True, array_like=True):
    """Which rows a consumer wants."""

    fields: Names
    count: Count
    min_version: int | None = None
    max_version: int | None = None
    group_size: Count = 1
    ranks: Count = 1
    rank: Number = 0
    token_field: Name = ""


class CallHeader(msgspec.Struct, tag=True, array_like=True, forbid_unknown_fields=True):
    """The header of a request. On the wire it is an array of its tag, by default the class name, and its members."""


class Waiting(CallHeader):
    """A call that may wait at the server, which ends it after `timeout_s`."""

    timeout_s: Seconds


class Cancel(CallHeader):
    """Undo the sender's request of this number: end its wait, its unfinished put or its lease. It has no reply."""

    request: Number


# To a controller.


class Put(Waiting):
    """New rows of `step`, or more fields of `rows`. The payload is the table of sizes, and for a small put the values.

    Without the values, the reply says where to write them, and a `Commit` must follow.
    """

    step: int
    types: Types
    count: Count
    rows: Numbers | None = None
    groups: list[Name | int] | None = None
    versions: list[int] | int = 0
    avoid: Numbers = []
    """Units that the sender can't reach."""


class Commit(CallHeader):
    put: Number


class Lease(Waiting):
    step: int
    task_name: Name
    query: RowQuery


class Offer(Lease):
    """For a custom sampler: list the rows that match, once the step has changed since `after`. None is leased."""

    after: int = -1


class Claim(CallHeader):
    """Lease these rows of an offer, if they are all still available."""

    step: int
    task_name: Name
    rows: Numbers


class Settle(CallHeader):
    """End the leases of rows: acknowledge them if `finished`, or else release them."""

    step: int
    task_name: Name
    rows: Numbers
    leases: Numbers
    finished: bool


class Clear(CallHeader):
    step: int
    rows: Numbers | None = None


class ListLost(CallHeader):
    step: int


class GetStats(CallHeader, tag="Report"):
    pass


# From a controller to a unit.


class Open(CallHeader):
    """Allocate a block for a put. The payload is that of `Put`. If it has the values, the block is also published."""

    block: Number
    rows: Numbers
    types: Types


class Publish(CallHeader):
    block: Number


class Discard(CallHeader):
    block: Number


class Drop(CallHeader):
    rows: Numbers
    fields: list[Name]


# From a client to a unit.


class Write(CallHeader):
    block: Number
    offset: Number


class Read(CallHeader):
    """The reply has the table of sizes, and then the values if they are small, or else the table of addresses."""

    rows: Numbers
    fields: Names
    inline_bytes: Annotated[int, Meta(ge=0, le=CHUNK_BYTES)]


class Fetch(CallHeader):
    """Read bytes by address, for a client without shared memory."""

    starts: Numbers
    sizes: Numbers


class Verify(CallHeader):
    """Check that these blocks have not been freed or moved since the `Read`, so that what was copied is valid."""

    blocks: Annotated[list[Number], Meta(max_length=MAX_CELLS)]


# From a controller to the quota server.


class Take(Waiting):
    size: Number
    is_addition: bool


class GiveBack(CallHeader):
    size: Number


AnyCall = (
    Cancel
    | (Put | Commit | Lease | Offer | Claim | Settle | Clear | ListLost | GetStats)
    | (Open | Publish | Discard | Drop | Write | Read | Fetch | Verify)
    | (Take | GiveBack)
)

_ERRORS: dict[str, type[Exception]] = {
    "timeout": TimeoutError,
    "lost": LostRowsError,
    "unavailable": UnavailableError,
    "stale": StaleRowsError,
    "refused": StoreError,
}


class ReplyHeader(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    error: Literal["timeout", "lost", "unavailable", "stale", "refused"] | None = None
    message: str = ""
    rows: list[int] = []
    units: list[int] = []
    types: dict[str, FieldType] = {}
    number: int = 0
    """The number of a lease, a block or an offer. In the reply to `Open`, the block's address."""
    starts: dict[int, int] = {}
    """By unit, the address at which to write."""
    blocks: list[int] = []
    groups: list[str | int | None] = []
    versions: list[int] = []
    stats: Stats | None = None


class Response(NamedTuple):
    reply: ReplyHeader
    payload: Sequence[Bytes] = ()

    @staticmethod
    def failure(error: BaseException) -> "Response":
        kind: Any = next((name for name, each in _ERRORS.items() if isinstance(error, each)), "refused")
        message = (
            str(error) if isinstance(error, StoreError | TimeoutError) else f"The store refuses this call: {error}"
        )
        return Response(
            ReplyHeader(kind, message[:4000], rows=getattr(error, "rows", []), types=getattr(error, "types", {}))
        )

    def checked(self) -> ReplyHeader:
        """Return the reply, or raise the error that it carries."""
        reply = self.reply
        if reply.error == "lost":
            raise LostRowsError(reply.message, reply.rows)
        if reply.error:
            raise _ERRORS[reply.error](reply.message)
        return reply


DONE = Response(ReplyHeader())

encode = msgspec.msgpack.Encoder().encode
decode_call = msgspec.msgpack.Decoder(AnyCall).decode
decode_reply = msgspec.msgpack.Decoder(ReplyHeader).decode


def check_cells(fields: int, rows: int) -> None:
    if fields > MAX_FIELDS or rows > MAX_ROWS or fields * rows > MAX_CELLS:
        raise StoreError(
            f"{rows:,} rows of {fields:,} fields are too many for one call. The limits are {MAX_ROWS:,} rows, "
            f"{MAX_FIELDS:,} fields, and {MAX_CELLS:,} for their product."
        )


def pack_table(sizes: Iterable[Sequence[int]]) -> bytes:
    return array("q", chain.from_iterable(sizes)).tobytes()


def unpack_table(frame: Bytes, fields: int, rows: int) -> Sizes:
    check_cells(fields, rows)
    if not rows or len(frame) != 8 * fields * rows:
        raise StoreError("The message's table doesn't match its header.")
    entries = memoryview(frame).cast("Q").tolist()
    return [entries[first : first + rows] for first in range(0, len(entries), rows)]


def unpack_sizes(payload: Sequence[Bytes], fields: int, rows: int) -> tuple[Sizes, int]:
    """Validate the payload of a `Put` or an `Open`. Returns its table of sizes, and their sum."""
    if len(payload) not in (1, 2):
        raise StoreError("The message's frames don't match its header.")
    sizes = unpack_table(payload[0], fields, rows)
    size = sum(map(sum, sizes))
    if size >= 2**60 or (len(payload) == 2 and len(payload[1]) != size):
        raise StoreError("The message's sizes don't match its values.")
    return sizes, size
