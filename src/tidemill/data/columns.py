"""Normalises a row's column names, and finds which columns are its prompt and its answer. No I/O."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any

from tidemill.chat.messages import from_json_text
from tidemill.core.errors import listing, quote
from tidemill.data.config import DataConfig
from tidemill.data.limits import Row

_ALIASES = {
    "prompt": ["question", "problem"],
    "answer": ["reward_model.ground_truth", "ground_truth", "solution"],
}
_STANDARD_NAMES = ("prompt", "answer", "completion", "messages", "expert")
_SPACE = re.compile(r"[\s_\u200b\ufeff-]+")
_MAX_NAME_LENGTH = 200

KeyPath = list[str]
"""A column's name, followed by the keys that lead into its value."""


def normalized(name: str) -> str:
    return _SPACE.sub("_", name).strip("_").lower()


def matching_columns(name: str, columns: Collection[str]) -> list[str]:
    """The column of just that name, or else those that differ from it only in case and spacing."""
    return [name] if name in columns else [each for each in columns if normalized(each) == normalized(name)]


class Columns:
    """`wanted` are the columns that the run takes by name. Unless `prompt` is one, no other column stands in for it."""

    def __init__(self, config: DataConfig, wanted: Collection[str]) -> None:
        self._configured = {"prompt": config.prompt_column, "answer": config.answer_column}
        self._spelling = {normalized(name): name for name in (*_STANDARD_NAMES, *wanted)}
        self._aliases = {
            role: others
            for role, others in _ALIASES.items()
            if self._configured[role] == role and (role in wanted or role == "answer")
        }
        others = [name for names in _ALIASES.values() for name in names]
        self._known = {*self._spelling, *map(normalized, [*self._configured.values(), *others])}
        self._plan = lru_cache(1024)(self._make_plan)

    def is_known(self, name: str) -> bool:
        return len(name) < _MAX_NAME_LENGTH and normalized(name) in self._known

    def normalize(self, row: Row) -> Row:
        """Rename the columns, and fill in `prompt` and `answer`. Raises `ValueError` if either is ambiguous."""
        if (plan := self._plan(tuple(row))) is None:
            return row
        names, paths = plan
        result = {new: row[old] for old, new in names.items()}
        for role, (column, *keys) in paths.items():
            value: Any = row[column]
            for key in keys:
                value = value.get(key) if isinstance(value, dict) else None
            if value is not None or not keys:
                result[role] = value
        is_wanted = "prompt" in self._aliases and "prompt" not in result
        if is_wanted and isinstance(messages := from_json_text(result.get("messages")), list):
            return _from_conversation(messages) | result | {"messages": messages}
        return result

    def _make_plan(self, columns: tuple[str, ...]) -> tuple[dict[str, str], dict[str, KeyPath]] | None:
        """The other columns' new names, and the paths of the prompt and the answer. None if nothing changes."""
        paths = {role: path for role in self._configured if (path := self._find(role, columns))}
        names = {column: self._new_name(column) for column in columns}
        counts = Counter(names.values())
        names = {old: new if counts[new] == 1 else old for old, new in names.items()}
        is_unchanged = all(old == new for old, new in names.items()) and "messages" not in names
        if is_unchanged and paths == {role: [role] for role in self._configured if role in names}:
            return None
        return {old: new for old, new in names.items() if new not in self._configured}, paths

    def _new_name(self, column: str) -> str:
        name = column.strip()
        is_from_code = len(name) == 1 or (not name[:1].isupper() and not re.search(r"\s", name))
        return self._spelling.get(normalized(name)) or (name if is_from_code else normalized(name))

    def _find(self, role: str, columns: Sequence[str]) -> KeyPath | None:
        found = list(_matches(self._configured[role], columns))
        found = found or [path for name in self._aliases.get(role, ()) for path in _matches(name, columns)]
        if len(found) <= 1:
            return next(iter(found), None)
        if role == "answer" and "answer" in self._aliases and not any(_matches("answer", columns)):
            return None  # the run may need no answer, and `TaskFile.require` reports it if it does
        names = [".".join(path) for path in found]
        raise ValueError(f"{listing(names)} may each be the {role}: set data.{role}_column, as to {quote(names[0])}.")


def _matches(name: str, columns: Sequence[str]) -> Iterator[KeyPath]:
    """The paths that `name` may mean. A dot leads into a column that holds an object."""
    for column, *keys in ([name], name.split(".")):
        if matching := matching_columns(column, columns):
            yield from ([each, *keys] for each in matching)
            return


def _from_conversation(messages: list[Any]) -> Row:
    """A final assistant message is the target, and the messages before it are the prompt."""
    *earlier, last = messages or [None]
    if isinstance(last, dict) and last.get("role") == "assistant":
        return {"prompt": earlier, "completion": [last], "answer": last.get("content")}
    return {"prompt": messages}
