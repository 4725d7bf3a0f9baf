"""A run's whole config, composed of each part's own options."""

from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields
from typing import Any

from tidemill.core.options import Options, option
from tidemill.data.config import DataConfig
from tidemill.engine.config import EngineConfig
from tidemill.model.config import ModelConfig
from tidemill.rewards.config import RewardConfig
from tidemill.rollout.config import SchedulerConfig
from tidemill.store.config import StoreConfig
from tidemill.trainer.config import TrainerConfig
from tidemill.workflows.config import RolloutConfig, WorkflowConfig


@dataclass(frozen=True, kw_only=True)
class LoopConfig(Options):
    steps: int = option(100, "Training steps. Raise it and run again to go on from the end.", resumable=True, ge=1)
    tasks_per_step: int = option(8, "Tasks in a step, each answered `rollout.group_size` times.", ge=1)
    seed: int = option(0, "Decides the order of the tasks and every sampled token.", ge=0)
    eval_every: int = option(
        10, "Steps between evaluations, beside those at step 0 and the end. 0 is only those.", resumable=True, ge=0
    )
    checkpoint_every: int = option(
        10, "Steps between checkpoints, beside those at the end and on Ctrl-C. 0 is only those.", resumable=True, ge=0
    )
    keep_checkpoints: int = option(
        2, "How many of the latest are kept. Each takes 12 bytes a parameter.", resumable=True, ge=1
    )


@dataclass(frozen=True, kw_only=True)
class TrainConfig(TrainerConfig, LoopConfig):
    """The loop and the optimiser. A step samples a batch, and updates the weights once."""


@dataclass(frozen=True, kw_only=True)
class RunConfig(Options):
    model: ModelConfig
    data: DataConfig
    reward: RewardConfig = field(default_factory=RewardConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    workflow: WorkflowConfig = field(default_factory=WorkflowConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    store: StoreConfig = field(default_factory=StoreConfig)


SECTIONS: dict[str, Any] = {section.name: section.type for section in fields(RunConfig)}


def all_options() -> Iterator[tuple[str, Field[Any]]]:
    """Every option, by its key, such as `train.steps`."""
    for section, kind in SECTIONS.items():
        for each in fields(kind):
            yield f"{section}.{each.name}", each
