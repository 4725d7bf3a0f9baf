import logging
import time
from logging.handlers import BufferingHandler

import pytest
import ray

from tests.waiting import until
from tidemill.cluster.runtime.ray_internals import silence_cancelled_waits


@pytest.mark.slow
@pytest.mark.parametrize(("is_silenced", "cancels", "logs"), [(False, True, 1), (True, True, 0), (True, False, 1)])
def test_a_wait_that_is_cancelled_as_its_result_arrives_logs_nothing(
    ray_cluster, tmp_path, monkeypatch, is_silenced, cancels, logs
):
    """The first case fails once Ray has no such race, or logs it elsewhere."""

    def result(gate=tmp_path / "gate"):
        while not gate.exists():
            time.sleep(0.01)

    def end_after_the_check():
        future.cancel() if cancels else future.set_result(None)
        return False

    logger, seen, handler = logging.getLogger("ray._raylet"), [], BufferingHandler(10)
    monkeypatch.setattr(logger, "filters", [lambda record: not seen.append(record)])
    monkeypatch.setattr(logger, "handlers", [handler])
    monkeypatch.setattr(logger, "isEnabledFor", lambda level: level >= logging.ERROR)
    if is_silenced:
        silence_cancelled_waits()

    future = ray.remote(num_cpus=0)(result).remote().future()
    future.done = end_after_the_check
    (tmp_path / "gate").touch()
    until(lambda: seen)
    ray.put(None).future().result()  # on the same thread, so that has finished logging
    assert len(handler.buffer) == logs
