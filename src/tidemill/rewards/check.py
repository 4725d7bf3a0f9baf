"""Whether a reward can score the rows of a task file, before any model is loaded."""

from functools import partial

from tidemill.core.errors import InputError
from tidemill.data.task_file import TaskFile
from tidemill.rewards.builtin import BUILT_IN
from tidemill.rewards.config import RewardConfig
from tidemill.rewards.function import RewardFunction


def columns_of_reward(config: RewardConfig) -> list[str]:
    """The columns that the reward's functions take by name."""
    functions = [RewardFunction(part.name, part.args, key) for key, part in config.by_key().items()]
    return [name for function in functions for name in function.named_columns]


def check_reward(config: RewardConfig, files: list[TaskFile]) -> None:
    for key, part in config.by_key().items():
        function = RewardFunction(part.name, part.args, key)
        for file in files:
            for column in function.required_columns:
                file.require(
                    column, ", which the reward takes" + ("" if column == "answer" else f" unless in {key}.args")
                )
            # A user's function may be slow or costly, so it isn't tried. Math-Verify takes milliseconds for a row.
            if isinstance(part.name, str) and part.name in BUILT_IN:
                score, columns = partial(BUILT_IN[part.name], "", **part.args), function.named_columns
                for index, row in enumerate(file.rows[: 100 if part.name == "math" else None]):
                    try:
                        score(**{name: row[name] for name in columns if name in row})
                    except ValueError as error:
                        raise InputError(f"{file.place(index)}: {error}.") from None
