"""The default workflow: ask the prompt, and score each answer."""

import asyncio

from tidemill.core.experience import Experience
from tidemill.workflows.workflow import Workflow


class SingleTurn(Workflow):
    is_async = True
    can_repeat = True

    async def run_async(self) -> list[Experience]:
        answers = await self.model.chat_async(self.task.messages, n=self.repeat_times)
        for run, answer in enumerate(answers, start=self.run_id_base):
            answer.eid.run = run
        # Every call runs to its end before a failure is raised: cancelling one would cost a grader process.
        for failure in await asyncio.gather(*map(self._score, answers), return_exceptions=True):
            if failure is not None:
                raise failure
        return answers

    async def _score(self, answer: Experience) -> None:
        assert self.task.reward_fn is not None and answer.response_text is not None
        answer.reward, parts = await self.task.reward_fn(answer.response_text, self.task.raw_task)
        answer.metrics.update(parts)
