from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tidemill.core.experience import EID, Experience
from tidemill.rollout.config import SchedulerConfig
from tidemill.rollout.results import Outcome, RolloutResult
from tidemill.rollout.scheduler.queue import CUT_OFFS_TO_FAIL, FREEZES_TO_CHARGE, LOST_NODES_TO_CHARGE, Queue
from tidemill.rollout.scheduler.scheduler import leading_number

RUNNERS, BATCHES, PICKS = st.integers(0, 2), st.sampled_from([0, 1, "1/eval"]), st.integers(0, 30)


def queue(runners=1, **options):
    made = Queue(SchedulerConfig(**options))
    for runner in range(runners):
        made.runner_ready(runner)
    return made


def outcome(task, rollouts, failed=(), **more):
    experiences = [Experience(tokens=[], eid=EID(task=task, run=run)) for run in rollouts if run not in failed]
    successes = [RolloutResult(None, {})] * len(experiences)
    return Outcome(list(failed), "failed" if failed else None, rollouts=successes, experiences=experiences, **more)


def succeed(tasks, attempt):
    return tasks.finish(attempt.runner, attempt.id, outcome(attempt.subtask.task.number, attempt.subtask.rollouts))


def numbers(attempts):
    return [attempt.subtask.task.number for attempt in attempts]


class Histories(RuleBasedStateMachine):
    """Random finishes, failures, deaths, timeouts and cancellations, with answers that come late or twice."""

    @initialize(split=st.sampled_from([None, 1, 3]), retries=st.integers(0, 2), age=st.sampled_from([None, 2, 5]))
    def start(self, split, retries, age):
        self.retries, self.age, self.now = retries, age, 0
        options = {"max_repeat_times_per_runner": split, "max_retry_times": retries, "max_tasks_per_runner": age}
        dynamic = {"enable": True, "warmup_tasks": 2}
        self.queue = queue(3, max_concurrent_tasks=3, max_timeout=10, dynamic_timeout=dynamic, **options)
        self.given = Counter({0: 0, 1: 0, 2: 0})  # by each runner that is ready
        self.closed = set()
        self.added, self.sent, self.cancelled = [], [], set()
        self.statuses, self.delivered = [], Counter()

    @rule(batch=BATCHES, rollouts=st.integers(1, 4), is_async=st.booleans(), count=st.integers(1, 4))
    def add(self, batch, rollouts, is_async, count):
        for _ in range(count):
            options = {"step": leading_number(batch), "is_async": is_async, "is_eval": batch == "1/eval"}
            assert self.queue.add(batch, None, rollouts, **options) == len(self.added)
            self.added.append((batch, rollouts))

    @precondition(lambda self: self.sent)
    @rule(
        pick=PICKS,
        how=st.sampled_from(["ok", "ok", "fails", "timed_out", "loop_blocked", "dropped"]),
        is_live=st.booleans(),
    )
    def answer(self, pick, how, is_live):
        among = [each for each in self.sent if each[0].id in self.queue.running or not is_live] or self.sent
        attempt, rollouts = among[-1 - pick % len(among)]
        is_wanted, flags = attempt.id in self.queue.running, {} if how in ("ok", "fails") else {how: True}
        answer = outcome(
            attempt.subtask.task.number, rollouts, () if how == "ok" else rollouts[:: 1 + pick % 3], **flags
        )
        assert self.queue.finish(attempt.runner, attempt.id, answer) == is_wanted

    @rule(runner=RUNNERS, how=st.sampled_from(["died", "left", "node left", "froze", "stuck", "silent"]), pick=PICKS)
    def lose(self, runner, how, pick):
        held, self.now = self.queue.attempts_on(runner), self.now + pick
        if how == "died":
            self.queue.runner_died(runner, "died")
        elif how == "left":
            self.queue.runner_left(runner)
        elif how == "node left":
            self.queue.node_left(runner)
        elif how == "froze":
            self.queue.runner_froze(runner)
        else:
            culprit = held[pick % len(held)].id if held and how == "stuck" else None
            self.queue.runner_stuck(runner, culprit, "", self.now)
        del self.given[runner]
        self.closed.discard(runner)

    @rule(runner=st.none() | RUNNERS)
    def hold_up(self, runner):
        self.queue.hold_up(1, runner)

    @rule(runner=RUNNERS)
    def close(self, runner):
        if runner in self.given:
            self.queue.close_runner(runner)
            self.closed.add(runner)

    @rule()
    def replace(self):
        for runner in range(3):
            if runner not in self.given or self.queue.is_exhausted(runner):
                self.queue.runner_ready(runner)
                self.given[runner] = 0
                self.closed.discard(runner)

    @rule(batch=BATCHES)
    def take(self, batch):
        statuses, experiences = self.queue.take(batch)
        assert [status.task for status in statuses] == sorted(status.task for status in statuses)
        self.statuses += statuses
        self.delivered.update((each.eid.task, each.eid.run) for each in experiences)

    @rule(batch=st.none() | BATCHES)
    def cancel(self, batch):
        self.queue.cancel(None if batch is None else [batch], self.now)
        batches = {each for each, _ in self.added if batch in (None, each)}
        for each in batches:
            self.take(each)
            assert self.queue.counts(each) == (0, 0)
        ended = {status.task for status in self.statuses}
        self.cancelled |= {number for number, (each, _) in enumerate(self.added) if each in batches} - ended

    @invariant()
    def runners_are_neither_overloaded_nor_idle_while_work_waits(self):
        for attempt in self.queue.assign(self.now):
            assert 0 < attempt.limit <= 10 and attempt.subtask.task.number not in self.cancelled
            assert attempt.runner in self.given.keys() - self.closed
            self.sent.append((attempt, attempt.subtask.rollouts))
            self.given[attempt.runner] += 1
        for runner, given in self.given.items():
            held = self.queue.attempts_on(runner)
            assert len(held) <= (1 if any(attempt.subtask.exclusive for attempt in held) else 3)
            assert given <= (self.age or given)
            assert held or given == self.age or runner in self.closed or not self.queue.waiting
        subtasks = [*self.queue.waiting.values(), *(attempt.subtask for attempt in self.queue.running.values())]
        assert set(
            Counter((subtask.task.number, run) for subtask in subtasks for run in subtask.rollouts).values()
        ) <= {1}

    def teardown(self):
        if not hasattr(self, "queue"):
            return
        while self.queue.waiting or self.queue.running:
            self.replace()
            self.queue.assign(self.now)
            for attempt in [each for runner in range(3) for each in self.queue.attempts_on(runner)]:
                succeed(self.queue, attempt)
        for batch in (0, 1, "1/eval"):
            self.take(batch)
        assert sorted([*(status.task for status in self.statuses), *self.cancelled]) == list(range(len(self.added)))
        rollouts = Counter(
            (each.task, run) for each in self.statuses if each.ok for run in range(self.added[each.task][1])
        )
        assert self.delivered == rollouts
        assert all(1 <= status.attempts <= self.retries + 1 for status in self.statuses)


