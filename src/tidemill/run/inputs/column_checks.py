"""Columns of a task file that look as if they were for the prompt, and are not part of it."""

from collections.abc import Iterator

from tidemill.chat.messages import normalized_tools
from tidemill.core.errors import quote
from tidemill.data.completions import column_to_learn
from tidemill.data.limits import Row
from tidemill.data.table_rows import CHAT_START
from tidemill.data.task_file import TaskFile
from tidemill.rewards.check import columns_of_reward
from tidemill.run.inputs.sources import Source

_AS_MESSAGES = "Put it into the prompt, as a chat."
_AS_VARIABLE = 'Put it into a column "chat_template_kwargs".'
_TEXT_ONLY = "Prompts are text only."
# What other trainers, or the files' makers, put into the prompt.
_UNUSED_COLUMNS = {
    **dict.fromkeys(["system", "system_prompt", "system_message", "history", "instruction", "input"], _AS_MESSAGES),
    **dict.fromkeys(["enable_thinking", "reasoning_effort", "documents", "apply_chat_template_kwargs"], _AS_VARIABLE),
    **dict.fromkeys(["image", "images", "video", "videos", "audio", "audios"], _TEXT_ONLY),
    "functions": 'Name it "tools".',
}


def column_warnings(source: Source, file: TaskFile) -> Iterator[str]:
    """Each is named once. A user's own environment, agent or workflow may use any."""
    if source.config.workflow.may_score and not source.is_demonstrated(file):
        return
    named = {*columns_of_reward(source.config.reward), file.config.prompt_column, file.config.answer_column}
    unused = {name: hint for name, hint in _UNUSED_COLUMNS.items() if name not in named}
    checks = {
        name: check for name, check in (("tools", _tools_fault), ("messages", _messages_fault)) if name not in named
    }
    texts = ["prompt", file.config.completion_column or "completion"] if source.is_demonstrated(file) else ["prompt"]
    for index, row in enumerate(file.rows):
        for name in [name for name in unused.keys() & row.keys() if row[name] not in (None, "", [])]:
            yield f"{file.place(index)}: the column {quote(name)} is not part of the prompt. {unused.pop(name)}"
        for name in [name for name in checks if row.get(name)]:
            if fault := checks[name](source, file, row):
                del checks[name]
                yield f"{file.place(index)}: the column {quote(name)} is not part of the prompt. {fault}."
        for name in [key for key in texts if isinstance(row.get(key), str) and CHAT_START.match(row[key].lstrip())]:
            texts.remove(name)
            yield f"{file.place(index)}: the {name} is taken as text, but looks like a chat. If so, save it as a list."


def _tools_fault(source: Source, file: TaskFile, row: Row) -> str | None:
    if not source.takes_tools_column(file):
        return "The model is offered workflow.tools"
    try:
        normalized_tools(row["tools"])
    except ValueError as error:
        return str(error)
    return None


def _messages_fault(source: Source, file: TaskFile, row: Row) -> str | None:
    if source.is_demonstrated(file):
        column = column_to_learn(row, file.config)
        hint = f'What is learnt is the row\'s {column}. To learn the messages, set data.completion_column = "messages"'
        return None if column == "messages" or file.config.completion_column else hint
    prompt = row.get("prompt")
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if isinstance(messages := row["messages"], list) and chat in (messages, messages[:-1]):
        return None
    return "The row has a prompt of its own. Remove that to use the messages"
