"""The environment: a tool that reads the task's database, and the scoring of the final answer.

The model's SQL runs on the episode's own copy, in memory. It can only read, and is stopped if it runs long. Until then,
a large sort may spill into a temporary file.
"""

import re
import sqlite3
import time
from itertools import count
from typing import Any

from shop import make_shop

MAX_STEPS, MAX_CPU_S = 10_000_000, 1.0  # of one query. The second is for steps that are slow, as on long texts.
MAX_ROWS, MAX_CHARACTERS = 50, 4000  # of one result
LIMITS = {
    sqlite3.SQLITE_LIMIT_LENGTH: 4000,
    sqlite3.SQLITE_LIMIT_SQL_LENGTH: 10_000,
    sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH: 100,
    sqlite3.SQLITE_LIMIT_ATTACHED: 0,
}
READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
PRAGMAS = {"table_info", "foreign_key_list"}
STEPS_PER_CHECK = 10_000
TOLERANCE = 0.01


class Analyst:
    def __init__(self) -> None:
        self.tools = [self.query]
        self.database: sqlite3.Connection | None = None
        self.queries = self.failed_queries = 0

    def reset(self, row: dict[str, Any]) -> None:
        shop, self.answer = make_shop(row["shop"]), row["answer"]
        if shop.checksum != row["checksum"]:
            raise ValueError("shop.py no longer makes the database of this task's answer. Run make_questions.py again.")
        self.database = shop.connect()
        for pragma in PRAGMAS:  # on its first use as a table, SQLite would ask to update the schema
            self.database.execute(f"SELECT * FROM pragma_{pragma}('orders')").fetchall()
        self.database.execute("PRAGMA query_only = ON")
        self.database.set_authorizer(authorize)
        for limit, value in LIMITS.items():
            self.database.setlimit(limit, value)

    def query(self, sql: str) -> str:
        """Run a read-only query on the shop's SQLite database, and show the first rows of its result.

        Args:
            sql: One SELECT statement.
        """
        assert self.database
        checks, deadline = count(1), time.thread_time() + MAX_CPU_S
        self.database.set_progress_handler(
            lambda: next(checks) * STEPS_PER_CHECK > MAX_STEPS or time.thread_time() > deadline, STEPS_PER_CHECK
        )
        self.queries += 1
        try:
            cursor = self.database.execute(sql)
            return table([column[0] for column in cursor.description or []], cursor.fetchmany(MAX_ROWS + 1))
        except sqlite3.Error as error:
            self.failed_queries += 1
            return "Error: the query takes too long." if str(error) == "interrupted" else f"Error: {error}"

    def step(self, action: str, message: dict[str, Any]) -> tuple[None, float, bool, dict[str, float]]:
        """A reply that calls no tool is the final one. The counts are logged, and earn nothing."""
        given = final_answer(message["content"])
        counts = {"queries": self.queries, "failed_queries": self.failed_queries, "answered": float(given is not None)}
        return None, float(given is not None and is_right(given, self.answer)), True, counts

    def close(self) -> None:
        if self.database:
            self.database.close()


def authorize(action: int, name: str | None, *_: str | None) -> int:
    is_allowed = action in READING or (action == sqlite3.SQLITE_PRAGMA and str(name).lower() in PRAGMAS)
    return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY


def table(columns: list[str], rows: list[Any]) -> str:
    lines = [" | ".join("NULL" if cell is None else str(cell) for cell in row) for row in [columns, *rows[:MAX_ROWS]]]
    text = "\n".join(lines)
    if len(rows) > MAX_ROWS or len(text) > MAX_CHARACTERS:
        return f"{text[:MAX_CHARACTERS]}\n(the rest is cut off)"
    return text if rows else f"{text}\n(no rows)"


def final_answer(content: str) -> str | None:
    """What follows the last "Answer:", to the end of the reply, so that a list of guesses is no answer."""
    _, *answers = re.split(r"(?i)\banswer:", content.replace("*", ""))
    return answers[-1].strip().removesuffix(".").strip('"`') if answers else None


def is_right(given: str, answer: str | float) -> bool:
    if isinstance(answer, str):
        return given.casefold() == answer.casefold()
    number = re.fullmatch(r"(-?)\$?(-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?) ?(?:%|days|dollars)?", given, re.ASCII)
    if not number or (number[1] and number[2].startswith("-")):
        return False
    return abs(float(number[1] + number[2].replace(",", "")) - answer) < TOLERANCE