TestHistories = Histories.TestCase
TestHistories.settings = settings(max_examples=300, stateful_step_count=40)


def test_the_lowest_batch_goes_first_and_in_order_within_it():
    tasks = queue()
    for batch in ["warm-up", 10, "3/eval", 3, 10]:
        tasks.add(batch, None, 1, step=leading_number(batch), is_async=True)
    assert numbers(tasks.assign(0)) == [3, 2, 1, 4, 0]


def test_one_runner_is_left_to_empty_for_a_sync_task_while_the_others_go_on():
    tasks = queue(2)
    for is_async in (True, True, False, True, True):
        tasks.add(0, None, 1, step=0, is_async=is_async)
    first, _, *later = tasks.assign(0)
    assert (numbers(later), {attempt.runner for attempt in later}) == ([3, 4], {1})
    succeed(tasks, first)
    assert [(attempt.subtask.task.number, attempt.runner) for attempt in tasks.assign(0)] == [(2, 0)]


def test_a_runner_that_has_not_confirmed_a_cancellation_is_the_last_choice():
    tasks = queue(2)
    tasks.add(0, None, 1, step=0, is_async=True)
    tasks.assign(0)
    (cancelled,) = tasks.cancel([0], now=5)
    assert cancelled.due == 7
    for _ in range(3):
        tasks.add(1, None, 1, step=1, is_async=True)
    assert [attempt.runner for attempt in tasks.assign(5)] == [1, 1, 1]


