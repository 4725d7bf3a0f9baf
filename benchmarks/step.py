"""A whole GRPO step (generate, score, train) through Tidemill and through TRL's GRPOTrainer, on the CPU. Linux only.

    make bench-env
    .venv/bin/python benchmarks/step.py [--cases short long reasoning agent bf16] [--also plain busy cached] [--json]
    .venv/bin/python benchmarks/step.py --profile [--cases ...]

Each run is a fresh process: one step to warm up, then the timed ones. The sides alternate, and the figure is the
median over the runs. All complete the same prompts in every step. The learning rate is 0, so the optimiser does all
its work while they keep sampling from the same weights, and rewards are random, so no group is skipped. All get
the same allocator settings. Memory is the peak of all a side's processes.

`reasoning`, `agent` and `bf16` take minutes. In them no answer ends early, and every side must have exactly the stated
tokens. All is in float32 but `bf16`, which is `reasoning` in bfloat16: its "peer" is Tidemill in float32.

`plain` is a transformers loop that makes logits for the completions alone. `busy` is Tidemill beside a process that
keeps one core busy. `cached` is TRL with a `rollout_func` that keeps the KV cache between turns, which TRL's own
generation can't. The floor is the time that Tidemill's matrix products would take at this machine's best speed.

`--profile` needs no peer. It shows where the engine's and the trainer's time goes, without Ray.
"""

import json
import os
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from parts.harness import MODEL, Figures, means, medians, new_parser, require, require_peers, run_part, show
from parts.model_copy import endless_copy
from parts.step.cases import CASES, GROUP_SIZE, Case, encode, token_counts
from parts.step.floor import bf16_instructions, peak_speed, product_operations
from parts.step.sides import Run, run_busy, run_ours, run_plain, run_trl

from tidemill.model.source import find_model
from tidemill.model.text import Tokenizer
from tidemill.serving.actors.shell import cpu_environment

TINY_LAYERS, TINY_TOKENS = 2, 4

Sides = dict[str, tuple[str, Callable[[Run], list[Figures]]]]


def sides_of(name: str, case: Case, also: list[str]) -> Sides:
    sides: Sides = {"ours": ("Tidemill", run_ours), "peer": ("TRL", run_trl)}
    optional: Sides = {"busy": ("Tidemill beside a busy core", run_busy)}
    if case.dtype == "bfloat16":
        sides["peer"] = "Tidemill in float32", partial(run_ours, dtype="float32")
        if instructions := bf16_instructions():
            print(f"{name}: this CPU has {' and '.join(instructions)}")
            sides["trl_autocast"] = "TRL with autocast", partial(run_trl, autocasts=True)
            sides["trl_weights"] = "TRL with bfloat16 weights", run_trl
        else:
            print(f"{name}: this CPU has neither AMX nor AVX-512 BF16, so TRL is left out: torch is too slow without")
    elif case.tool_results:
        optional["cached"] = "TRL with a cache kept between turns", partial(run_trl, keeps_cache=True)
    else:
        optional["plain"] = "a plain loop", run_plain
    if missing := [side for side in also if side not in optional]:
        print(f"{name}: this case has no side {' or '.join(missing)}")
    return sides | {side: optional[side] for side in also if side in optional}


def check_work(side: str, steps: list[Figures], run: Run) -> None:
    stated = token_counts(run.tokenizer, run.case)
    if not run.case.is_endless:
        del stated["response_tokens"]
    for step in steps:
        require(0 < step["grad_norm"] < 1e6 and not step.get("skipped_groups"), f"{side}: no gradient")
        for name, count in stated.items():
            require(step[name] == count, f"{side} had {step[name]} {name.replace('_', ' ')}, not {count}")


