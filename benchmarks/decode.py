"""Tokens a second of decoding SmolLM2-135M-Instruct on the CPU: Tidemill's engine beside llama.cpp. Linux only.

    make bench-env
    .venv/bin/python benchmarks/decode.py [--cases batch_1 batch_16 batch_64] [--runs 3] [--tune] [--json]

Both have float32 weights and a float32 cache, and the same threads and allocator settings. Every sequence has a prompt
of its own, so neither side shares any cache. Reading the prompts is not timed. Each run is a fresh process, the sides
alternate, and the figure is the median.

Tidemill's time includes its scheduling, and sampling each token with its log-probability. llama.cpp is then given the
same tokens, and only its forward passes are timed. The two must agree on those tokens' log-probabilities.

llama.cpp runs at the settings that were fastest for each batch size. `--tune` tries them all, and takes the best.
"""

import json
import os
import random
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from parts.harness import (
    KEEP_PAGES,
    MODEL,
    PEER_PYTHON,
    Figures,
    comparison,
    measure_part,
    medians,
    new_parser,
    require,
    show,
)
from parts.model_copy import endless_copy

from tidemill.model.source import find_model
from tidemill.model.text import Tokenizer
from tidemill.serving.actors.shell import cpu_environment

CONVERTER = PEER_PYTHON.parents[1] / "llama-cpp/vendor/llama.cpp/convert_hf_to_gguf.py"
# The mean context is that of `step.py`'s case `reasoning`, in a quarter of the steps.
PROMPT_TOKENS, STEPS, WARM_UP_STEPS = 140, 64, 4
LARGEST_GAP = 0.05  # its flash attention rounds keys and values to float16
# Fields of llama.cpp's context parameters.
SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {"flash_attn_type": 0},
    "flash attention": {"flash_attn_type": 1},
    "unified cache": {"flash_attn_type": 0, "kv_unified": True},
    "flash attention, unified cache": {"flash_attn_type": 1, "kv_unified": True},
    "micro-batches of 8": {"flash_attn_type": 0, "n_ubatch": 8},
    "micro-batches of 16": {"flash_attn_type": 0, "n_ubatch": 16},
    "micro-batches of 32": {"flash_attn_type": 0, "n_ubatch": 32},
}
# The batch size, and the fastest settings for it.
CASES = {"batch_1": (1, "flash attention"), "batch_16": (16, "plain"), "batch_64": (64, "plain")}


def make_prompts(tokenizer: Tokenizer, count: int) -> list[list[int]]:
    """Lists of words, of which no two begin alike."""
    words = sorted(token for text, token in tokenizer.vocabulary.items() if text[0] == "Ġ" and text[1:].isalpha())
    chosen = random.Random(0).sample(words, count * PROMPT_TOKENS)
    return [chosen[row::count] for row in range(count)]


def convert(model: Path, file: Path) -> None:
    command = [PEER_PYTHON, CONVERTER, model, "--outtype", "f32", "--outfile", file]
    finished = subprocess.run(command, capture_output=True, text=True)
    require(finished.returncode == 0, f"llama.cpp's converter failed:\n{finished.stderr[-3000:]}")


def run_side(side: str, job: dict[str, Any], env: dict[str, str]) -> tuple[dict[str, Any], Figures]:
    with tempfile.NamedTemporaryFile("w") as file:  # it is too long for an argument
        json.dump(job, file)
        file.flush()
        result, memory = measure_part(f"parts.decode.{side}", file.name, is_peer=side == "peer", env=env)
    speed = len(job["prompts"]) * job["steps"] / result.pop("seconds")
    return result, {"tokens_per_second": speed, "peak_gb": memory["peak_gb"]}


def compare(name: str, job: dict[str, Any], settings: list[str], runs: int) -> Figures:
    measured: dict[str, list[Figures]] = {side: [] for side in ("ours", *settings)}
    for seed in range(runs):
        sampled, figures = run_side("ours", job | {"seed": seed}, cpu_environment())
        measured["ours"].append(figures)
        show(f"{name} ours", figures)
        for each in settings:
            environment = {"GLIBC_TUNABLES": KEEP_PAGES, **os.environ}
            check, figures = run_side("peer", job | sampled | {"settings": SETTINGS[each]}, environment)
            measured[each].append(figures)
            show(f"{name} peer ({each})", figures | check)
            require(check["logprob_gap"] < LARGEST_GAP, "Tidemill and llama.cpp disagree")
    ours, best = medians(measured["ours"]), max(settings, key=lambda each: medians(measured[each])["tokens_per_second"])
    peer = medians(measured[best])
    result = comparison(ours["tokens_per_second"], peer["tokens_per_second"], is_rate=True)
    print(f"{name}: Tidemill {result['ours']:.1f} tokens a second, llama.cpp ({best}) {result['peer']:.1f}")
    return result | {"ours_gb": ours["peak_gb"], "peer_gb": peer["peak_gb"]}


def main() -> None:
    parser = new_parser(__doc__, cases=CASES, runs=3)
    parser.add_argument("--tune", action="store_true", help="try all of llama.cpp's settings")
    arguments = parser.parse_args()
    require(CONVERTER.exists(), "run `make bench-env` first")
    tokenizer, results = Tokenizer(source := find_model(MODEL, weights=True)), {}
    with tempfile.TemporaryDirectory() as scratch:
        convert(source, gguf := Path(scratch, "model.gguf"))
        job = {"model": str(endless_copy(source, Path(scratch, "model"))), "gguf": str(gguf)}
        sizes = {"steps": STEPS, "warm_up_steps": WARM_UP_STEPS, "threads": torch.get_num_threads()}
        for name in arguments.cases:
            batch, fastest = CASES[name]
            settings, prompts = list(SETTINGS) if arguments.tune else [fastest], make_prompts(tokenizer, batch)
            results[name] = compare(name, job | sizes | {"prompts": prompts}, settings, arguments.runs)
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
