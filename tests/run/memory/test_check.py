"""`tidemill check` on folders that have a large model's config and no weights."""

import re

import pytest

from tests import project
from tests.chat import families
from tests.run.memory import large
from tidemill.cli.check import check_config
from tidemill.cli.init import write_recipe
from tidemill.core.errors import InputError
from tidemill.run.memory.advice import ways_to_save
from tidemill.run.memory.estimate import GB
from tidemill.run.memory.job import Machine

LONG = ["model.context_length=32768", "rollout.max_new_tokens=32000"]
COLOCATED = ["engine.kind=vllm", "engine.colocate=true"]


@pytest.fixture
def check(tmp_path, capsys):
    def run(name, settings, *hardware):
        """What it prints, or else its error."""
        config = project.make(tmp_path, large.save(tmp_path / name, name))
        try:
            check_config(config, settings, *hardware)
        except InputError as error:
            assert "Ready" not in capsys.readouterr().out
            return f"Error: {error}"
        return "".join(capsys.readouterr())

    return run


def advised(message):
    lines = re.findall(r"^  (.*) \(", message, re.MULTILINE)
    return [[each.replace(" = ", "=") for each in line.split(", ")] for line in lines]


@pytest.mark.parametrize(
    ("name", "gpus", "settings"),
    [
        ("qwen3-8b", 1, ["model.lora.rank=32"]),
        ("qwen3-4b", 1, ["train.offload=true"]),
        ("qwen3-8b", 4, ["train.ranks=4", "engine.replicas=4", *COLOCATED]),
        ("qwen3-32b", 16, ["train.ranks=16", "engine.replicas=8", "engine.gpus=2", *COLOCATED]),
        ("qwen3-32b", 2, ["model.lora.rank=32", "train.ranks=2", "engine.replicas=1", "engine.gpus=2", *COLOCATED]),
    ],
)
def test_whole_runs_of_32k_tokens_fit_gpus_of_80_gb(check, name, gpus, settings):
    said = check(name, LONG + settings, gpus, 80)
    assert f"It fits {gpus} GPU" in said and re.search(r"weights +\d", said) and re.search(r"GPU +host", said)


@pytest.mark.parametrize(
    ("name", "gpus", "memory", "settings", "expected"),
    [
        ("qwen3-8b", 1, 80, [], {"train.offload=true", "model.lora.rank=16"}),
        ("qwen3-8b", 4, 80, [], {"train.ranks=3", "engine.colocate=true"}),
        ("qwen3-8b", 4, 80, ["train.ranks=4", "engine.replicas=1"], {"train.ranks=3", "engine.colocate=true"}),
        ("qwen3-8b", 1, 24, ["model.lora.rank=16"], {"model.context_length=8192"}),
        ("qwen3-4b", 1, 80, ["train.algorithm=distill", "teacher.name=qwen3-8b"], {"model.lora.rank=16"}),
    ],
)
def test_every_change_that_is_advised_makes_the_run_fit(check, tmp_path, name, gpus, memory, settings, expected):
    settings = [each.replace("=qwen3-8b", f"={large.save(tmp_path / 'teacher', 'qwen3-8b')}") for each in settings]
    message = check(name, LONG + settings, gpus, memory)
    assert message.startswith("Error: This run doesn't fit")
    assert expected <= {each for changes in advised(message) for each in changes}
    for changes in advised(message):
        assert "It fits" in check(name, LONG + settings + changes, gpus, memory)


@pytest.mark.parametrize(
    ("recipe", "model", "gpus"),
    [("qwen3-4b-lora", "qwen3-4b", 1), pytest.param("qwen3-8b-agent", "qwen3-8b", 8, marks=pytest.mark.slow)],
)
def test_a_recipe_fits_its_hardware_as_it_is(recipe, model, gpus, tmp_path, capsys):
    write_recipe(recipe, tmp_path)
    families.tokenizer("qwen3").save_pretrained(folder := large.save(tmp_path / "model", model))
    check_config(tmp_path / "config.toml", [f"model.name={folder}"], gpus, 80)
    assert f"It fits {gpus} GPU" in capsys.readouterr().out


def test_a_model_that_no_setting_fits_is_told_its_gpus(check):
    assert re.search("No setting would be enough, but it fits \\d GPUs of 24 GB", check("qwen3-32b", [], 1, 24))


def test_settings_that_would_fail_on_that_hardware_are_named(check):
    lora = [*LONG, "model.lora.rank=8"]
    assert "must divide" in check("qwen3-8b", [*lora, "engine.kind=vllm", "engine.replicas=1", "engine.gpus=3"], 4, 80)
    said = check("qwen3-8b", [*lora, "engine.cache_tokens=4096"], 1, 80)
    assert "engine.cache_tokens is 4096" in said and 'model.device is "cpu"' in said


def test_this_machine_is_judged_with_no_flags(check, monkeypatch):
    monkeypatch.setattr("tidemill.run.memory.measuring.this_machine", lambda _: Machine(0, host_bytes=16 * GB))
    assert "of the host's 16.0 GB" in check("qwen3-8b", [])
    assert "lacks its weights" in check("qwen3-0.6b", [])
    assert "--gpus needs --gpu-memory" in check("qwen3-0.6b", [], 2)


@pytest.mark.slow
def test_the_command_exits_with_2_if_the_run_does_not_fit(tmp_path):
    config = project.make(tmp_path, large.save(tmp_path / "model", "qwen3-8b"))
    codes = [project.command("check", config, "--gpus", 1, "--gpu-memory", each).returncode for each in (80, 180)]
    assert codes == [2, 0]


def test_after_a_failure_smaller_micro_batches_are_advised_only_if_the_sequences_are_shorter(tmp_path):
    job = large.job(large.save(tmp_path, "qwen3-8b"), 16_384, large.LORA | {"rollout.max_new_tokens": 1000})
    short, long = (advised(ways_to_save(job, Machine(1, 40 * GB), tokens)) for tokens in (1000, 30_000))
    assert short[0][0].startswith("train.micro_batch_tokens") and long[0][0] == "model.context_length=16384"
