"""`tidemill status`: finding what to ask, and asking it once or again and again."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from rich.live import Live

from tidemill.cli.tables import status_tables
from tidemill.core.errors import InputError, listing
from tidemill.run.monitor import live
from tidemill.run.monitor.terminal import new_console

_WATCH_S = 2.0
_SHAPES = 100


def show_status(folder: Path | None, address: str | None, *, as_json: bool, watch: bool) -> None:
    console = new_console()
    with _reports(folder, address, watch) as reports:
        if as_json:
            for report in reports:
                print(json.dumps(report), flush=True)
        elif watch and console.is_interactive:
            with Live(console=console, auto_refresh=False) as screen:
                for report in reports:
                    screen.update(status_tables(report, console), refresh=True)
        else:
            for report in reports:
                console.print(status_tables(report, console), soft_wrap=False)


@contextlib.contextmanager
def _reports(folder: Path | None, address: str | None, watch: bool) -> Iterator[Iterator[live.Report]]:
    if folder and address:
        raise InputError("status takes a run's folder or --address, and not both.")
    if folder and not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    runs = {} if address else live.ask_all(live.candidates(folder or Path()))
    if len(runs) > 1:
        raise InputError(f"Several runs are going: {listing(map(str, runs))}. Name one.")
    if runs:
        ((run, first),) = runs.items()
        yield _series(first, lambda: live.ask(run), watch)
    elif folder:
        raise InputError(f"No run is going in {folder}. One that has just been started takes some seconds to show.")
    else:
        with _bare_ray(address) as ask:
            yield _series(ask(), ask, watch)


@contextlib.contextmanager
def _bare_ray(address: str | None) -> Iterator[Callable[[], live.Report]]:
    from tidemill.cluster.runtime.connection import joined
    from tidemill.cluster.state import snapshot

    named = address or os.environ.get("RAY_ADDRESS")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(joined(named or "auto", "--address" if address else "RAY_ADDRESS", quietly=True))
        except InputError:
            if named:
                raise
            fix = "Name a run's folder, or a Ray with --address."
            raise InputError(
                f"No run is going in this folder, and no Ray on this machine can be joined. {fix}"
            ) from None
        yield lambda: asdict(snapshot(_SHAPES))


def _series(report: live.Report | None, ask: Callable[[], live.Report | None], watch: bool) -> Iterator[live.Report]:
    """When watching, until the run ends."""
    while report:
        yield report
        if not watch:
            return
        time.sleep(_WATCH_S)
        report = ask()
