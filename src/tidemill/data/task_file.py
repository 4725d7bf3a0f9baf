"""A task file as a run uses it: every row checked, with its prompt and answer under those names."""

import hashlib
import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tidemill.chat.messages import normalized as normalized_message
from tidemill.chat.options import normalized_kwargs
from tidemill.core.errors import InputError, listing, nearest, quote
from tidemill.core.experience import Message
from tidemill.data.columns import Columns, normalized
from tidemill.data.completions import as_messages, column_to_learn, is_learnt
from tidemill.data.config import DataConfig, MemoryRows
from tidemill.data.formats import read_rows
from tidemill.data.limits import Row
from tidemill.data.memory_rows import as_json_value

_DIGEST_BATCH_ROWS = 256


@dataclass(frozen=True)
class TaskFile:
    path: Path | MemoryRows
    rows: list[Row]
    lines: list[int]
    """Each row's line number. Empty if the format has no lines, or if rows share a line."""
    config: DataConfig
    first_columns: list[str]
    """The first row's column names, as the file spells them."""
    warnings: list[str]
    wanted: Collection[str] = ("prompt",)

    def position(self, index: int) -> str:
        return f"line {self.lines[index]}" if self.lines else f"row {index + 1}"

    def place(self, index: int) -> str:
        return f"{self.path}, {self.position(index)}"

    def chat(self, index: int) -> list[Message]:
        """The messages that the model is given. Empty for a row without a prompt."""
        prompt = self.rows[index].get("prompt")
        if prompt is None:
            return []
        return [*self.config.messages, *([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)]

    def gist(self, index: int) -> str:
        """What tells the row from the others at a glance: the end of its prompt, or else all of it."""
        if chat := self.chat(index):
            return normalized_message(chat[-1])["content"]
        return json.dumps(self.rows[index], ensure_ascii=False, default=as_json_value)

    def template_kwargs(self, index: int) -> dict[str, Any]:
        """The chat template's variables: the config's, and then the row's."""
        return self.config.chat_template_kwargs | normalized_kwargs(self.rows[index].get("chat_template_kwargs"))

    def require(self, name: str, reason: str = "") -> None:
        """Refuse the file unless every row has the column `name`."""
        option = f"{name}_column" if name in ("prompt", "answer") else None
        if (index := next((index for index, row in enumerate(self.rows) if name not in row), None)) is None:
            return
        wanted, columns = getattr(self.config, option) if option else name, self.first_columns
        if index or normalized(wanted) in map(normalized, columns):
            raise InputError(f"{self.place(index)}: {quote(wanted)}{reason}{',' if reason else ''} is missing.")
        message = f"{self.place(index)}: no column {quote(wanted)}{reason}. The columns are {listing(columns)}"
        others = [each for each in columns if each not in (self.config.prompt_column, self.config.answer_column)]
        if option and others:
            raise InputError(f"{message}: set data.{option} = {quote(nearest(wanted, others) or others[0])}.")
        raise InputError(f"{message}.")

    def require_completions(self) -> None:
        """Refuse the file unless every row has something for supervised training to learn."""
        for index, row in enumerate(self.rows):
            name = column_to_learn(row, self.config)
            if name not in row:
                wanted = quote(name) if self.config.completion_column else '"completion" or "answer"'
                hint = "Set data.completion_column to the column with the text to learn."
                raise InputError(f"{self.place(index)}: no column {wanted}, which sft needs. {hint}")
            fault = None if type(row[name]) in (int, float) else prompt_error(row[name])
            replies = [] if fault else as_messages(row[name])[name == "messages" and not self.config.messages :]
            if not (fault or any(map(is_learnt, replies))):
                fault = 'has no message with the role "assistant" to learn.'
            if any(each.get("tool_responses") for each in replies):  # Gemma's template would have them learnt
                fault = 'has "tool_responses" within a reply. Give each result a message with the role "tool".'
            if fault:
                raise InputError(f"{self.place(index)}: {quote(name)} {fault}")

    @cached_property
    def digest(self) -> str:
        """A hash of the parsed rows, so that saving the file in another format doesn't change it."""
        digest = hashlib.sha256()
        for first in range(0, len(self.rows), _DIGEST_BATCH_ROWS):
            listed = json.dumps(self.rows[first : first + _DIGEST_BATCH_ROWS], sort_keys=True, default=as_json_value)
            digest.update(f"{listed[1:-1]}, ".encode())
        return digest.hexdigest()

    def had_digest(self, digest: str) -> bool:
        """Whether this is the file's digest by the reading of earlier releases, which changed some values."""
        with suppress(InputError):
            return (
                isinstance(self.path, Path)
                and digest == read_tasks(self.path, self.config, self.wanted, as_written=False).digest
            )
        return False

    def shared_with(self, other: "TaskFile") -> list[int]:
        """The indices of the rows whose prompt is in `other` too. A row without a prompt is compared as a whole."""
        keys = list(map(_dedup_key, self.rows))
        shared = set(keys).intersection(map(_dedup_key, other.rows))
        return [index for index, each in enumerate(keys) if each in shared]


def read_tasks(
    path: Path | MemoryRows, config: DataConfig, wanted: Collection[str] = ("prompt",), *, as_written: bool = True
) -> TaskFile:
    """`wanted` are the columns that the run takes by name."""
    columns = Columns(config, wanted)
    raw = read_rows(path, config.encoding, columns.is_known, as_written=as_written)
    if not raw.rows and isinstance(path, MemoryRows):
        raise InputError(f"{path} has no tasks.")
    if not (rows := raw.rows):
        form = "a header such as prompt,answer" if raw.is_table else '{"prompt": ..., "answer": ...}'
        raise InputError(f"{path} has no tasks. Put each on its own line, {'under' if raw.is_table else 'as'} {form}.")
    file = TaskFile(path, rows, raw.lines, config, list(rows[0]), raw.warnings, wanted)
    for index, row in enumerate(rows):
        try:
            rows[index] = row = columns.normalize(row)
        except ValueError as error:
            raise InputError(f"{file.place(index)}: {error}") from None
        if "prompt" in row and (fault := prompt_error(row["prompt"])):
            raise InputError(f"{file.place(index)}: {quote(config.prompt_column)} {fault}")
        try:
            normalized_kwargs(row.get("chat_template_kwargs"))
        except ValueError as error:
            raise InputError(f'{file.place(index)}: "chat_template_kwargs": {error}.') from None
        if raw.is_table and row.get("answer") == "":
            del row["answer"]  # otherwise a note under the table would pass for a task
    return file


def _dedup_key(row: Row) -> object:
    prompt = row.get("prompt")
    if isinstance(prompt, list):
        texts = tuple(normalized_message(each)["content"] for each in prompt)
        return texts[0].strip() if len(texts) == 1 else texts
    return json.dumps(row, sort_keys=True, default=as_json_value) if prompt is None else prompt.strip()


def prompt_error(prompt: Any) -> str | None:
    """What is wrong with a prompt, as the end of a sentence, or None if it is valid."""
    if isinstance(prompt, str):
        return "is empty." if not prompt or prompt.isspace() else None
    if not isinstance(prompt, list):
        return f"is {quote(prompt)}. It must be text, or a list of chat messages."
    if not prompt:
        return "is empty."
    for message in prompt:
        try:
            normalized_message(message)
        except ValueError as error:
            return f"has {quote(message)} among its messages. {error}."
    return None
