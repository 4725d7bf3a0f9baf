"""A run's whole config, composed of each part's own options."""

from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any

from tidemill.cluster.config import ClusterConfig, FleetConfig
from tidemill.core.options import Options, option
from tidemill.data.config import DataConfig
from tidemill.engine.config import EngineConfig
from tidemill.model.config import ModelConfig
from tidemill.rewards.config import RewardConfig
from tidemill.rollout.config import SchedulerConfig
from tidemill.serving.config import AuxiliaryConfig, TeacherConfig
from tidemill.store.config import StoreConfig
from tidemill.trainer.config import TrainerConfig
from tidemill.workflows.config import RolloutConfig, WorkflowConfig


@dataclass(frozen=True, kw_only=True)
class LoopConfig(Options):
    steps: int = option(100, "Training steps. Raise it and run again to go on from the end.", resumable=True, ge=1)
    tasks_per_step: int = option(8, "Tasks in a step. Each gets `rollout.group_size` rollouts.", ge=1)
    seed: int = option(0, "Decides the order of the tasks and every sampled token.", ge=0)
    max_staleness: int = option(
        0, "How many steps rollouts may run ahead of the trainer. 0 is synchronous.", resumable=True, ge=0
    )
    take_ready: bool = option(
        False,
        "A step [takes the groups that are complete](../how-to/handle-slow-rollouts.md#train-on-what-is-ready), and "
        "doesn't wait for its own tasks. It needs a `max_staleness`.",
        resumable=True,
    )
    ranks: int = option(
        1, "Trainer processes, one for each GPU. Several shard the model with FSDP2.", resumable=True, ge=1
    )
    eval_every: int = option(
        10,
        "Steps between evaluations, in addition to those at step 0 and the end. 0 means only those.",
        resumable=True,
        ge=0,
    )
    checkpoint_every: int = option(
        10,
        "Steps between checkpoints, in addition to those at the end and on Ctrl-C. 0 means only those.",
        resumable=True,
        ge=0,
    )
    checkpoint_every_s: float | None = option(
        None,
        "After so many seconds without a checkpoint, save one, which displaces none of those. 0 means never. By "
        "default 1,800, or 0 if `checkpoint_every` is 0.",
        resumable=True,
        ge=0,
    )
    keep_checkpoints: int = option(
        2, "How many checkpoints are kept. Each takes 12 bytes per trained parameter.", resumable=True, ge=1
    )
    keep_best: bool = option(
        False, "Also keep the checkpoint with the [best held-out reward](../how-to/keep-the-best.md).", resumable=True
    )
    patience: int = option(
        0, "Stop after this many evaluations in a row with no new best. 0 never stops.", resumable=True, ge=0
    )


@dataclass(frozen=True, kw_only=True)
class TrainConfig(TrainerConfig, LoopConfig):
    """The loop, the method and the optimiser. A step samples a batch, and learns from it."""


@dataclass(frozen=True, kw_only=True)
class TrackingConfig(Options):
    """[Copies of the metrics](../how-to/monitor.md#tensorboard-and-weights--biases) for other tools."""

    tensorboard: bool = option(False, "Write the metrics to `tensorboard/` in the run's folder.", resumable=True)
    wandb: str = option("", "Send the metrics and the config to this project of Weights & Biases.", resumable=True)


@dataclass(frozen=True, kw_only=True)
class SourceConfig(Options):
    """One task file of a [mixture](../how-to/mix-tasks.md), with its own `data`, `reward` and `workflow` tables."""

    weight: float = option(1.0, "Its share of the tasks, relative to the other files' weights.", gt=0)
    data: DataConfig
    reward: RewardConfig = field(default_factory=RewardConfig)
    workflow: WorkflowConfig = field(default_factory=WorkflowConfig)


@dataclass(frozen=True, kw_only=True)
class RunConfig(Options):
    model: ModelConfig
    data: DataConfig
    reward: RewardConfig = field(default_factory=RewardConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    workflow: WorkflowConfig = field(default_factory=WorkflowConfig)
    mixture: dict[str, SourceConfig] = option({}, "A table for each task file.")
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    auxiliary: dict[str, AuxiliaryConfig] = option({}, "A table for each model.")
    engine: EngineConfig = field(default_factory=EngineConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    store: StoreConfig = field(default_factory=StoreConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    fleet: FleetConfig = field(default_factory=FleetConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)

    @property
    def sources(self) -> dict[str, SourceConfig]:
        """The task files by label. Without a mixture there is one, whose label is empty."""
        return self.mixture or {"": SourceConfig(data=self.data, reward=self.reward, workflow=self.workflow)}

    @property
    def other_models(self) -> dict[str, TeacherConfig | AuxiliaryConfig]:
        """The teacher and the auxiliary models, by section."""
        teacher = {"teacher": self.teacher} if self.teacher.name else {}
        return {**teacher, **{f"auxiliary.{label}": model for label, model in self.auxiliary.items()}}


CODE_KEYS = ("reward.name", "workflow.name", "workflow.environment", "workflow.agent", "train.advantage", "train.loss")
"""Options that may name a user's file, as each of `reward.parts` and `workflow.tools` may."""


def _walk(kind: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any]]]:
    for each in fields(kind):
        yield prefix + each.name, each
        if is_dataclass(each.type):
            yield from _walk(each.type, f"{prefix}{each.name}.")


SECTIONS: dict[str, Any] = {key: each.type for key, each in _walk(RunConfig) if is_dataclass(each.type)}
"""The config classes by section, such as `train` or `scheduler.over_rollout`."""
OPTIONS = {key: each for key, each in _walk(RunConfig) if key not in SECTIONS}
"""The options by key, such as `train.steps`."""
LABELLED = {"mixture": SourceConfig, "auxiliary": AuxiliaryConfig}
"""The options that are a table of sections, each under a label of the user's."""


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """From options by key to a table for each section."""
    tables: dict[str, dict[str, Any]] = {"": {}} | {section: {} for section in SECTIONS}
    for key, value in [*list(tables.items())[1:], *values.items()]:
        section, _, name = key.rpartition(".")
        tables[section][name] = value
    return tables[""]


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The reverse of `nested`. Keys that are not options are kept as they come."""
    values: dict[str, Any] = {}
    for name, value in table.items():
        key = f"{prefix}{name}"
        values |= flattened(value, f"{key}.") if key in SECTIONS and isinstance(value, Mapping) else {key: value}
    return values
