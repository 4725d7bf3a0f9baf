"""Where the time of a case of `step.py` goes: the engine and the trainer, without Ray, under torch's profiler.

Its argument is the job as JSON. Its result has, for each stage and part, a step's seconds and the operations that it
needs: what is computed twice or masked takes time, and counts as none. The profiler's own cost goes to "the rest".
"""

import json
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from parts.harness import require, send_result
from parts.step.cases import GROUP_SIZE, Case, between_turns, encode
from parts.step.floor import attention_operations, product_operations
from parts.step.loops import TidemillLoop, Work

from tidemill.engine.config import EngineConfig
from tidemill.engine.request import Request
from tidemill.model.config import ModelConfig
from tidemill.model.cpu import decode_step, kernels, tiled_attention
from tidemill.model.language_model import load_model
from tidemill.model.text import Tokenizer
from tidemill.trainer.config import TrainerConfig

# By the whole name of an operator or kernel. Whatever one calls counts as its own.
PARTS = {
    "matrix products": r"aten::(add)?mm_?|mkldnn::.*|(thin_)?product",
    "attention": r"_Attention(Backward)?|aten::.*attention.*|(path|tiled)_attention.*",
    "decode steps": "decode_step",
    "AdamW": r"aten::.*adam.*",
}

Parts = dict[str, Counter[str]]


@cache
def part_of(name: str) -> str | None:
    return next((part for part, pattern in PARTS.items() if re.fullmatch(pattern, name)), None)


def show_kernels_to_profiler() -> None:
    def named(name: str, *arguments: Any, call: Callable[..., None] = kernels.call) -> None:
        with torch.profiler.record_function(name):
            call(name, *arguments)

    for module in (kernels, decode_step, tiled_attention):
        module.call = named


def profiled(work: Callable[[], Any], parts: Parts) -> Any:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        started, result = time.perf_counter(), work()
        parts["the rest"]["seconds"] += time.perf_counter() - started
    # The raw events: `key_averages` makes a tree of Python objects, which is too slow for a long decode.
    events, counted_until = profile.profiler.kineto_results.events(), 0
    spans = [(each.start_ns(), each.end_ns(), part) for each in events if (part := part_of(each.name()))]
    for start, end, part in sorted(spans):
        if start >= counted_until:
            counted_until = end
            parts[part]["seconds"] += (end - start) / 1e9
            parts["the rest"]["seconds"] -= (end - start) / 1e9
    return result


def play(loop: TidemillLoop, between: list[list[int]]) -> list[tuple[Request, ...]]:
    turns = [loop.sample()]
    for following in between:
        turns.append(loop.complete([turn.tokens + following for turn in turns[-1]]))
    return list(zip(*turns, strict=True))


def profile_step(loop: TidemillLoop, between: list[list[int]], folder: Path, stages: dict[str, Parts]) -> None:
    before, episodes = loop.tokens_through_engine, profiled(partial(play, loop, between), stages["sampling"])
    advantages = loop.random.normal(size=len(episodes)).tolist()
    figures = profiled(partial(loop.train_episodes, episodes, advantages), stages["training"])
    attention = attention_operations(folder, [turns[-1].tokens[:-1] for turns in episodes])
    computed = {"sampling": loop.tokens_through_engine - before, "training": figures["tokens_through_trainer"]}
    for stage, passes in (("sampling", 1), ("training", 3)):
        products = product_operations(folder, computed[stage], figures["response_tokens"])
        stages[stage]["matrix products"]["operations"] += passes * products
        stages[stage]["attention"]["operations"] += passes * attention


def per_step(parts: Parts, steps: int) -> dict[str, dict[str, float]]:
    found = {part: parts[part] for part in (*PARTS, "the rest") if part in parts}
    if "decode steps" in found:  # the profiler can't see inside them
        together = sum((found.pop(part) for part in ("matrix products", "attention", "decode steps")), Counter[str]())
        found = {"matrix products and attention, with whole decode steps": together} | found
    for part, its in found.items():
        require("seconds" in its, f"nothing that ran has a name that PARTS gives for {part}")
    return {part: {name: total / steps for name, total in its.items()} for part, its in found.items()}


def main() -> None:
    show_kernels_to_profiler()
    job = json.loads(sys.argv[1])
    case, tokenizer = Case(**job["case"]), Tokenizer(folder := Path(job["model"]))
    between = [between_turns(tokenizer, result) for result in case.tool_results]
    prompts, later = (
        [encode(tokenizer, chat) for chat in case.chats],
        sum(len(each) + case.max_new_tokens for each in between),
    )
    work = Work(prompts, GROUP_SIZE, case.max_new_tokens, tokenizer.end_ids, later_tokens=later)
    model = load_model(folder, ModelConfig(name=job["model"], device="cpu", dtype=case.dtype))
    loop = TidemillLoop(work, model, EngineConfig(), TrainerConfig())

    loop.work = replace(work, max_new_tokens=min(64, work.max_new_tokens))  # a brief warm-up, of one turn
    loop.step()
    loop.work = work
    stages: dict[str, Parts] = {"sampling": defaultdict(Counter), "training": defaultdict(Counter)}
    for _ in range(job["steps"]):
        profile_step(loop, between, folder, stages)
    send_result({stage: per_step(parts, job["steps"]) for stage, parts in stages.items()})


if __name__ == "__main__":
    main()
