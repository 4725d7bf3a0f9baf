"""What the tests of whole runs share."""

from tests.project import lines
from tidemill.run.actors.learner_group import LearnerGroup

LORA = ["model.lora.rank=2", "train.learning_rate=1e-2"]


def before_training(monkeypatch, act):
    """Calls `act(step)` before each step's update."""

    async def train(learners, step, *more, train=LearnerGroup.train):
        act(step)
        return await train(learners, step, *more)

    monkeypatch.setattr(LearnerGroup, "train", train)


def outcomes(run):
    return [entry["outcome"] for entry in lines(run.folder / "ledger.jsonl") if entry["task"].startswith("train")]
