"""The workflow of `overlap.py`: a completion, a log-normal wait for a tool, and a second completion."""

import asyncio
import random

from tidemill import Experience, Workflow

MEDIAN_S, SIGMA, LONGEST_S = 1.0, 1.2, 60.0


class SlowTool(Workflow):
    is_async = can_repeat = True

    async def run_async(self) -> list[Experience]:
        firsts = await self.model.chat_async(self.task.messages, n=self.repeat_times)
        episodes = await asyncio.gather(*map(self._second_turn, firsts, range(self.repeat_times)))
        return [turn for episode in episodes for turn in episode]

    async def _second_turn(self, first: Experience, rollout: int) -> list[Experience]:
        chance = random.Random(f"{self.task.seed}/{rollout}")
        await asyncio.sleep(min(LONGEST_S, MEDIAN_S * chance.lognormvariate(0, SIGMA)))
        turn = [{"role": "assistant", "content": first.response_text}, {"role": "user", "content": "Done."}]
        (second,) = await self.model.chat_async([*self.task.messages, *turn])
        first.eid.run = second.eid.run = rollout
        second.eid.step, second.reward = 1, chance.random()
        return [first, second]
