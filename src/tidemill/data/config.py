"""The options of `[data]`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from tidemill.core.options import Options, option


def is_hub_dataset(path: object) -> bool:
    return str(path).startswith("hf:")


class MemoryRows:
    """Rows that a program gives in place of a file. Messages call them by their key."""

    def __init__(self, rows: Any, key: str) -> None:
        self.rows, self._key = rows.copy() if isinstance(rows, list) else rows, key

    def __str__(self) -> str:
        return self._key


@dataclass(frozen=True, kw_only=True)
class DataConfig(Options):
    """The [task files](task-files.md): JSON Lines, JSON, CSV, TSV, Parquet, or Hugging Face datasets."""

    __pydantic_config__: ClassVar[dict[str, Any]] = Options.__pydantic_config__ | {"arbitrary_types_allowed": True}

    train: Path | MemoryRows | None = option(
        None, "The tasks to train on. Required, unless there is a mixture. From Python, also the rows themselves."
    )
    eval: Path | MemoryRows | None = option(None, "Held-out tasks, likewise. With none, nothing is evaluated.")
    prompt_column: str = option("prompt", "The column with the prompt: text, or a list of chat messages.")
    answer_column: str = option("answer", "The column that rewards get as `answer`.")
    completion_column: str | None = option(
        None, "The column that `sft` learns. By default it is `completion`, or else the answer, or else `messages`."
    )
    encoding: str | None = option(
        None, 'The encoding of text files that are not Unicode, such as `"cp1251"`.', resumable=True
    )
    messages: list[dict[str, str]] = option(
        [], "Chat messages to put before every prompt, such as a system message and examples."
    )
    chat_template_kwargs: dict[str, Any] = option(
        {},
        "Variables for the chat template, such as `{ enable_thinking = false }`. "
        "A row's column of this name, and then an agent's request, take precedence.",
    )
    apply_chat_template: bool = option(
        True, "If false, the model continues a prompt's [raw text](chat-formats.md#prompts), as a base model does."
    )
