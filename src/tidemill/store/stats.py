"""The store's counters: rows, bytes and waiting calls."""

from collections.abc import Sequence

import msgspec


class UnitStats(msgspec.Struct, frozen=True):
    endpoint: str
    alive: bool
    rows: int
    bytes: int


class Stats(msgspec.Struct, frozen=True, kw_only=True):
    capacity_bytes: int
    bytes: int
    """Includes the bytes of puts in progress."""
    rows: int
    leased_rows: int
    """A row counts once for each task name that holds it."""
    lost_rows: int
    """Rows that were lost with a dead unit, and have not been cleared."""
    redelivered_rows: int
    """Rows whose lease ended unacknowledged, since the store started."""
    waiting_puts: int
    waiting_consumers: int
    put_wait_s: float
    """The total time that puts have waited for capacity. Waits in progress are not counted."""
    consumer_wait_s: float
    """The total time that consumers have waited for rows, counted in the same way."""
    units: list[UnitStats]


def total(parts: Sequence[Stats]) -> Stats:
    """The stats of the whole store, from those of each controller."""
    summed = set(Stats.__struct_fields__) - {"capacity_bytes", "units"}
    units = [
        UnitStats(
            views[0].endpoint, all(v.alive for v in views), sum(v.rows for v in views), sum(v.bytes for v in views)
        )
        for views in zip(*(part.units for part in parts), strict=True)
    ]
    sums = {name: sum(getattr(part, name) for part in parts) for name in summed}
    return msgspec.structs.replace(parts[0], units=units, **sums)
