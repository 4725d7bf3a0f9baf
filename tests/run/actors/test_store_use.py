"""How training uses the store: runners write rows, later stages may add fields, and a store that dies is replaced."""

import asyncio

import pytest
import ray
import torch
from transformers import AutoModelForCausalLM

import tidemill
from tests import project, tiny
from tests.project import assert_equal_runs
from tests.store.processes import controllers_of, units_of
from tidemill import SchedulerConfig, Task, Workflow, store
from tidemill.engine.config import EngineConfig
from tidemill.model.config import ModelConfig
from tidemill.rollout.scheduler.elastic import ElasticScheduler
from tidemill.run.actors import run_store
from tidemill.run.batches.collect import RolloutCollector
from tidemill.serving.actors.embedded_model import EmbeddedModel

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]


class Answer(Workflow):
    is_async = True

    async def run_async(self):
        prompt = [{"role": "user", "content": self.task.raw_task["prompt"]}]
        return await self.model.chat_async(prompt, max_new_tokens=5)


def reference_stage(address, folder, rows):
    client, model = store.connect(address), AutoModelForCausalLM.from_pretrained(folder)
    for _ in range(rows // 2):
        meta = client.get_meta(["tokens", "prompt_tokens"], 2, 7, "reference")
        sequences = zip(*client.get_columns(meta).values(), strict=True)
        logprobs = [tiny.plain_logprobs(model, tokens)[prompt - 1 :] for tokens, prompt in sequences]
        client.put({"reference_logprobs": logprobs}, metadata=meta)
        client.ack(meta)


async def test_a_later_stage_adds_a_field_to_the_runners_rows_and_whole_groups_come_out(model_folder):
    model = ray.remote(EmbeddedModel).options(num_cpus=0).remote()
    await model.load.remote(model_folder, ModelConfig(name=str(model_folder), device="cpu", threads=1), EngineConfig())
    with store.serve(units=2) as server, store.connect(server.address) as client:
        fields, sampler = ["prompt", "run", "logprobs", "reference_logprobs"], store.WholeGroups(4)
        # The model's version is 0, and the step's number is 7.
        asking = [client.get_meta_async(fields, 4, 7, "train", sampler=sampler, max_version=0) for _ in range(3)]
        stage = asyncio.to_thread(reference_stage, server.address, model_folder, 12)
        scheduler = ElasticScheduler(SchedulerConfig(max_repeat_times_per_runner=1), runners=2)
        scheduler.use_store(server.address)
        scheduler.use_engines({"engine": model})
        await scheduler.start()
        try:
            scheduler.schedule([Task(Answer, {"prompt": f"task {row}"}, repeat_times=4) for row in range(3)], 7)
            *metas, _ = await asyncio.gather(*asking, stage)
        finally:
            await scheduler.stop()
        groups = [client.get_columns(meta) for meta in metas]
    ray.kill(model)

    assert len({prompt for group in groups for prompt in group["prompt"]}) == 3
    for group in groups:
        assert len(set(group["prompt"])) == 1 and sorted(group["run"]) == [0, 1, 2, 3]
        torch.testing.assert_close(group["reference_logprobs"], group["logprobs"], atol=1e-4, rtol=0)


@pytest.fixture
def strike(monkeypatch):
    """Kills a process of the run's store, once, when a method of `RolloutCollector` has returned for a step."""
    servers = []
    monkeypatch.setattr(run_store, "serve", lambda **options: servers.append(store.serve(**options)) or servers[-1])

    def arm(step, method, victims):
        original = getattr(RolloutCollector, method)

        async def striking(self, subject, *more):
            result = await original(self, subject, *more)
            if getattr(subject, "step", subject) == step:
                monkeypatch.setattr(RolloutCollector, method, original)
                (victim := victims(servers[-1])[0]).kill()
                victim.wait()
            return result

        monkeypatch.setattr(RolloutCollector, method, striking)

    return arm


@pytest.mark.parametrize(
    ("units", "deaths"),
    [(2, [(3, "training_batch", units_of)]), (1, [(1, "training_batch", units_of), (3, "clear", controllers_of)])],
)
def test_a_store_that_dies_is_replaced_and_its_rows_are_made_again(
    unbroken, tmp_path, model_folder, strike, capsys, units, deaths
):
    for death in deaths:
        strike(*death)
    run = tidemill.train(project.make(tmp_path, model_folder), overrides=[f"store.units={units}"])
    assert_equal_runs(run, unbroken)
    assert capsys.readouterr().out.count("The store is being replaced") == len(deaths)


def test_a_store_that_is_too_small_stops_the_run_and_fails_no_task(unbroken, tmp_path, model_folder):
    config = project.make(tmp_path, model_folder)
    with pytest.raises(tidemill.TidemillError, match=r"step 1 don't fit.*store\.capacity_bytes"):
        tidemill.train(config, overrides=["store.capacity_bytes=2200", "scheduler.max_retry_times=0"])
    assert_equal_runs(tidemill.train(config), unbroken)
