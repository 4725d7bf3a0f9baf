"""Tidemill post-trains language models by reinforcement learning.

Names are imported on first use, so that importing a part costs only what that part needs.
"""

from typing import TYPE_CHECKING

from tidemill.core.lazy import lazy_exports

if TYPE_CHECKING:
    from tidemill.core.errors import TidemillError
    from tidemill.core.experience import EID, Experience
    from tidemill.policy.policy import Policy
    from tidemill.rollout.config import SchedulerConfig
    from tidemill.rollout.scheduler.scheduler import Scheduler
    from tidemill.run.evaluation.evaluate import evaluate
    from tidemill.run.launch import train
    from tidemill.serving.inference_model import InferenceModel
    from tidemill.serving.wrapper import ModelWrapper
    from tidemill.workflows.workflow import WORKFLOWS, Task, Workflow

__all__ = [
    "EID",
    "WORKFLOWS",
    "Experience",
    "InferenceModel",
    "ModelWrapper",
    "Policy",
    "Scheduler",
    "SchedulerConfig",
    "Task",
    "TidemillError",
    "Workflow",
    "evaluate",
    "train",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "core.errors": ["TidemillError"],
        "core.experience": ["EID", "Experience"],
        "policy.policy": ["Policy"],
        "rollout.config": ["SchedulerConfig"],
        "rollout.scheduler.scheduler": ["Scheduler"],
        "run.evaluation.evaluate": ["evaluate"],
        "run.launch": ["train"],
        "serving.inference_model": ["InferenceModel"],
        "serving.wrapper": ["ModelWrapper"],
        "workflows.workflow": ["WORKFLOWS", "Task", "Workflow"],
    },
)
