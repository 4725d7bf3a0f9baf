"""One run of each side of `step.py`, in a fresh process. It gives each step's figures, with the run's peak memory."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parts.harness import KEEP_PAGES, TIDEMILL, Figures, measure_command, measure_part, read_lines, require
from parts.step.cases import GROUP_SIZE, Case, between_turns, encode

from tidemill.model.text import Tokenizer

_ENVIRONMENT = {"GLIBC_TUNABLES": KEEP_PAGES, "HF_HUB_DISABLE_TELEMETRY": "1", **os.environ}
# Between the sampler's and the trainer's log-probabilities.
_LARGEST_GAP = {"float32": 1e-3, "bfloat16": 0.05}
_METRICS = {
    "seconds": "time/step",
    "prompt_tokens": "rollout/prompt_tokens",
    "response_tokens": "rollout/response_tokens",
    "grad_norm": "train/grad_norm",
    "skipped_groups": "rollout/groups_without_spread",
    "seconds_sampling": "time/rollout",
    "seconds_in_model": "time/model",
    "tokens_through_engine": "rollout/computed_tokens",
    "tokens_through_trainer": "train/computed_tokens",
}


@dataclass(frozen=True)
class Run:
    case: Case
    model: Path
    tokenizer: Tokenizer
    steps: int
    """With the one that warms up."""
    seed: int = 0


def run_ours(run: Run, dtype: str | None = None) -> list[Figures]:
    case, dtype = run.case, dtype or run.case.dtype
    task = 'reward = { name = "task.py:score" }'
    if results := case.tool_results:
        task = f'workflow = {{ environment = "task.py:Lookup", args = {{ results = {json.dumps(results)} }} }}'
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copy(Path(__file__).with_name("task.py"), folder)
        (folder / "tasks.jsonl").write_text("".join(json.dumps({"prompt": chat}) + "\n" for chat in case.chats))
        (folder / "config.toml").write_text(f"""
            model = {{ name = "{run.model}", device = "cpu", dtype = "{dtype}" }}
            data = {{ train = "tasks.jsonl" }}
            {task}
            rollout = {{ group_size = {GROUP_SIZE}, max_new_tokens = {case.max_new_tokens} }}
            [train]
            steps = {run.steps}
            tasks_per_step = {len(case.chats)}
            learning_rate = 0.0
            seed = {run.seed}
        """)
        memory = measure_command([*TIDEMILL, "train", folder, "--out", folder / "run"])
        lines = read_lines(folder / "run/metrics.jsonl")
    for line in lines:
        require(
            line["train/tokens"] == line["rollout/response_tokens"], "Tidemill trained other tokens than it sampled"
        )
        require(line["train/logprob_gap"] < _LARGEST_GAP[dtype], "Tidemill's sampler and trainer disagree")
    return [{name: line[key] for name, key in _METRICS.items()} | memory for line in lines]


def run_busy(run: Run) -> list[Figures]:
    spin = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"
    with subprocess.Popen([sys.executable, "-c", spin, str(os.getpid())]) as neighbour:
        try:
            return run_ours(run)
        finally:
            neighbour.kill()


def run_plain(run: Run) -> list[Figures]:
    work = {
        "prompts": [encode(run.tokenizer, chat) for chat in run.case.chats],
        "group_size": GROUP_SIZE,
        "max_new_tokens": run.case.max_new_tokens,
        "end_ids": sorted(run.tokenizer.end_ids),
        "seed": run.seed,
    }
    job = {"model": str(run.model), "work": work, "micro_batch": run.case.peer_batch_size, "steps": run.steps}
    return _run_job("parts.step.loops", job, is_peer=False)


def run_trl(run: Run, *, autocasts: bool = False, keeps_cache: bool = False) -> list[Figures]:
    """If it `autocasts`, it keeps its weights in float32, as Tidemill's optimiser does."""
    case = run.case
    job = {
        "model": str(run.model),
        "dtype": "float32" if autocasts else case.dtype,
        "chats": case.chats,
        "between_turns": [between_turns(run.tokenizer, result) for result in case.tool_results],
        "keeps_cache": keeps_cache,
        "has_brief_warm_up": case.is_endless,
        "settings": {"num_generations": GROUP_SIZE, "max_completion_length": case.max_new_tokens, "bf16": autocasts}
        | {"per_device_train_batch_size": case.peer_batch_size, "max_steps": run.steps, "seed": run.seed}
        | case.peer_settings,
    }
    return _run_job("parts.step.peer", job, is_peer=True)


def _run_job(module: str, job: dict[str, Any], is_peer: bool) -> list[Figures]:
    steps, memory = measure_part(module, json.dumps(job), is_peer=is_peer, env=_ENVIRONMENT)
    return [step | memory for step in steps]
