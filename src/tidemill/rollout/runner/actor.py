"""The Ray actor that runs workflows.

Assignments come in batches through `submit`. Outcomes go back in batches through `collect`, of which the scheduler
keeps one call open. A batch is whatever has gathered since the last, so a single task waits for nothing and many tasks
cost few calls.

Ray's threads, on which these methods run, never run a workflow, so they answer when one is stuck. No method may be
async, or Ray would put them all on one event loop.
"""

import asyncio
import contextlib
import os
import signal
import threading
import time
from collections.abc import Sequence
from typing import Any

import psutil
import ray

from tidemill.cluster.runtime import ray_internals, reaper
from tidemill.core.process.imports import import_frozen
from tidemill.core.user_files import UserFolder, install
from tidemill.rewards import pool
from tidemill.rollout.messages import Assignment, Diagnosis, Routes, RunnerReport
from tidemill.rollout.payload import Payload, unpack_code
from tidemill.rollout.runner.execution import CANCELLING_S, SYNC_THREAD, RunnerContext
from tidemill.rollout.runner.inbox import Inbox
from tidemill.rollout.runner.outbox import Outbox
from tidemill.rollout.runner.workflow_loop import WorkflowLoop, stack_of
from tidemill.serving.router import FailoverRouter, PrefixRouter, Requests, Router
from tidemill.serving.wrapper import ModelWrapper
from tidemill.store.client import connect
from tidemill.workflows.workflow import WORKFLOWS

THREADS = 4
# How long a retiring runner waits for its child processes, which are as likely to be leaked as to be at work.
_CHILDREN_S = 5.0


class Runner:
    def __init__(self, report_interval_s: float) -> None:
        self._scratch = reaper.kill_children_on_exit()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray's handler would wait for the `collect` that is open
        threading.Thread(target=_exit_with_main_thread, daemon=True).start()
        ray_internals.silence_cancelled_waits()
        self._interval_s = report_interval_s / 3  # one to ask the model, one to report, and one for the way
        self._router, self._routes_lock = PrefixRouter(), threading.Lock()
        self._routes, self._routes_number = Routes({}, None), -1
        asyncio.set_event_loop_policy(None)  # Ray may have set uvloop's, under which our loop can start no process
        self._loop = WorkflowLoop()
        self._outbox = Outbox(self._interval_s)
        pool.stop_listeners.append(self._outbox.add_stop)

    def prepare(
        self, number: int, models: list[list[Any]], files: Sequence[UserFolder], is_routed: bool
    ) -> dict[str, Any]:
        """Take the replicas of each model, and the user's files. Returns where the runner is."""
        install(files, self._scratch)
        import_frozen("tidemill.store.codec.tensors")  # and so torch, which would otherwise delay the first task
        routers: list[Router] = [FailoverRouter(replicas, number) for replicas in models]
        if is_routed:
            routers[0] = self._router
        self._context = RunnerContext(routers, self._outbox.add_state, report_episode=self._outbox.add_episode)
        self._inbox = Inbox(self._loop, self._context, self._outbox)
        self._loop.call(self._loop.start, self._inbox.follow_version(self._interval_s))
        return {"pid": os.getpid(), "node": ray.get_runtime_context().get_node_id()}

    def import_workflows(self, workflows: Sequence[Payload]) -> None:
        for workflow in workflows:
            with contextlib.suppress(Exception, SystemExit):  # the workflow's attempts will report the error
                WORKFLOWS.get(unpack_code(workflow))

    def model_version(self) -> int:
        return ModelWrapper(Requests(self._context.routers[0])).model_version

    def submit(
        self, number: int, assignments: Sequence[Assignment], cancelled: Sequence[int], routes: Routes | None
    ) -> None:
        if routes:  # on this thread, since the event loop may be blocked by a request that waits for an engine
            self._follow(number, routes)
        self._outbox.expect(each.attempt for each in assignments)
        self._loop.call(self._inbox.receive, number, assignments, cancelled)

    def collect(self) -> RunnerReport:
        return self._outbox.take()

    def diagnose(self, attempt: int, is_async: bool, is_cancelled: bool) -> Diagnosis | None:
        """Finds why an overdue attempt hasn't ended. After a diagnosis, the runner is of no more use.

        Returns None if the attempt has ended by now, or began so late that it still has time.
        """
        if not is_cancelled and self._inbox.has_time_left(attempt):
            return None
        if not is_async:
            threads = (thread for thread in threading.enumerate() if thread.name.startswith(f"{SYNC_THREAD}_"))
            diagnosis = Diagnosis(attempt, "".join(map(stack_of, threads)))
        elif self._loop.is_blocked():
            diagnosis = Diagnosis(self._loop.current_attempt(), stack_of(self._loop.thread))
        else:
            diagnosis = Diagnosis(attempt, "")
        if not self._outbox.close_unless_finished(attempt):
            return None
        self.abandon()
        return diagnosis

    def abandon(self) -> None:
        """Prepare to be killed: cancel every request in the engines, and end every child process."""
        self._outbox.close()  # the failures that this causes are not the workflows' own
        if references := self._inbox.cancel_requests():
            ray.wait(references, num_returns=len(references), timeout=CANCELLING_S, fetch_local=False)
        reaper.kill(psutil.Process().children(recursive=True))

    def retire(self, timeout: float) -> None:
        """Exit, after the work that workflows have left in the background. Ray itself waits for their Ray tasks."""
        deadline = time.monotonic() + timeout
        last_resort = threading.Timer(timeout, os._exit, [0])
        last_resort.daemon = True
        last_resort.start()
        self._outbox.close()
        self._loop.finish(timeout)
        self._context.sync_thread.shutdown(wait=False)
        ours = {threading.main_thread(), threading.current_thread(), self._loop.thread}
        for thread in threading.enumerate():
            if not thread.daemon and thread not in ours:
                thread.join(max(0, deadline - time.monotonic()))
        psutil.wait_procs(psutil.Process().children(), timeout=min(_CHILDREN_S, max(0, deadline - time.monotonic())))
        reaper.kill(psutil.Process().children(recursive=True))
        ray.actor.exit_actor()

    def _follow(self, number: int, routes: Routes) -> None:
        """Ray may reorder submissions, so the routes of the one with the highest number hold."""
        with self._routes_lock:
            if number > self._routes_number:
                if routes.store and routes.store != self._routes.store:
                    self._context.store = routes.store, connect(routes.store)
                self._router.replace(routes.engines)
                self._routes, self._routes_number = routes, number


def _exit_with_main_thread() -> None:
    """Once Ray is done with the process, Python would wait for every other thread, and Ray no longer kills it."""
    threading.main_thread().join()
    os._exit(0)
