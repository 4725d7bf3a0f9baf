"""A status report as tables. Names, reasons and states come from users' code and from other programs, and stay text."""

from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from tidemill.run.monitor.live import Report
from tidemill.run.monitor.status_tables import headlines, tables
from tidemill.run.monitor.terminal import one_line, printable

_ROWS = 30


def status_tables(report: Report, console: Console) -> RenderableType:
    def text(value: Any, style: str = "") -> Text:
        return Text(printable(one_line("" if value is None else str(value), 200), console), style)

    parts: list[RenderableType] = [text(line) for line in headlines(report)]
    for title, headings, rows in tables(report):
        if rows:
            table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
            for column in table.columns:
                column.overflow = "fold"
            for row in rows[:_ROWS]:
                table.add_row(*map(text, row))
            parts += [text(""), text(title, "bold"), table]
            if len(rows) > _ROWS:
                parts.append(text(f"and {len(rows) - _ROWS:,} more, which --json lists"))
    return Group(*parts)
