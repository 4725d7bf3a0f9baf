"""The resident memory of whole runs of a small model on the CPU, and its estimate. It needs Linux."""

import contextlib
import re
import subprocess
import time
from pathlib import Path

import psutil

from tests import project, tiny
from tidemill.model.text import Tokenizer
from tidemill.run.inputs.read import read_inputs
from tidemill.run.memory.estimate import estimate
from tidemill.run.memory.job import Job, Machine, sample_prompts
from tidemill.run.memory.measuring import measure_job

SMALL = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 12, "head_dim": 64}
SMALL |= {"num_attention_heads": 8, "max_position_embeddings": 4096, "initializer_range": 0.02}
CASES = {
    "all weights, with a KL penalty": (900, ["train.kl_coefficient=0.1"]),
    "LoRA, with activation checkpointing": (900, ["model.lora.rank=8", "train.activation_checkpointing=true"]),
    "two ranks and an engine": (400, ["train.ranks=2", "engine.replicas=1"]),
}
"""The tokens of a prompt, and settings."""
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
    job = Job(inputs.config, *measure_job(Tokenizer(model), model, [], {}, sample_prompts(inputs)))
    return {each.name: each.peak(each.host) for each in estimate(job, Machine(0)).processes[:-1]}


def project_with(folder, model, prompt_tokens):
    config = project.make(folder, model, "def score(response):\n    return sum(map(ord, response)) % 7\n")
    project.write_lines(folder / "train.jsonl", [{"prompt": f"{row}" * prompt_tokens} for row in range(4)])
    return config


def measured_and_estimated(folder, prompt_tokens, settings):
    config = project_with(folder, model := tiny.save(folder / "model", "qwen3", **SMALL), prompt_tokens)
    settings = [*settings, "train.steps=2"]
    return measured_peaks(config, settings), estimated_peaks(config, settings, model)
