"""From a run's task numbers and held-out rows to the scheduler's tasks. No I/O."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tidemill.core.seeds import derive_seed
from tidemill.data.order import draw_at, row_at
from tidemill.run.config import RunConfig
from tidemill.run.inputs.sources import Source
from tidemill.workflows.agent import AgentRuns
from tidemill.workflows.conversation import Conversations
from tidemill.workflows.demonstration import Demonstration
from tidemill.workflows.episodic import Rules
from tidemill.workflows.single_turn import SingleTurn
from tidemill.workflows.workflow import Task


class Pick(NamedTuple):
    source: Source
    row: int
    epoch: int = 0


def training_picks(sources: Sequence[Source], numbers: Iterable[int], seed: int) -> dict[str, Pick]:
    """By their names in the ledger."""
    picks, weights = {}, [source.config.weight for source in sources]
    for number in numbers:
        index, position = draw_at(number, weights)
        epoch, row = row_at(position, len(sources[index].train.rows), seed)
        picks[f"train/{number}"] = Pick(sources[index], row, epoch)
    return picks


def held_out_picks(sources: Iterable[Source], split: str, step: int, rows: slice = slice(None)) -> dict[str, Pick]:
    return {
        "/".join(filter(None, [split, str(step), source.name, str(row)])): Pick(source, row)
        for source in sources
        if source.eval
        for row in range(len(source.eval.rows))[rows]
    }


def task_for(config: RunConfig, pick: Pick, split: str, step: int, samples: int | None) -> Task:
    """A held-out task gets one greedy answer, or so many `samples`."""
    (source, row, epoch), rollout, is_eval = pick, config.rollout, split != "train"
    file, workflow, is_supervised = source.file(split), source.config.workflow, config.train.algorithm == "sft"
    is_given = is_supervised and not is_eval
    kind: Any
    arguments = workflow.args
    if workflow.is_conversation or (workflow.agent and not is_given):
        kind = AgentRuns if workflow.agent else Conversations
        arguments = {"rules": Rules(workflow, file.config.messages, None if is_eval else step - 1, is_given)}
    elif is_given or (is_supervised and not (workflow.name or source.reward)):
        kind = Demonstration
    else:
        kind = workflow.name or SingleTurn
    sampling = {"temperature": rollout.temperature, "top_p": rollout.top_p, "top_k": rollout.top_k}
    return Task(
        workflow=kind,
        raw_task=file.rows[row],
        workflow_args=arguments,
        repeat_times=(samples or 1) if is_eval or is_given else rollout.group_size,
        is_eval=is_eval,
        messages=file.chat(row),
        reward_fn=source.reward,
        rollout_args={"max_new_tokens": rollout.max_new_tokens, "stop": rollout.stop}
        | ({"temperature": 0.0} if is_eval and not samples else sampling),
        seed=derive_seed(config.train.seed, split, epoch, row, *filter(None, [source.name])),
    )
