"""Reports the fleet's events to the user: each change once, and for failing jobs the end of their output."""

import os
from collections import Counter
from pathlib import Path
from typing import Any, Protocol

from tidemill.cluster.autoscale.block_table import BlockRecord, BlockTable
from tidemill.cluster.strategy import ENDED, BlockState
from tidemill.core.errors import FleetError

_TAIL_BYTES, _TAIL_LINES = 4000, 15


class FleetDisplay(Protocol):
    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...


class EventLog:
    def __init__(self, table: BlockTable, logs: Path, display: FleetDisplay) -> None:
        self._table, self._logs, self._display = table, logs, display
        self._last_seen: dict[str, Any] = {}
        self.secrets: list[str] = []
        """The tokens to redact from a job's output."""

    def log_path(self, block: BlockRecord) -> Path:
        return self._logs / f"{block.name}.log"

    def check_failures(self) -> None:
        """Warn once if jobs keep failing, and raise `FleetError` if no block is left to wait for."""
        block = self._table.last_failure
        if block is None or not self._table.keeps_failing:
            self._last_seen.pop("keeps_failing", None)
            return
        last = f"{_title(block)}: {block.drain_reason}{self._log_tail(block)}"
        message = f"fleet: job after job has failed. The last was {last}"
        if self._table.must_give_up:
            raise FleetError(message)
        if self._has_changed("keeps_failing", True):
            self._display.warn(f"{message}\nThe run goes on with the blocks that it has, and keeps asking.")

    def report_changes(self) -> None:
        table, display = self._table, self._display
        if (lost := table.last_failure) and lost.has_served and self._has_changed("lost", lost):
            display.warn(f"The fleet has lost {_title(lost)}: {lost.drain_reason}. Its work runs again elsewhere.")
        if self._has_changed("outage", bool(table.outage)) and table.outage:
            display.warn(f"No block is asked for while {table.outage}")
        counts = Counter(
            _label(block, state) for block in table.blocks.values() if (state := table.state(block)) not in ENDED
        )
        if (counts or "blocks" in self._last_seen) and self._has_changed("blocks", counts):
            display.say("Blocks: " + (", ".join(f"{count} {label}" for label, count in counts.items()) or "none"))

    def _log_tail(self, block: BlockRecord) -> str:
        try:
            with self.log_path(block).open("rb") as log:
                log.seek(max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES))
                text = log.read(_TAIL_BYTES).decode(errors="replace")
        except OSError:
            return "" if block.job is None else f"\nIt has left no output in {self.log_path(block)}."
        for secret in self.secrets:
            text = text.replace(secret, "<token>")
        lines = "".join(f"\n    {line}" for line in text.splitlines()[-_TAIL_LINES:])
        return f"\nIts output, in {self.log_path(block)}, ends:{lines}" if lines else ""

    def _has_changed(self, topic: str, value: Any) -> bool:
        before, self._last_seen[topic] = self._last_seen.get(topic), value
        return value != before


def _title(block: BlockRecord) -> str:
    return block.name if block.job is None else f"{block.name} (job {block.job})"


def _label(block: BlockRecord, state: BlockState) -> str:
    is_queued = state == BlockState.PENDING and block.started_at is None
    return f"pending ({block.provider_reason})" if is_queued and block.provider_reason else state.lower()
