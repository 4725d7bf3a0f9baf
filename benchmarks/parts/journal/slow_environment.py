"""The environment of `journal.py`: one turn, and then a wait. It logs each episode's task as that episode ends."""

import asyncio
import random
from pathlib import Path
from typing import Any

SHORTEST_S, LONGEST_S = 15.0, 25.0


class SlowEnvironment:
    def __init__(self, log: str) -> None:
        self._log = Path(log)

    def reset(self, row: dict[str, Any]) -> str:
        self._row = row["number"]
        self._log.touch()
        return "Go."

    async def step(self, action: str) -> tuple[str, float, bool]:
        await asyncio.sleep(random.uniform(SHORTEST_S, LONGEST_S))
        with self._log.open("a") as log:
            print(self._row, file=log)
        return "", random.random(), True
