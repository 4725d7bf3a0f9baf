"""The block table and its strategy against a provider that queues, fails, forgets jobs and stops answering."""

import math

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tidemill.cluster import BlockState, JobStatus, Strategy
from tidemill.cluster.autoscale.block_table import SHUTDOWN_GRACE_S, BlockTable
from tidemill.cluster.strategy import MAX_BACKOFF_S

SLOTS, MAX_BLOCKS, IDLE_S, DRAIN_S, START_S = 4, 4, 30, 20, 100
PICKS = st.integers(0, 20)


class Simulation:
    """Does what the autoscaler does, with jobs that are only names."""

    def __init__(self, min_blocks=0):
        strategy = Strategy(slots_per_block=SLOTS, min_blocks=min_blocks, max_blocks=MAX_BLOCKS, max_idle_s=IDLE_S)
        self.table = BlockTable(strategy, drain_s=DRAIN_S, start_timeout_s=START_S)
        self.now, self.load, self.min_blocks = 0, 0, min_blocks
        self.answers, self.refuses = True, False
        self.jobs, self.submitted, self.cancelled = {}, [], []

    @property
    def wanted(self):
        return min(max(math.ceil(self.load / SLOTS), self.min_blocks), MAX_BLOCKS)

    def blocks_in(self, *states):
        return [self.table.blocks[job] for job, state in self.jobs.items() if state in states]

    def start(self, block, serves=True):
        self.jobs[block.job] = BlockState.RUNNING
        if serves and block.drain_deadline is None:
            block.nodes.add("node")
            self.table.node_serving(block)

    def end(self, block, state):
        if block.nodes:
            self.table.node_left(block, "node", self.now)
        self.jobs[block.job] = state

    def tick(self, seconds=1):
        self.now, table = self.now + seconds, self.table
        if self.answers:
            for job in table.jobs_to_cancel(self.now):
                block = table.blocks[job]
                assert not block.nodes or self.now >= block.drain_deadline + SHUTDOWN_GRACE_S, "work was cut short"
                if self.jobs[job] in (BlockState.PENDING, BlockState.RUNNING):
                    self.cancelled.append(job)
                    self.end(block, BlockState.CANCELLED)
            table.update({job: JobStatus(self.jobs[job]) for job in table.jobs if self.jobs[job]}, self.now)
        else:
            table.outage = "no answer"
        for block in table.blocks.values():
            block.set_load(int(bool(block.nodes and self.load)), self.now)
        for _ in range(table.plan(self.load, self.now)):
            block = table.add(self.now)
            self.submitted.append(self.now)
            if self.refuses:
                table.submission_refused(block, "refused", self.now)
                break
            block.job, self.jobs[block.name] = block.name, BlockState.PENDING


