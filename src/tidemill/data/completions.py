"""What a row has to teach in supervised training: its completion, its answer, or a whole logged conversation."""

from tidemill.core.experience import Message
from tidemill.data.config import DataConfig
from tidemill.data.limits import Row

LOSS_FIELDS = ("weight", "train", "training", "loss", "loss_mask", "step_loss_mask")
"""The names under which trainers mark a message as not to be learnt, with 0 or false."""


def column_to_learn(row: Row, config: DataConfig) -> str:
    """`messages` goes before a bare answer, unless the config names the columns."""
    messages = row["messages"] if isinstance(row.get("messages"), list) else None
    if "completion" in row:
        is_split = messages and row["completion"] == messages[-1:] and row.get("prompt") == messages[:-1]
        return "messages" if is_split else "completion"
    is_named = (config.prompt_column, config.answer_column) != ("prompt", "answer")
    has_reply = any(isinstance(each, dict) and each.get("role") == "assistant" for each in messages or ())
    return "messages" if messages is not None and ("answer" not in row or (has_reply and not is_named)) else "answer"


def as_messages(completion: object) -> list[Message]:
    return completion if isinstance(completion, list) else [{"role": "assistant", "content": str(completion)}]


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and all(message.get(field) != 0 for field in LOSS_FIELDS)