def test_losing_its_node_costs_a_task_no_retry_until_it_has_lost_many():
    tasks = queue(0, max_retry_times=0)
    tasks.add(0, None, 1, step=0, is_async=True)
    for runner in range(LOST_NODES_TO_CHARGE):
        assert tasks.counts(0) == (0, 1)
        tasks.runner_ready(runner)
        tasks.assign(0)
        tasks.node_left(runner)
    (status,), _ = tasks.take(0)
    assert not status.ok and "node has left 10 times" in status.message


def test_a_frozen_runner_costs_a_task_no_retry_unless_the_task_keeps_freezing_it():
    tasks = queue(0, max_retry_times=0)
    tasks.add(0, None, 1, step=0, is_async=True)
    for runner in range(FREEZES_TO_CHARGE):
        assert tasks.counts(0) == (0, 1)
        tasks.runner_ready(runner)
        tasks.assign(0)
        tasks.runner_froze(runner)
    (status,), _ = tasks.take(0)
    assert not status.ok and "freezes again and again" in status.message


def test_an_attempt_that_was_held_up_is_not_charged_and_teaches_the_limit_nothing():
    tasks = queue(max_retry_times=0, max_timeout=100, dynamic_timeout={"enable": True, "warmup_tasks": 1})
    for held_up_s, ending in [(20, "times out"), (20, "succeeds"), (2, "times out")]:
        if not tasks.waiting:
            tasks.add(0, None, 1, step=0, is_async=True)
        (attempt,) = tasks.assign(0)
        tasks.hold_up(held_up_s)
        late = outcome(0, [0], [0], timed_out=True, seconds=100)
        tasks.finish(0, attempt.id, late if ending == "times out" else outcome(0, [0], seconds=21))
    excused, charged = tasks.take(0)[0]
    assert (excused.ok, excused.attempts, excused.timeouts, excused.interruptions) == (True, 1, 0, 1)
    assert (charged.ok, charged.timeouts, tasks.limit.seconds) == (False, 1, 100)


def test_a_lost_store_never_fails_a_task():
    tasks = queue(max_retry_times=0)
    tasks.add(0, None, 2, step=0, is_async=True)
    for _ in range(30):
        (attempt,) = tasks.assign(0)
        tasks.finish(0, attempt.id, outcome(0, [0, 1], [0, 1], lost_store="address"))
    succeed(tasks, *tasks.assign(0))
    (status,), _ = tasks.take(0)
    assert (status.ok, status.attempts, status.interruptions) == (True, 1, 30)


def cut_off(tasks, attempt, now=0):
    tasks.finish(attempt.runner, attempt.id, failure := outcome(0, [0], [0], lost_store="address"))
    tasks.cut_off(attempt, failure, now)


def test_a_runner_that_is_cut_off_from_the_store_rests_while_another_can_work():
    tasks = queue(2, max_concurrent_tasks=1)
    for _ in range(2):
        tasks.add(0, None, 1, step=0, is_async=True)
    first, _ = tasks.assign(0)
    cut_off(tasks, first)
    assert tasks.assign(1) == []
    assert [each.runner for each in tasks.assign(61)] == [first.runner]


def test_a_task_fails_if_it_meets_only_runners_that_are_cut_off():
    tasks = queue(max_retry_times=3)
    tasks.add(0, None, 1, step=0, is_async=True)
    for _ in range(CUT_OFFS_TO_FAIL):
        cut_off(tasks, *tasks.assign(0))
    (status,), _ = tasks.take(0)
    assert (status.ok, status.attempts, status.interruptions, tasks.assign(0)) == (False, 1, 4, [])


def test_a_subtask_that_needs_a_runner_to_itself_takes_all_of_its_slots():
    tasks = queue(1, max_concurrent_tasks=4, max_repeat_times_per_runner=2)
    tasks.add(0, None, 6, step=0, is_async=True)
    tasks.add(0, None, 1, step=0, is_async=False)
    first, *_ = tasks.assign(0)
    assert tasks.slots() == 3 + 4
    succeed(tasks, first)
    assert tasks.slots() == 2 + 4
