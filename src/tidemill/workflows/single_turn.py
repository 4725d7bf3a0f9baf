"""The default workflow: ask the prompt, and score each completion."""

from typing import Any

from tidemill.core.experience import Experience
from tidemill.core.scores import Score
from tidemill.workflows.workflow import Workflow


class SingleTurn(Workflow):
    is_async = True
    can_repeat = True

    async def run_async(self) -> list[Experience]:
        completions = await self.model.chat_async(self.task.messages, n=self.repeat_times)
        reward: Any = self.task.reward_fn  # a `Reward`, which can score a whole group at once
        scores = (
            await reward.of_group(completions, self.task.raw_task) if reward else [Score(None, {})] * len(completions)
        )
        for rollout, (completion, score) in enumerate(zip(completions, scores, strict=True), start=self.run_id_base):
            completion.eid.run, completion.reward = rollout, score.reward
            completion.metrics.update(score.parts)
        return completions
