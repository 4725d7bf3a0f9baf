"""What a row has to teach in supervised training: its completion, its answer, or a whole logged conversation."""

from tidemill.core.experience import Message
from tidemill.data.config import DataConfig
from tidemill.data.limits import Row

LOSS_FIELDS = ("weight", "train", "training", "loss", "loss_mask", "step_loss_mask")
"""The names under which trainers mark a message as not to be learnt, with 0 or false."""


def column_to_learn(row: Row, config: DataConfig) -> str:
    if config.completion_column:
        return config.completion_column
    messages = row["messages"] if isinstance(row.get("messages"), list) else None
    if "completion" in row:  # it may have been split off the messages
        is_split = messages and row["completion"] == messages[-1:] and row.get("prompt") == messages[:-1]
        return "messages" if is_split else "completion"
    return "answer" if messages is None or "answer" in row else "messages"


def as_messages(completion: object) -> list[Message]:
    return completion if isinstance(completion, list) else [{"role": "assistant", "content": str(completion)}]


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and all(message.get(field) != 0 for field in LOSS_FIELDS)
