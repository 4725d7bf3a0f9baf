"""Whole runs on CUDA, in bfloat16. Each takes as many GPUs as it needs, and skips if there are fewer."""

import pytest
import torch

from tests import project, tiny

pytestmark = pytest.mark.gpu

TEACHER = ["train.algorithm=distill", "teacher.name={model}", "teacher.reward_weight=1"]
RUNS = {
    "one process": (1, ["engine.cuda_graphs=true", "train.kl_coefficient=0.1", "train.offload=true"]),
    "an adapter and a teacher on its GPU": (1, ["model.lora.rank=4", "model.lora.merge=true", *TEACHER]),
    "an engine": (2, ["engine.replicas=1", "train.max_staleness=1"]),
    "two ranks": (3, ["engine.replicas=1", "train.ranks=2"]),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_trains_and_resumes(name, tmp_path):
    gpus, settings = RUNS[name]
    if torch.cuda.device_count() < gpus:
        pytest.skip("no CUDA device" if gpus == 1 else f"fewer than {gpus} CUDA devices")
    config = project.make(tmp_path, model := tiny.save(tmp_path / "model", "qwen3", initializer_range=0.05))
    # Other tests use the GPU meanwhile, so the cache may not take it all.
    settings = [each.format(model=model) for each in ["model.device=auto", "engine.cache_tokens=4096", *settings]]
    for steps in (2, 4):
        done = project.command("train", config, *(f"--set={each}" for each in [*settings, f"train.steps={steps}"]))
        assert done.returncode == 0 and "The model is on cuda" in done.stdout, done.stdout + done.stderr
    metrics = project.lines(tmp_path / "runs/config/metrics.jsonl")[1:]
    assert len(metrics) == 4 and all(line["train/logprob_gap"] < 0.05 and line["train/grad_norm"] for line in metrics)
    assert not torch.equal(
        project.weights(tmp_path / "runs/config/model").float(), project.weights(model).bfloat16().float()
    )
