"""What a run on a CPU can't show: which GPUs a server gets, and a start that overlaps the end of the servers' turn."""

import asyncio
import sys
from collections import defaultdict
from types import SimpleNamespace

import pytest
import ray

from tests.waiting import until_async
from tidemill.core.errors import ServerFailed
from tidemill.engine.config import EngineConfig
from tidemill.model.config import LoraConfig, ModelConfig
from tidemill.serving import engine_pool
from tidemill.serving.actor_errors import own_errors
from tidemill.serving.actors.shell import Placement, start_model
from tidemill.serving.colocation import ColocatedPlacement, ColocatedPool, ColocatedSync, RankDevice
from tidemill.serving.probe import ProbeScores

NODE = "a" * 52 + "ffff"


async def test_a_server_starts_on_its_ranks_gpus_once_they_are_free_and_sleeps_before_they_are_taken_back(
    monkeypatch, tmp_path
):
    events, gates = [], defaultdict(asyncio.Event)

    async def call(method, *arguments):
        events.append((method, arguments[1].dtype, arguments[-1]) if method == "start" else method)
        if method in ("start", "watch"):
            await gates[method].wait()
        return [-1.0]

    def recorded(name, result=None):
        async def method(*_):
            events.append(name)
            return result

        return method

    monkeypatch.setattr(engine_pool, "start_model", lambda *_: SimpleNamespace(call=SimpleNamespace(remote=call)))
    monkeypatch.setattr(engine_pool.ray, "kill", lambda _: None)
    trainer = SimpleNamespace(
        export=recorded("export", ProbeScores([1, 2], [-1.0], "bfloat16")),
        offload=recorded("offload", [RankDevice(NODE, [gpu], "bfloat16") for gpu in "7531"]),
        onload=recorded("onload"),
    )
    sync = ColocatedSync(trainer, tmp_path, None, EngineConfig(kind="vllm"), tmp_path)
    pool = ColocatedPool(sync, lambda _: None, print, print, trainer, recorded("teacher"))
    pool.load()
    async with pool.running([ColocatedPlacement(ModelConfig(name="any"), ranks=range(2, 4))]) as ready:
        await pool.publish()
        await until_async(lambda: len(events) == 5)
        assert events == ["export", "teacher", "offload", "location", ("start", "bfloat16", "3,1")]
        sleeping = asyncio.create_task(pool.sleep())
        await until_async(lambda: not pool._servers_turn.is_set())
        gates["start"].set()
        await sleeping
        assert [each for each in events if each in ("sleep", "onload")] == ["sleep", "onload"]
        events.clear()
        await pool.wake_up()
        await ready
        assert events[:4] == ["teacher", "offload", "load", "serve"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "own", "rank", "expected"),
    [
        ("vllm", [], 0, "--enable-sleep-mode --gpu-memory-utilization 0.8"),
        ("vllm", ["--gpu_memory_utilization=0.5"], 0, "--enable-sleep-mode"),
        ("sglang", [], 0, "--enable-memory-saver --mem-fraction-static 0.75"),
        ("sglang", [], 2, "--enable-memory-saver --enable-weights-cpu-backup --mem-fraction-static 0.75"),
    ],
)
async def test_a_server_that_shares_gpus_sees_only_those_and_can_sleep(
    ray_cluster, model_folder, tmp_path, kind, own, rank, expected
):
    program = "import os, sys; print(*sys.argv, 'on', os.environ['CUDA_VISIBLE_DEVICES'])"
    engine = EngineConfig(kind=kind, command=[sys.executable, "-c", program, *own], colocate=True)
    model = ModelConfig(name=str(model_folder), device="cuda", dtype="bfloat16", threads=1, lora=LoraConfig(rank=rank))
    actor = start_model(ColocatedSync.model_class, Placement(model))
    with pytest.raises(ServerFailed, match=f"--dtype bfloat16 .* {expected} on 3,1$"), own_errors():
        await actor.call.remote("start", model_folder, model, engine, tmp_path / "log", "3,1")
    ray.kill(actor)
