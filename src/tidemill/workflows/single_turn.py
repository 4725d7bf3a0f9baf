"""The default workflow: ask the prompt, and score each answer."""

from typing import Any

from tidemill.core.experience import Experience
from tidemill.core.scores import Score
from tidemill.workflows.workflow import Workflow


class SingleTurn(Workflow):
    is_async = True
    can_repeat = True

    async def run_async(self) -> list[Experience]:
        answers = await self.model.chat_async(self.task.messages, n=self.repeat_times)
        reward: Any = self.task.reward_fn  # a `Reward`, which can score a whole group at once
        scores = await reward.of_group(answers, self.task.raw_task) if reward else [Score(None, {})] * len(answers)
        for rollout, (answer, score) in enumerate(zip(answers, scores, strict=True), start=self.run_id_base):
            answer.eid.run, answer.reward = rollout, score.reward
            answer.metrics.update(score.parts)
        return answers
