"""Parsl's side of `fleet.py`: its own strategy and executor, with the simulated cluster behind them.

Only what would reach a socket or a batch system is replaced, and the clock.
"""

import logging
import sys
from typing import Any
from unittest import mock

from parsl.executors import HighThroughputExecutor
from parsl.jobs.states import JobState, JobStatus
from parsl.jobs.strategy import Strategy
from parsl.providers.base import ExecutionProvider
from parts.fleet.simulation import CASES, IDLE_S, SLOTS, TICK_S, Simulation
from parts.harness import send_result

EPOCH = 1e9  # Parsl takes a time of 0 for none


class Provider(ExecutionProvider):
    label = "simulated"
    status_polling_interval = TICK_S  # where its Slurm provider has 60

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self.init_blocks, self.min_blocks, self.max_blocks = 0, 0, simulation.case.max_nodes
        self.nodes_per_block, self.parallelism = 1, 1.0
        self.mem_per_node, self.cores_per_node = None, SLOTS

    def submit(self, command: str, tasks_per_node: int, job_name: str = "") -> str:
        return self.simulation.submit()

    def status(self, job_ids: list[str]) -> list[JobStatus]:
        return [JobStatus(self._state(name)) for name in job_ids]

    def cancel(self, job_ids: list[str]) -> list[bool]:
        for name in job_ids:
            self.simulation.cancel(name)
        return [True] * len(job_ids)

    def _state(self, name: str) -> JobState:
        if (node := self.simulation.nodes.get(name)) is None:
            return JobState.CANCELLED
        return JobState.RUNNING if node.starts_at <= self.simulation.now else JobState.PENDING


class Executor(HighThroughputExecutor):
    def __init__(self, simulation: Simulation) -> None:
        super().__init__(
            provider=Provider(simulation), address="127.0.0.1", max_workers_per_node=SLOTS, encrypted=False
        )
        self.simulation = simulation

    def outstanding(self) -> int:
        return self.simulation.outstanding

    def connected_managers(self) -> list[dict[str, Any]]:
        return [
            {"active": True, "block_id": self.job_ids_to_block[node.id], "tasks": len(node.episodes)}
            | {"idle_duration": 0.0 if node.idle_since is None else self.simulation.now - node.idle_since}
            for node in self.simulation.nodes.values()
            if node.serves
        ]

    def connected_blocks(self) -> Any:
        return self.blocks_to_job_id.keys()

    def forget_ended_jobs(self) -> None:
        """They have no part in any decision, and polling a million of them would take the simulation hours."""
        for job in self.job_ids_to_block.keys() - self.simulation.nodes.keys():
            del self.blocks_to_job_id[block := self.job_ids_to_block.pop(job)]
            self._simulated_status.pop(block, None)

    def _hold_block(self, block_id: str) -> None:
        """The job is cancelled in the same instant."""

    def _get_launch_command(self, block_id: str) -> str:
        return ""


def main(case: str, seed: str, name: str) -> None:
    logging.disable()
    simulation = Simulation(CASES[case], int(seed))
    executor, strategy = Executor(simulation), Strategy(strategy=name, max_idletime=IDLE_S)
    if executor.workers_per_node != SLOTS:
        sys.exit(f"Parsl counts {executor.workers_per_node} slots on a node.")
    strategy.add_executors([executor])

    def scale() -> None:
        executor.forget_ended_jobs()
        executor.poll_facade()
        strategy.strategize([executor])

    with mock.patch("time.time", lambda: EPOCH + simulation.now):
        send_result(simulation.run(scale))


if __name__ == "__main__":
    main(*sys.argv[1:])
