"""The roster and its strategy against a provider that queues, fails, forgets jobs and stops answering."""

import math

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tidemill.cluster import BlockState, JobStatus, Strategy
from tidemill.cluster.autoscale.block_table import LEAVING_S, BlockTable
from tidemill.cluster.strategy import LONGEST_BACKOFF_S

SLOTS, MOST, IDLE_S, DRAIN_S, START_S = 4, 4, 30, 20, 100
PICKS = st.integers(0, 20)


class World:
    """Does what the autoscaler does, with jobs that are only names."""

    def __init__(self, least=0):
        strategy = Strategy(slots_per_block=SLOTS, min_blocks=least, max_blocks=MOST, max_idle_s=IDLE_S)
        self.roster = BlockTable(strategy, drain_s=DRAIN_S, start_timeout_s=START_S)
        self.now, self.load, self.least = 0, 0, least
        self.answers, self.refuses = True, False
        self.jobs, self.submitted, self.cancelled = {}, [], []

    @property
    def wanted(self):
        return min(max(math.ceil(self.load / SLOTS), self.least), MOST)

    def among(self, *states):
        return [self.roster.entries[job] for job, state in self.jobs.items() if state in states]

    def start(self, entry, serves=True):
        self.jobs[entry.job] = BlockState.RUNNING
        if serves and entry.leave_by is None:
            entry.nodes.add("node")
            self.roster.serves(entry)

    def end(self, entry, state):
        if entry.nodes:
            self.roster.node_left(entry, "node", self.now)
        self.jobs[entry.job] = state

    def tick(self, seconds=1):
        self.now, roster = self.now + seconds, self.roster
        if self.answers:
            for job in roster.to_cancel(self.now):
                entry = roster.entries[job]
                assert not entry.nodes or self.now >= entry.leave_by + LEAVING_S, "work was cut short"
                if self.jobs[job] in (BlockState.PENDING, BlockState.RUNNING):
                    self.cancelled.append(job)
                    self.end(entry, BlockState.CANCELLED)
            roster.heard({job: JobStatus(self.jobs[job]) for job in roster.jobs if self.jobs[job]}, self.now)
        else:
            roster.silence = "no answer"
        for entry in roster.entries.values():
            roster.note_load(entry, int(bool(entry.nodes and self.load)), self.now)
        for _ in range(roster.plan(self.load, self.now)):
            entry = roster.open(self.now)
            self.submitted.append(self.now)
            if self.refuses:
                roster.refused(entry, "refused", self.now)
                break
            entry.job, self.jobs[entry.name] = entry.name, BlockState.PENDING


