"""The workflow of supervised training: the row's own completion stands in for a sampled answer."""

from tidemill.core.experience import Experience
from tidemill.data.task_file import completion_of
from tidemill.workflows.workflow import Workflow


class Demonstration(Workflow):
    """Each assistant message is a turn. In an evaluation, the reward is the mean log-probability of their tokens."""

    is_async = True

    async def run_async(self) -> list[Experience]:
        chat, turns = list(self.task.messages), list[Experience]()
        for message in completion_of(self.task.raw_task):
            if message["role"] == "assistant":
                turns.append(await self.model._demonstration(chat, message))
                turns[-1].eid.step = len(turns) - 1
            chat.append(message)
        if self.task.is_eval:
            import torch

            logprobs = [(await self.model.logprobs_async(turn.tokens))[turn.prompt_length - 1 :] for turn in turns]
            turns[-1].reward = float(torch.cat(logprobs).mean())
        return turns
