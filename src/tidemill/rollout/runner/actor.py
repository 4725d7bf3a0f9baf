"""The Ray actor that runs workflows.

Orders come in batches through `submit`. Outcomes go back in batches through `collect`, of which the scheduler keeps
one call open. A batch is whatever has gathered since the last, so a lone task waits for nothing and a flood costs
few calls.

Ray's threads, on which these methods run, never run a workflow, so they answer when one is stuck. No method may be
async, or Ray would put them all on one event loop.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Sequence
from typing import Any

import psutil
import ray

from tidemill.cluster.runtime import reaper
from tidemill.core.imports import import_for_good
from tidemill.core.user_files import UserFolder, install
from tidemill.rollout.messages import Order, Report, Routes, Verdict
from tidemill.rollout.payload import Parcel, unpack_code
from tidemill.rollout.runner.execution import CANCELLING_S, PLAIN_THREAD, Workshop
from tidemill.rollout.runner.inbox import Inbox
from tidemill.rollout.runner.outbox import Outbox
from tidemill.rollout.runner.workflow_loop import WorkflowLoop, stack_of
from tidemill.serving.requests import Requests
from tidemill.serving.router import Pool, Preferred, Replicas
from tidemill.serving.wrapper import ModelWrapper
from tidemill.store.client import connect
from tidemill.workflows.workflow import WORKFLOWS

THREADS = 4
# At retirement. A child process is as likely to be what the workflow leaks as to be work in progress.
_CHILDREN_S = 5.0


class Runner:
    def __init__(self, report_interval_s: float) -> None:
        self._scratch = reaper.watch_over_children()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray's handler would wait for the `collect` that is open
        threading.Thread(target=_exit_with_main_thread, daemon=True).start()
        self._interval_s = report_interval_s / 3  # one to ask the model, one to report, and one for the way
        self._pool, self._routes, self._routing = Pool(), Routes(-1, {}, None), threading.Lock()
        self._loop = WorkflowLoop()
        self._outbox = Outbox(self._interval_s)

    def prepare(self, models: list[list[Any]], files: Sequence[UserFolder], is_routed: bool) -> dict[str, Any]:
        """Take the replicas of each model, and the user's files. Returns where the runner is."""
        install(files, self._scratch)
        import_for_good("tidemill.store.codec.tensors")  # with torch, which would otherwise hold up the first answer
        replicas: list[Replicas] = [self._pool if is_routed else Preferred(models[0]), *map(Preferred, models[1:])]
        self._workshop = Workshop(replicas, self._outbox.add_state)
        self._inbox = Inbox(self._loop, self._workshop, self._outbox)
        self._loop.call(self._loop.start, self._inbox.follow_version(self._interval_s))
        return {"pid": os.getpid(), "node": ray.get_runtime_context().get_node_id()}

    def import_workflows(self, workflows: Sequence[Parcel]) -> None:
        for workflow in workflows:
            with contextlib.suppress(Exception, SystemExit):  # which its attempts will report
                WORKFLOWS.get(unpack_code(workflow))

    def model_version(self) -> int:
        return ModelWrapper(Requests(self._workshop.models[0])).model_version

    def submit(self, number: int, orders: Sequence[Order], cancelled: Sequence[int], routes: Routes | None) -> None:
        if routes:  # here, since the event loop may be blocked by a request that waits for an engine
            self._follow(routes)
        self._outbox.expect(order.attempt for order in orders)
        self._loop.call(self._inbox.receive, number, orders, cancelled)

    def collect(self) -> Report:
        return self._outbox.take()

    def examine(self, attempt: int, is_async: bool, is_cancelled: bool) -> Verdict | None:
        """Why an overdue attempt hasn't ended. After a verdict, the runner is of no use.

        None if it has ended by now, or began so late that it still has time.
        """
        if not is_cancelled and self._inbox.has_time_left(attempt):
            return None
        if not is_async:
            plain = (thread for thread in threading.enumerate() if thread.name.startswith(f"{PLAIN_THREAD}_"))
            verdict = Verdict(attempt, "".join(map(stack_of, plain)))
        elif self._loop.is_blocked():
            verdict = Verdict(self._loop.current_attempt(), stack_of(self._loop.thread))
        else:
            verdict = Verdict(attempt, "")
        if not self._outbox.close_unless_finished(attempt):
            return None
        self.abandon()
        return verdict

    def abandon(self) -> None:
        """Before being killed: take back every request from the engines, and end every child process."""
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
        self._workshop.plain_thread.shutdown(wait=False)
        ours = {threading.main_thread(), threading.current_thread(), self._loop.thread}
        for thread in threading.enumerate():
            if not thread.daemon and thread not in ours:
                thread.join(max(0, deadline - time.monotonic()))
        psutil.wait_procs(psutil.Process().children(), timeout=min(_CHILDREN_S, max(0, deadline - time.monotonic())))
        reaper.kill(psutil.Process().children(recursive=True))
        ray.actor.exit_actor()

    def _follow(self, routes: Routes) -> None:
        with self._routing:
            if routes.number > self._routes.number:
                if routes.store and routes.store != self._routes.store:
                    self._workshop.store = connect(routes.store)
                self._pool.replace(routes.engines)
                self._routes = routes


def _exit_with_main_thread() -> None:
    """Once Ray is done with the process, Python would wait for every other thread, and Ray no longer kills it."""
    threading.main_thread().join()
    os._exit(0)
