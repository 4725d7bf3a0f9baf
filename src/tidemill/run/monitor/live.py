"""Asking a live run for its status. It needs no Ray, so it is quick and works from a machine that is no node.

The driver answers on a port. The port and its token are in a file of the run's folder that only the owner can read.
"""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

from tidemill.cluster.runtime.port import DriverAddress, listening
from tidemill.cluster.runtime.private import LOOPBACK
from tidemill.core.errors import InputError, RunError, TidemillError, first_line
from tidemill.core.process.waiting import in_thread
from tidemill.run.folder import durable

Report = dict[str, Any]

FILE = ".live"
_ANSWER_S = 20.0
_CONNECT_S = 0.5
_LONGEST_FILE = 1024


@contextlib.asynccontextmanager
async def answering(folder: Path, host: str, report: Callable[[], Awaitable[Report]]) -> AsyncIterator[None]:
    async def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(json.dumps(await report()).encode())

    def write_file() -> None:
        with durable.atomic_write(folder / FILE) as partial:
            partial.touch(0o600)
            partial.write_text(f"{socket.gethostname()}\n{address.text()}\n")

    async with listening(host, answer) as address:
        try:
            await in_thread(write_file)
            yield
        finally:
            (folder / FILE).unlink(missing_ok=True)


def is_going(folder: Path) -> bool:
    """Whether a run is live there. Quicker than `ask`. If it can't be reached from here, its file is believed."""
    try:
        if address := _address(folder):
            socket.create_connection((address.host, address.port), _CONNECT_S).close()
    except (ConnectionError, OverflowError):
        return False
    except (TidemillError, OSError):
        return True
    return address is not None


def ask(folder: Path) -> Report | None:
    """None if no run is going there. A run that was killed leaves its file behind, with nobody at the port."""
    if not (address := _address(folder)):
        return None
    try:
        with address.call(_ANSWER_S) as connection, connection.makefile("rb") as reply:
            report = json.load(reply)
    except (ConnectionError, ValueError, OverflowError):
        return None
    except OSError as error:
        raise RunError(f"The run in {folder}, at {address.host}, doesn't answer: {first_line(error)}.") from None
    return report if isinstance(report, dict) and "run" in report else None


def _address(folder: Path) -> DriverAddress | None:
    try:
        with (folder / FILE).open() as file:
            machine, text = file.read(_LONGEST_FILE).strip().splitlines()
        address = DriverAddress.parse(text)
    except PermissionError:
        raise InputError(f"Only the user who started the run in {folder} can ask it.") from None
    except (OSError, ValueError):
        return None
    if address.host == LOOPBACK and machine != socket.gethostname():
        raise RunError(f"The run in {folder} was started on {machine}, and can be asked only there, if it still goes.")
    return address


def ask_all(folders: Iterable[Path]) -> dict[Path, Report]:
    """The reports of the runs that answer. If none does, and one could not be asked, that is the error."""
    reports, errors = {}, []
    for folder in folders:
        try:
            if report := ask(folder):
                reports[folder] = report
        except TidemillError as error:
            errors.append(error)
    if errors and not reports:
        raise errors[0]
    return reports


def candidates(folder: Path) -> list[Path]:
    """The run folders that may be live: this one, or else those that `tidemill train` makes in or below it."""
    if os.path.lexists(folder / FILE):
        return [folder]
    return sorted(file.parent for below in ("*", "runs/*", "*/runs/*") for file in folder.glob(f"{below}/{FILE}"))
