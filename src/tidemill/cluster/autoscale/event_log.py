"""What the user hears of the fleet: each change once, and why jobs fail, from the end of their output."""

import os
from collections import Counter
from pathlib import Path
from typing import Any, Protocol

from tidemill.cluster.autoscale.block_table import BlockTable, Entry
from tidemill.cluster.strategy import ENDED, BlockState
from tidemill.core.errors import FleetError

_OUTPUT_BYTES, _OUTPUT_LINES = 4000, 15


class Voice(Protocol):
    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...


class EventLog:
    def __init__(self, roster: BlockTable, logs: Path, voice: Voice) -> None:
        self._roster, self._logs, self._voice = roster, logs, voice
        self._told: dict[str, Any] = {}
        self.secrets: list[str] = []
        """These are never shown."""

    def log_of(self, entry: Entry) -> Path:
        return self._logs / f"{entry.name}.log"

    def check_failures(self) -> None:
        """Raises `FleetError` once no block can be had."""
        roster, entry = self._roster, self._roster.last_failure
        if entry is None or not roster.is_hopeless:
            self._told.pop("hopeless", None)
            return
        message = f"fleet: job after job has failed. The last was {_title(entry)}: {entry.why}{self._output(entry)}"
        if roster.is_stranded:
            raise FleetError(message)
        if self._is_new("hopeless", True):
            self._voice.warn(f"{message}\nThe run goes on with the blocks that it has, and keeps asking.")

    def tell(self) -> None:
        roster = self._roster
        if (entry := roster.last_failure) and entry.has_served and self._is_new("lost", entry):
            self._voice.warn(f"The fleet has lost {_title(entry)}: {entry.why}. Its work runs again elsewhere.")
        if self._is_new("silence", bool(roster.silence)) and roster.silence:
            self._voice.warn(f"No block is asked for while {roster.silence}")
        counts = Counter(
            _phrase(state, entry.said.reason if entry.started_at is None else "")
            for entry in roster.entries.values()
            if (state := roster.state(entry)) not in ENDED
        )
        if (counts or "blocks" in self._told) and self._is_new("blocks", counts):
            self._voice.say("Blocks: " + (", ".join(f"{count} {each}" for each, count in counts.items()) or "none"))

    def _output(self, entry: Entry) -> str:
        try:
            with self.log_of(entry).open("rb") as log:
                log.seek(max(0, os.fstat(log.fileno()).st_size - _OUTPUT_BYTES))
                text = log.read(_OUTPUT_BYTES).decode(errors="replace")
        except OSError:
            return "" if entry.job is None else f"\nIt has left no output in {self.log_of(entry)}."
        for secret in self.secrets:
            text = text.replace(secret, "<token>")
        lines = "".join(f"\n    {line}" for line in text.splitlines()[-_OUTPUT_LINES:])
        return f"\nIts output, in {self.log_of(entry)}, ends:{lines}" if lines else ""

    def _is_new(self, topic: str, value: Any) -> bool:
        before, self._told[topic] = self._told.get(topic), value
        return value != before


def _title(entry: Entry) -> str:
    return entry.name if entry.job is None else f"{entry.name} (job {entry.job})"


def _phrase(state: BlockState, reason: str) -> str:
    return f"pending ({reason})" if state == BlockState.PENDING and reason else state.lower()
