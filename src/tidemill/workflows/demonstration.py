"""The workflow of supervised training: the row's own completion stands in for a sampled answer."""

from tidemill.core.experience import Experience
from tidemill.data.completions import as_messages, is_learnt
from tidemill.workflows.workflow import Workflow


class Demonstration(Workflow):
    """Each assistant message is a turn. In an evaluation, the reward is the mean log-probability of their tokens."""

    is_async = True

    async def run_async(self) -> list[Experience]:
        arguments, turns = self.task.workflow_args, list[Experience]()
        is_logged = arguments["column"] == "messages"  # it has its own prompt
        chat = list(arguments["messages"] if is_logged else self.task.messages)
        first = len(chat)
        for message in as_messages(self.task.raw_task[arguments["column"]]):
            if is_learnt(message) and chat:
                # Only a prompt can end in the start of a reply.
                options = {"continue_final_message": False} if len(chat) > first or is_logged else {}
                turns.append(await self.model._demonstration(chat, message, **options))
                turns[-1].eid.step = len(turns) - 1
            chat.append(message)
        if self.task.is_eval:
            import torch

            logprobs = [(await self.model.logprobs_async(turn.tokens))[turn.prompt_length - 1 :] for turn in turns]
            turns[-1].reward = float(torch.cat(logprobs).mean())
        return turns
