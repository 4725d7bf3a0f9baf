"""The errors that the store raises. A timeout is the built-in `TimeoutError`."""

from collections.abc import Iterable

from tidemill.core.errors import TidemillError


class StoreError(TidemillError):
    """The store refused a call. Also the base of its other errors."""


class StaleRowsError(StoreError):
    """The rows have been cleared, or their lease has been lost."""


class UnavailableError(StoreError):
    """A process of the store has died, or can't be reached."""


class LostRowsError(UnavailableError):
    """A storage unit has died with these `rows`. Make them again: the store takes new rows on its other units."""

    def __init__(self, message: str, rows: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.rows = list(rows)
