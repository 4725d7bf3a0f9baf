"""The workflow of supervised training: the row's own completion stands in for a sampled answer."""

from tidemill.core.experience import Experience
from tidemill.data.task_file import completion_of, is_logged_chat
from tidemill.workflows.workflow import Workflow


class Demonstration(Workflow):
    """Each assistant message is a turn. In an evaluation, the reward is the mean log-probability of their tokens."""

    is_async = True

    async def run_async(self) -> list[Experience]:
        row, chat, turns = self.task.raw_task, list(self.task.messages), list[Experience]()
        if is_logged_chat(row):  # its earlier replies are learnt too
            chat = list(self.task.workflow_args["messages"])
        first = len(chat)
        for message in completion_of(row):
            if message["role"] == "assistant" and message.get("weight") != 0 and chat:
                # Only a prompt can end in the start of a reply.
                options = {"continue_final_message": False} if len(chat) > first or is_logged_chat(row) else {}
                turns.append(await self.model._demonstration(chat, message, **options))
                turns[-1].eid.step = len(turns) - 1
            chat.append(message)
        if self.task.is_eval:
            import torch

            logprobs = [(await self.model.logprobs_async(turn.tokens))[turn.prompt_length - 1 :] for turn in turns]
            turns[-1].reward = float(torch.cat(logprobs).mean())
        return turns
