"""The recipes for Qwen3 from `tidemill init` on, with a tiny random Qwen3 that has the real template."""

import pytest

import tidemill
from tests import project, tiny
from tests.chat import families
from tests.project import command
from tidemill.cli.init import write_recipe
from tidemill.engine.request import Sampling
from tidemill.engine.servers import BACKENDS
from tidemill.run.config.file import load_config

SHOWN = {"qwen3-4b-lora": "<answer>(1 + 2) * 3</answer>", "qwen3-8b-agent": '"name": "query"'}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("qwen3"), families.tokenizer("qwen3")
    words.save_pretrained(folder)
    options = {"eos_token_id": words.eos_token_id, "max_position_embeddings": 40_960}
    tiny.module("qwen3", len(words), **options).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=SHOWN)
def config(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mine") / request.param
    assert command("init", request.param, folder).returncode == 0
    return folder / "config.toml"


@pytest.mark.slow
def test_check_passes_with_no_warning_and_vllm_takes_the_sampling_settings(config, qwen3):
    finished = project.invoke("check", config, f"--set=model.name={qwen3}")
    assert (finished.exit_code, finished.stderr) == (0, "")
    assert SHOWN[config.parent.name] in finished.stdout and "Warning" not in finished.stdout
    rollout = load_config(config).rollout
    sampling = {name: getattr(rollout, name) for name in ("max_new_tokens", "temperature", "top_p", "top_k")}
    assert BACKENDS["vllm"].unsupported_reason(Sampling(seed=0, **sampling)) is None


@pytest.mark.slow
def test_a_step_trains(config, qwen3, ray_cluster, tmp_path):
    project.write_lines(held_out := tmp_path / "eval.jsonl", project.lines(config.parent / "eval.jsonl")[:2])
    small = ["train.steps=1", "train.tasks_per_step=2", "rollout.group_size=2", "rollout.max_new_tokens=8"]
    small += ["train.ranks=1", "engine.replicas=0", "engine.kind=embedded", "model.threads=1", "model.device=cpu"]
    run = tidemill.train(
        config, out=tmp_path / "run", overrides=[f"model.name={qwen3}", f"data.eval={held_out}", *small]
    )
    outcomes = sorted(entry["outcome"] for entry in project.lines(run.folder / "ledger.jsonl"))
    assert outcomes == ["evaluated"] * 4 + ["trained"] * 2
    assert (run.metrics[-1]["reward/mean"], run.metrics[-1]["reward/parts/answered"]) == (0, 0)
    assert (run.model / "adapter_config.json").exists() == ("lora" in config.parent.name)


def test_init_overwrites_no_task_file_that_a_recipe_would_make(tmp_path):
    (tmp_path / "train.jsonl").write_text("mine")
    with pytest.raises(tidemill.TidemillError, match=r"already has .train\.jsonl"):
        write_recipe("qwen3-4b-lora", tmp_path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]
