"""The estimate against the resident memory of whole runs on the CPU."""

import contextlib
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests import project, tiny
from tidemill.model.text import Tokenizer
from tidemill.run.inputs.read import read_inputs
from tidemill.run.memory.estimate import estimate
from tidemill.run.memory.job import Job, Machine, longest_prompt
from tidemill.run.memory.measuring import measure_job

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")]

SMALL = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 12, "head_dim": 64}
SMALL |= {"num_attention_heads": 8, "max_position_embeddings": 4096, "initializer_range": 0.02}
ACTORS = {"ray::Learner": "trainer", "ray::Replica": "engine"}


def measured_peaks(config, settings):
    """Of each kind of process that holds a model."""
    command, peaks = [*project.TIDEMILL, "train", config, *(f"--set={each}" for each in settings)], {}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, TypeError):
                for child in psutil.Process(run.pid).children(recursive=True):
                    if name := ACTORS.get(child.name().partition(".")[0]):
                        found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
                        peaks[name] = max(peaks.get(name, 0), 1024 * int(found[1]))
            time.sleep(0.1)
    assert run.returncode == 0
    return peaks


def estimated_peaks(config, settings, model):
    inputs = read_inputs(config, settings)
    job = Job(inputs.config, *measure_job(Tokenizer(model), model, [], {}, longest_prompt(inputs)))
    return {each.name: each.peak(each.host) for each in estimate(job, Machine(0)).processes[:-1]}


def project_with(folder, model, prompt_tokens):
    config = project.make(folder, model, "def score(response):\n    return sum(map(ord, response)) % 7\n")
    project.write_lines(folder / "train.jsonl", [{"prompt": f"{row}" * prompt_tokens} for row in range(4)])
    return config


@pytest.mark.parametrize(
    ("prompt_tokens", "settings"),
    [
        (900, ["train.kl_coefficient=0.1"]),
        (900, ["model.lora.rank=8", "train.activation_checkpointing=true"]),
        (400, ["train.ranks=2", "engine.replicas=1"]),
    ],
    ids=str,
)
def test_the_estimate_is_within_15_percent_of_each_process_s_peak(prompt_tokens, settings, tmp_path):
    config = project_with(tmp_path, model := tiny.save(tmp_path / "model", "qwen3", **SMALL), prompt_tokens)
    settings = [*settings, "train.steps=2"]
    assert estimated_peaks(config, settings, model) == pytest.approx(measured_peaks(config, settings), rel=0.15)