class Histories(RuleBasedStateMachine):
    @initialize(min_blocks=st.integers(0, 1))
    def begin(self, min_blocks):
        self.sim = Simulation(min_blocks)

    @rule(load=st.integers(0, 24))
    def load_changes(self, load):
        self.sim.load = load

    @rule(seconds=st.sampled_from([1, 1, 10, 45]))
    def time_passes(self, seconds):
        before = len(self.sim.submitted)
        self.sim.tick(seconds)
        assert self.sim.answers or len(self.sim.submitted) == before

    @rule(answers=st.booleans(), refuses=st.booleans())
    def provider_changes(self, answers, refuses):
        self.sim.answers, self.sim.refuses = answers, refuses

    @precondition(lambda self: self.sim.blocks_in(BlockState.PENDING))
    @rule(pick=PICKS, serves=st.booleans())
    def job_starts(self, pick, serves):
        queued = self.sim.blocks_in(BlockState.PENDING)
        self.sim.start(queued[pick % len(queued)], serves)

    @precondition(lambda self: self.sim.blocks_in(BlockState.PENDING, BlockState.RUNNING))
    @rule(
        pick=PICKS,
        ending=st.sampled_from([BlockState.FAILED, BlockState.CANCELLED, BlockState.COMPLETED, None, "warned"]),
    )
    def job_ends_or_is_forgotten(self, pick, ending):
        alive = self.sim.blocks_in(BlockState.PENDING, BlockState.RUNNING)
        block = alive[pick % len(alive)]
        if ending != "warned":
            self.sim.end(block, ending)
        elif block.nodes:
            self.sim.table.node_draining(block, self.sim.now + DRAIN_S, self.sim.now)

    @invariant()
    def the_provider_never_has_more_than_max_blocks_and_every_job_is_known(self):
        alive = self.sim.blocks_in(BlockState.PENDING, BlockState.RUNNING)
        assert len(alive) <= MAX_BLOCKS and {block.job for block in alive} <= set(self.sim.table.jobs)

    def teardown(self):
        """Once all is well it comes to the wanted number, and then changes nothing."""
        if sim := getattr(self, "sim", None):
            sim.answers, sim.refuses = True, False
            for _ in range(int(START_S + 2 * MAX_BACKOFF_S + IDLE_S + DRAIN_S + SHUTDOWN_GRACE_S) // 20):
                sim.tick(20)
            settled = len(sim.submitted), len(sim.cancelled)
            assert len(sim.blocks_in(BlockState.PENDING, BlockState.RUNNING)) == sim.wanted
            for _ in range(5):
                sim.tick(10_000)
            assert (len(sim.submitted), len(sim.cancelled)) == settled


TestHistories = Histories.TestCase
TestHistories.settings = settings(max_examples=300, stateful_step_count=50)


def test_under_a_steady_load_a_queued_job_keeps_its_place():
    sim = Simulation()
    sim.load = 3
    for _ in range(1000):
        sim.tick(12)
    assert (sim.submitted, sim.cancelled) == ([12], [])


def test_three_rounds_of_failures_end_the_run_where_no_block_has_served():
    sim = Simulation()
    sim.load, sim.refuses = 16, True
    while not sim.table.must_give_up:
        sim.tick()
    assert len(sim.submitted) == 3 and sim.table.last_failure.drain_reason == "refused"


def test_refusals_at_a_limit_for_each_user_end_no_run_whose_other_jobs_queue_or_drain():
    sim = Simulation()
    sim.load = 1
    sim.tick()
    (block,) = sim.table.blocks.values()
    sim.load, sim.refuses = 16, True
    for change in (lambda: None, lambda: (sim.start(block), sim.table.node_draining(block, math.inf, sim.now))):
        change()
        for _ in range(20):
            sim.tick(MAX_BACKOFF_S)
            assert not sim.table.must_give_up
        assert sim.table.keeps_failing
    sim.end(block, BlockState.COMPLETED)
    sim.refuses = False
    while len(sim.blocks_in(BlockState.PENDING)) < MAX_BLOCKS:
        assert not sim.table.must_give_up
        sim.tick()


def test_a_job_that_runs_but_never_serves_is_cancelled_as_a_failure():
    sim = Simulation()
    sim.load = 1
    sim.tick()
    (block,) = sim.table.blocks.values()
    sim.start(block, serves=False)
    sim.tick()
    assert (sim.table.state(block), sim.table.reason(block)) == (BlockState.PENDING, "starting")
    sim.tick(START_S)
    sim.tick()
    assert (sim.table.state(block), sim.cancelled) == (BlockState.FAILED, [block.job])


def test_a_block_that_drains_itself_is_replaced_while_it_drains_and_is_no_failure():
    sim = Simulation()
    sim.load = 1
    sim.tick()
    (block,) = sim.table.blocks.values()
    sim.start(block)
    sim.table.node_draining(block, sim.now + DRAIN_S, sim.now)
    sim.tick()
    assert (len(sim.submitted), sim.cancelled) == (2, [])
    sim.end(block, BlockState.FAILED)  # as Slurm has it for a job that exits on a signal
    sim.tick()
    assert (sim.table.state(block), sim.table.last_failure) == (BlockState.COMPLETED, None)


def test_a_block_that_is_only_surplus_lets_its_tasks_have_their_whole_time():
    sim = Simulation()
    sim.load = 2 * SLOTS
    sim.tick()
    sim.tick()
    assert sim.table.waits_s() == [math.inf] * 2
    for block in sim.table.blocks.values():
        sim.start(block)
    sim.tick()
    assert sim.table.waits_s() == [1, 1]
    for now in (10, 10 + IDLE_S):
        sim.table.plan(2, now, longest_task_s=1000)
    assert {block.drain_deadline for block in sim.table.blocks.values()} == {None, 10 + IDLE_S + 1000}
