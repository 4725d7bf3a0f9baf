"""Tidemill in an environment of its own, away from the checkout. Its dependencies are borrowed from this one."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests import hub, project, tiny

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPT = f"""
import tidemill

result = tidemill.train(
    {{
        "model": {{"name": "{MODEL}"}},
        "data": {{"train": "tasks.csv"}},
        "reward": {{"name": lambda response: len(response)}},
        "rollout": {{"max_new_tokens": 4}},
        "train": {{"steps": 1}},
    }}
)
print(tidemill.__file__, result.metrics[-1]["step"])
"""


def run(*command, **options):
    finished = subprocess.run(command, capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture
def mirror(tmp_path):
    with hub.mirror({MODEL: tiny.save(tmp_path / "model")}) as mirror:
        yield mirror


def install(folder, source, mirror):
    """Returns the environment's commands, and the variables to run them with."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    (packages,) = (folder / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run(folder / "env/bin/python", "-m", "pip", "install", *options, source)
    assert files_in(packages / "tidemill") == files_in(ROOT / "src/tidemill")
    return folder / "env/bin", os.environ | mirror.environment(folder / "cache") | {"PYTHONPATH": ""}


def test_the_quickstart_runs_from_a_wheel_with_its_model_from_a_mirror(tmp_path, mirror):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    commands, variables = install(tmp_path, *tmp_path.glob("*.whl"), mirror)
    run(commands / "tidemill", "quickstart", "--set", "train.steps=1", cwd=tmp_path, env=variables)
    assert [line["step"] for line in project.lines(tmp_path / "runs/quickstart/metrics.jsonl")] == [0, 1]


def test_a_script_trains_after_an_install_from_git(tmp_path, mirror):
    shutil.copytree(ROOT / "src", (repository := tmp_path / "repository") / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    author = ["-c", "user.name=Tests", "-c", "user.email=tests@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        run("git", *arguments, cwd=repository)
    commands, variables = install(tmp_path, f"git+{repository.as_uri()}", mirror)
    (tmp_path / "tasks.csv").write_text("Question\nWhy?\n")
    (tmp_path / "script.py").write_text(SCRIPT)
    package, step = run(commands / "python", "script.py", cwd=tmp_path, env=variables).splitlines()[-1].split()
    assert Path(package).is_relative_to(tmp_path / "env") and step == "1"
