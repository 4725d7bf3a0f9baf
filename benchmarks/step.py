"""A whole GRPO step (generate, score, train) through Tidemill and through TRL's GRPOTrainer, in float32 on the CPU.

    make bench-env
    .venv/bin/python benchmarks/step.py [--cases short long] [--runs 3] [--also plain busy] [--json]
    .venv/bin/python benchmarks/step.py --profile [--cases short long]

Each run is a fresh process: one step to warm up, then the timed ones. The sides alternate, and the figure is the
median over the runs. All complete the same prompts in every step. The learning rate is 0, so the optimiser does all
its work while they keep sampling from the same weights, and rewards are random, so no group is skipped. All get
the same allocator settings.

`plain` is a transformers loop that makes logits for the completions alone. `busy` is Tidemill beside a process that
keeps one core busy. The floor is the time that Tidemill's matrix products would take at this machine's best speed.

`--profile` needs no peer. It shows where the engine's and the trainer's time goes, without Ray.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from parts.harness import (
    KEEP_PAGES,
    MODEL,
    TIDEMILL,
    Figures,
    means,
    measure_command,
    measure_part,
    medians,
    new_parser,
    read_lines,
    require,
    require_peers,
    run_part,
    show,
)
from parts.step.cases import CASES, GROUP_SIZE, Case, encode
from parts.step.floor import operations, peak_speed

from tidemill.model.source import find_model
from tidemill.model.text import Tokenizer

ENVIRONMENT = {"GLIBC_TUNABLES": KEEP_PAGES, "HF_HUB_DISABLE_TELEMETRY": "1", **os.environ}
# With each case's batch size, the fastest found: docs/performance.md lists what was tried.
PEER_SETTINGS = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"num_blocks": 256, "block_size": 32, "max_batch_tokens": 512},
}


def run_ours(case: Case, steps: int, seed: int) -> list[Figures]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "tasks.jsonl").write_text("".join(json.dumps({"prompt": chat}) + "\n" for chat in case.chats))
        (folder / "reward.py").write_text("import random\n\ndef score(response):\n    return random.random()\n")
        (folder / "config.toml").write_text(f"""
            model = {{ name = "{MODEL}", device = "cpu", dtype = "float32" }}
            data = {{ train = "tasks.jsonl" }}
            reward = {{ name = "reward.py:score" }}
            rollout = {{ group_size = {GROUP_SIZE}, max_new_tokens = {case.max_new_tokens} }}
            train = {{ steps = {steps}, tasks_per_step = {len(case.chats)}, learning_rate = 0.0, seed = {seed} }}
        """)
        memory = measure_command([*TIDEMILL, "train", folder, "--out", folder / "run"])
        lines = read_lines(folder / "run/metrics.jsonl")
    for line in lines:
        require(line["train/tokens"] == line["rollout/response_tokens"], "Tidemill left tokens untrained")
        require(line["train/logprob_gap"] < 1e-3, "Tidemill's sampler and trainer disagree")
    names = {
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
    return [{name: line[key] for name, key in names.items()} | memory for line in lines]


def run_busy(case: Case, steps: int, seed: int) -> list[Figures]:
    spin = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"
    with subprocess.Popen([sys.executable, "-c", spin, str(os.getpid())]) as neighbour:
        try:
            return run_ours(case, steps, seed)
        finally:
            neighbour.kill()


def run_plain(case: Case, steps: int, seed: int) -> list[Figures]:
    tokenizer = Tokenizer(model := find_model(MODEL, weights=True))
    work = {
        "prompts": [encode(tokenizer, chat) for chat in case.chats],
        "group_size": GROUP_SIZE,
        "max_new_tokens": case.max_new_tokens,
        "end_ids": sorted(tokenizer.end_ids),
        "seed": seed,
    }
    job = {"model": str(model), "work": work, "micro_batch": case.peer_batch_size, "steps": steps}
    figures, memory = measure_part("parts.step.loops", json.dumps(job), env=ENVIRONMENT)
    return [step | memory for step in figures]


def run_peer(case: Case, steps: int, seed: int) -> list[Figures]:
    job = {
        "model": str(find_model(MODEL, weights=True)),
        "chats": case.chats,
        "settings": {"num_generations": GROUP_SIZE, "max_completion_length": case.max_new_tokens}
        | {"per_device_train_batch_size": case.peer_batch_size, "max_steps": steps, "seed": seed}
        | PEER_SETTINGS,
    }
    figures, memory = measure_part("parts.step.peer", json.dumps(job), is_peer=True, env=ENVIRONMENT)
    return [step | memory for step in figures]


SIDES: dict[str, tuple[str, Callable[[Case, int, int], list[Figures]]]] = {
    "ours": ("Tidemill", run_ours),
    "peer": ("TRL", run_peer),
    "plain": ("a plain loop", run_plain),
    "busy": ("Tidemill beside a busy core", run_busy),
}


def compare(name: str, case: Case, sides: list[str], runs: int, timed_steps: int) -> Figures:
    measured: dict[str, list[Figures]] = {side: [] for side in sides}
    peak = 0.0
    for seed in range(runs):
        peak = max(peak, peak_speed())
        for side in sides:
            steps = SIDES[side][1](case, 1 + timed_steps, seed)[1:]
            has_gradient = all(0 < step["grad_norm"] < 1e6 and not step.get("skipped_groups") for step in steps)
            require(has_gradient, f"{side}: no gradient")
            measured[side].append(mean := means(steps))
            show(f"{name} {side}", mean)

    typical = {side: medians(own) for side, own in measured.items()}
    ours = typical["ours"]
    for side, median in typical.items():
        require(median["prompt_tokens"] == ours["prompt_tokens"], f"{side} had other prompts")
        require(
            0.8 < median["response_tokens"] / ours["response_tokens"] < 1.25, f"{side}'s completions differ in length"
        )
        seconds = [run["seconds"] for run in measured[side]]
        print(
            f"{name}: {SIDES[side][0]} takes {median['seconds']:.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), "
            f"{median['seconds'] / ours['seconds']:.1f} times Tidemill's, "
            f"and {median['peak_gb']:.2f} GB ({median['model_peak_gb']:.2f} in the model's process)"
        )
    counts = (ours[key] for key in ("tokens_through_engine", "tokens_through_trainer", "response_tokens"))
    floor = operations(find_model(MODEL, weights=True), *counts) / peak
    idle = statistics.median(1 - run["seconds_in_model"] / run["seconds"] for run in measured["ours"])
    print(f"{name}: the floor is {floor:.2f} s, at {peak / 1e9:.0f} GFLOP/s. The model waits for {idle:.1%} of a step")
    seconds_of = {side: median["seconds"] for side, median in typical.items()}
    memory = {f"{side}_gb": median["peak_gb"] for side, median in typical.items()}
    others = {"floor": floor, "model_idle": idle, "ours_model_gb": ours["model_peak_gb"]}
    return seconds_of | {"ratio": seconds_of["peer"] / seconds_of["ours"]} | memory | others


def profile(cases: list[str], as_json: bool) -> None:
    results = run_part("parts.step.breakdown", *cases)
    for stage, seconds in results.items():
        print(f"{stage}:", ", ".join(f"{kind} {each:.2f} s" for kind, each in seconds.items()))
    if as_json:
        print(json.dumps(results))


def main() -> None:
    parser = new_parser(__doc__, cases=CASES, runs=3)
    parser.add_argument("--also", nargs="*", choices=["plain", "busy"], default=["plain", "busy"])
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each run")
    parser.add_argument("--profile", action="store_true", help="only show where Tidemill's time goes")
    arguments = parser.parse_args()
    if arguments.profile:
        profile(arguments.cases, arguments.json)
        return
    require_peers()

    tokenizer, results = Tokenizer(find_model(MODEL, weights=True)), {}
    for name in arguments.cases:
        case = CASES[name](tokenizer)
        prompts = [encode(tokenizer, chat) for chat in case.chats]
        common = len(os.path.commonprefix(prompts))  # noqa: RUF071
        print(f"{name}: {GROUP_SIZE} completions of prompts of {list(map(len, prompts))} tokens, {common} in common")
        results[name] = compare(name, case, ["ours", "peer", *arguments.also], arguments.runs, arguments.steps)
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