def compare(name: str, run: Run, sides: Sides, runs: int) -> Figures:
    measured: dict[str, list[Figures]] = {side: [] for side in sides}
    peak = 0.0
    for seed in range(runs):
        peak = max(peak, peak_speed(run.case.dtype))
        for side, (_, start) in sides.items():
            check_work(side, steps := start(replace(run, seed=seed))[1:], run)
            measured[side].append(mean := means(steps))
            show(f"{name} {side}", mean, ".5g")

    typical = {side: medians(own) for side, own in measured.items()}
    ours = typical["ours"]
    for side, median in typical.items():
        require(
            0.8 < median["response_tokens"] / ours["response_tokens"] < 1.25, f"{side}'s completions differ in length"
        )
        seconds = [each["seconds"] for each in measured[side]]
        print(
            f"{name}: {sides[side][0]} takes {median['seconds']:.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), "
            f"{median['seconds'] / ours['seconds']:.1f} times Tidemill's, "
            f"and {median['peak_gb']:.2f} GB ({median['model_peak_gb']:.2f} in the model's process)"
        )
    computed = ours["tokens_through_engine"] + 3 * ours["tokens_through_trainer"]
    floor = product_operations(run.model, computed, (1 + 3) * ours["response_tokens"]) / peak
    idle = statistics.median(1 - each["seconds_in_model"] / each["seconds"] for each in measured["ours"])
    print(f"{name}: the floor is {floor:.2f} s, at {peak / 1e9:.0f} GFLOP/s. The model waits for {idle:.1%} of a step")
    seconds_of = {side: median["seconds"] for side, median in typical.items()}
    if trl := [each for side, each in seconds_of.items() if side.startswith("trl_")]:
        seconds_of["trl"] = min(trl)
    memory = {f"{side}_gb": median["peak_gb"] for side, median in typical.items()}
    others = {"ours_model_gb": ours["model_peak_gb"], "floor": floor, "model_idle": idle}
    return seconds_of | {"ratio": seconds_of["peer"] / seconds_of["ours"]} | memory | others


def profile(name: str, run: Run) -> dict[str, dict[str, Figures]]:
    job = {"case": asdict(run.case), "model": str(run.model), "steps": run.steps - 1}
    peak, results = peak_speed(run.case.dtype), run_part("parts.step.breakdown", json.dumps(job), env=cpu_environment())
    peak = max(peak, peak_speed(run.case.dtype))  # a shared machine has slow spells
    print(f"{name}: this machine's peak is {peak / 1e9:.0f} GFLOP/s")
    for stage, parts in results.items():
        print(f"{name}, {stage}: {sum(part['seconds'] for part in parts.values()):.2f} s")
        for kind, part in parts.items():
            if "operations" in part:
                part["share_of_peak"] = part["operations"] / part["seconds"] / peak
            share = f", at {part['share_of_peak']:.0%} of the peak" if "share_of_peak" in part else ""
            print(f"  {kind}: {part['seconds']:.2f} s{share}", flush=True)
    return results


def prepare(name: str, scratch: Path, timed_steps: int | None, is_tiny: bool) -> Run:
    model = find_model(MODEL, weights=True)
    case = CASES[name](tokenizer := Tokenizer(model))
    if is_tiny:
        case = replace(case, max_new_tokens=TINY_TOKENS, is_endless=True)
    if case.is_endless:
        tokenizer = Tokenizer(model := endless_copy(model, scratch / "model", TINY_LAYERS if is_tiny else None))
    prompts = [encode(tokenizer, chat) for chat in case.chats]
    common = len(os.path.commonprefix(prompts))  # noqa: RUF071
    print(f"{name}: {GROUP_SIZE} rollouts of prompts of {list(map(len, prompts))} tokens, {common} in common")
    return Run(case, model, tokenizer, 1 + (timed_steps or case.timed_steps))


def main() -> None:
    parser = new_parser(__doc__, cases=CASES, runs=3)
    parser.add_argument("--also", nargs="*", choices=["plain", "busy", "cached"], default=[])
    parser.add_argument("--steps", type=int, help="timed steps in each run: by default 2, and 1 in the slow cases")
    parser.add_argument("--profile", action="store_true", help="only show where Tidemill's time goes")
    parser.add_argument("--tiny", action="store_true", help="check the script, with two layers and four new tokens")
    arguments = parser.parse_args()
    if not arguments.profile:
        require_peers()

    results: dict[str, object] = {}
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as scratch:
            run = prepare(name, Path(scratch), arguments.steps, arguments.tiny)
            if arguments.profile:
                results[name] = profile(name, run)
            else:
                results[name] = compare(name, run, sides_of(name, run.case, arguments.also), arguments.runs)
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
