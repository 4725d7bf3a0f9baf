"""A GRPO step on one GPU and without Ray: Tidemill's engine and trainer, beside a plain transformers loop.

    PYTHONPATH=src python benchmarks/gpu_step.py [--runs 3] [--cuda-graphs] [--flex-attention] [--json]

It needs only torch, transformers, peft and safetensors, and downloads nothing: the model has Qwen2.5-0.5B's shape and
random weights, so completions run to their limit. Both sides compute in bfloat16. The plain loop keeps its weights and
its optimiser's state in bfloat16 too, where Tidemill keeps float32. The sides alternate, and each run builds its
model anew, warms up, and is then timed. `--tiny --device cpu` checks the script itself.
"""

import argparse
import gc
import json
import statistics
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from parts.harness import Figures, comparison, means, new_parser, require, show
from parts.step.loops import Loop, PlainLoop, TidemillLoop, Work
from transformers import AutoModelForCausalLM, Qwen2Config

from tidemill.engine.config import EngineConfig
from tidemill.model.language_model import LanguageModel
from tidemill.trainer.config import TrainerConfig

SHAPE = {"vocab_size": 151_936, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
SHAPE |= {"num_attention_heads": 14, "num_key_value_heads": 2}
TINY_SHAPE = {"vocab_size": 2048, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
TINY_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2}
GROUP_SIZE = 8
# Prompts, the tokens of each, how many of those all have in common, and new tokens.
CASES = {"short": (16, 256, 192, 64), "long": (8, 1024, 0, 256)}
TINY_CASES = {"tiny": (2, 12, 8, 4)}
WARM_UP_STEPS = 2  # graphs are captured and attention is compiled in these
LARGEST_GAP = 0.05  # between the sampler's and the trainer's log-probabilities, in bfloat16


def work_for(case: tuple[int, int, int, int], vocabulary: int, seed: int) -> Work:
    prompts, length, common, new_tokens = case
    tokens = np.random.default_rng(seed).integers(2, vocabulary, (prompts, length))
    tokens[:, :common] = tokens[0, :common]
    return Work(tokens.tolist(), GROUP_SIZE, new_tokens, frozenset([1]), seed)


def random_module(shape: dict[str, Any], device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(Qwen2Config(**shape, tie_word_embeddings=True), dtype=torch.float32)


def measure(loop: Loop, timed_steps: int) -> Figures:
    steps = [loop.step() for _ in range(WARM_UP_STEPS + timed_steps)][WARM_UP_STEPS:]
    is_sound = all(0 < step["grad_norm"] < 1e6 and step.get("logprob_gap", 0) < LARGEST_GAP for step in steps)
    require(is_sound, f"there is no gradient, or sampler and trainer disagree: {steps}")
    return means(steps)


def compare(name: str, case: tuple[int, int, int, int], options: argparse.Namespace) -> Figures:
    shape, device = TINY_SHAPE if options.tiny else SHAPE, torch.device(options.device)

    def ours(work: Work) -> Loop:
        model = LanguageModel(random_module(shape, device), torch.bfloat16)
        trainer = TrainerConfig(flex_attention=options.flex_attention, activation_checkpointing=False)
        return TidemillLoop(work, model, EngineConfig(cuda_graphs=options.cuda_graphs), trainer)

    def peer(work: Work) -> Loop:
        return PlainLoop(work, random_module(shape, device), torch.bfloat16, options.micro_batch)

    sides: dict[str, Callable[[Work], Loop]] = {"ours": ours, "peer": peer}
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    for seed in range(options.runs):
        work, tokens = work_for(case, shape["vocab_size"], seed), []
        for side, build in sides.items():
            mean = measure(build(work), options.steps)
            show(f"{name} {side}", mean)
            seconds[side].append(mean["seconds"])
            tokens.append(mean["response_tokens"])
            gc.collect()
            torch.cuda.empty_cache()
        require(min(tokens) >= 0.9 * max(tokens), "the sides' completions differ in length")
    return comparison(statistics.median(seconds["ours"]), statistics.median(seconds["peer"]))


def main() -> None:
    parser = new_parser(__doc__, runs=3)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, and one tiny case")
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each run")
    parser.add_argument("--micro-batch", type=int, default=16, help="sequences in a pass of the plain loop")
    parser.add_argument("--cuda-graphs", action="store_true")
    parser.add_argument("--flex-attention", action="store_true")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("No result: there is no GPU. `--tiny --device cpu` checks the script without one.")

    results = {}
    for name, case in (TINY_CASES if options.tiny else CASES).items():
        results[name] = result = compare(name, case, options)
        print(f"{name}: Tidemill {result['ours']:.3g} s a step, a plain loop {result['peer']:.3g} s")
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