class Histories(RuleBasedStateMachine):
    @initialize(least=st.integers(0, 1))
    def begin(self, least):
        self.world = World(least)

    @rule(load=st.integers(0, 24))
    def load_changes(self, load):
        self.world.load = load

    @rule(seconds=st.sampled_from([1, 1, 10, 45]))
    def time_passes(self, seconds):
        before = len(self.world.submitted)
        self.world.tick(seconds)
        assert self.world.answers or len(self.world.submitted) == before

    @rule(answers=st.booleans(), refuses=st.booleans())
    def provider_changes(self, answers, refuses):
        self.world.answers, self.world.refuses = answers, refuses

    @precondition(lambda self: self.world.among(BlockState.PENDING))
    @rule(pick=PICKS, serves=st.booleans())
    def job_starts(self, pick, serves):
        queued = self.world.among(BlockState.PENDING)
        self.world.start(queued[pick % len(queued)], serves)

    @precondition(lambda self: self.world.among(BlockState.PENDING, BlockState.RUNNING))
    @rule(
        pick=PICKS,
        ending=st.sampled_from([BlockState.FAILED, BlockState.CANCELLED, BlockState.COMPLETED, None, "warned"]),
    )
    def job_ends_or_is_forgotten(self, pick, ending):
        alive = self.world.among(BlockState.PENDING, BlockState.RUNNING)
        entry = alive[pick % len(alive)]
        if ending != "warned":
            self.world.end(entry, ending)
        elif entry.nodes:
            self.world.roster.node_drains(entry, self.world.now + DRAIN_S, self.world.now)

    @invariant()
    def the_provider_never_has_more_than_max_blocks_and_every_job_is_known(self):
        alive = self.world.among(BlockState.PENDING, BlockState.RUNNING)
        assert len(alive) <= MOST and {entry.job for entry in alive} <= set(self.world.roster.jobs)

    def teardown(self):
        """Once all is well it comes to the wanted number, and then changes nothing."""
        if world := getattr(self, "world", None):
            world.answers, world.refuses = True, False
            for _ in range(int(START_S + 2 * LONGEST_BACKOFF_S + IDLE_S + DRAIN_S + LEAVING_S) // 20):
                world.tick(20)
            settled = len(world.submitted), len(world.cancelled)
            assert len(world.among(BlockState.PENDING, BlockState.RUNNING)) == world.wanted
            for _ in range(5):
                world.tick(10_000)
            assert (len(world.submitted), len(world.cancelled)) == settled


TestHistories = Histories.TestCase
TestHistories.settings = settings(max_examples=300, stateful_step_count=50)


def test_under_a_steady_load_a_queued_job_keeps_its_place():
    world = World()
    world.load = 3
    for _ in range(1000):
        world.tick(12)
    assert (world.submitted, world.cancelled) == ([12], [])


def test_three_rounds_of_failures_are_hopeless_where_no_block_has_served():
    world = World()
    world.load, world.refuses = 16, True
    while not world.roster.is_stranded:
        world.tick()
    assert len(world.submitted) == 3 and world.roster.last_failure.why == "refused"


def test_refusals_at_a_limit_for_each_user_strand_no_run_whose_other_jobs_queue_or_drain():
    world = World()
    world.load = 1
    world.tick()
    (entry,) = world.roster.entries.values()
    world.load, world.refuses = 16, True
    for change in (lambda: None, lambda: (world.start(entry), world.roster.node_drains(entry, math.inf, world.now))):
        change()
        for _ in range(20):
            world.tick(LONGEST_BACKOFF_S)
            assert not world.roster.is_stranded
        assert world.roster.is_hopeless
    world.end(entry, BlockState.COMPLETED)
    world.refuses = False
    while len(world.among(BlockState.PENDING)) < MOST:
        assert not world.roster.is_stranded
        world.tick()


def test_a_job_that_runs_but_never_serves_is_cancelled_as_a_failure():
    world = World()
    world.load = 1
    world.tick()
    (entry,) = world.roster.entries.values()
    world.start(entry, serves=False)
    world.tick()
    assert (world.roster.state(entry), world.roster.reason(entry)) == (BlockState.PENDING, "starting")
    world.tick(START_S)
    world.tick()
    assert (world.roster.state(entry), world.cancelled) == (BlockState.FAILED, [entry.job])


def test_a_block_that_drains_itself_is_replaced_while_it_drains_and_is_no_failure():
    world = World()
    world.load = 1
    world.tick()
    (entry,) = world.roster.entries.values()
    world.start(entry)
    world.roster.node_drains(entry, world.now + DRAIN_S, world.now)
    world.tick()
    assert (len(world.submitted), world.cancelled) == (2, [])
    world.end(entry, BlockState.FAILED)  # as Slurm has it for a job that exits on a signal
    world.tick()
    assert (world.roster.state(entry), world.roster.last_failure) == (BlockState.COMPLETED, None)


def test_a_block_that_is_only_surplus_lets_its_tasks_have_their_whole_time():
    world = World()
    world.load = 2 * SLOTS
    world.tick()
    world.tick()
    assert world.roster.waits_s() == [math.inf] * 2
    for entry in world.roster.entries.values():
        world.start(entry)
    world.tick()
    assert world.roster.waits_s() == [1, 1]
    for now in (10, 10 + IDLE_S):
        world.roster.plan(2, now, longest_task_s=1000)
    assert {entry.leave_by for entry in world.roster.entries.values()} == {None, 10 + IDLE_S + 1000}
