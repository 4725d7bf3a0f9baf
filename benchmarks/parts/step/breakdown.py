"""Where the time of `step.py`'s cases goes: the engine and the trainer, without Ray, under torch's profiler.

Each figure is the mean of three steps, after one to warm up. The profiler's own cost counts as "the rest".
"""

import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from parts.harness import MODEL, send_result
from parts.step.cases import CASES, GROUP_SIZE, encode
from parts.step.loops import TidemillLoop, Work

from tidemill.engine.config import EngineConfig
from tidemill.model import attention
from tidemill.model.cpu import kernels
from tidemill.model.language_model import LanguageModel, load_module
from tidemill.model.source import find_model
from tidemill.model.text import Tokenizer
from tidemill.serving.actors.shell import cpu_environment
from tidemill.trainer.config import TrainerConfig

STEPS = 3
KINDS = {"matrix products": r"::(add)?mm|mkldnn|thin_product", "attention": "attention", "AdamW": "adam"}


def profiled(work: Callable[[], Any], seconds: Counter[str]) -> Any:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        started, result = time.perf_counter(), work()
        seconds["the rest"] += time.perf_counter() - started
    for event in profile.key_averages():
        if kind := next((kind for kind, pattern in KINDS.items() if re.search(pattern, event.key)), None):
            seconds.update({kind: event.self_cpu_time_total / 1e6, "the rest": -event.self_cpu_time_total / 1e6})
    return result


def main() -> None:
    # A run's model process gets this environment, which is read only when a process starts.
    if not cpu_environment().items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | cpu_environment())
    for module, name in ((kernels, "thin_product"), (attention, "path_attention")):  # which torch can't see
        setattr(module, name, torch.profiler.record_function(name)(getattr(module, name)))

    tokenizer = Tokenizer(folder := find_model(MODEL, weights=True))
    model, results = LanguageModel(load_module(folder)), {}
    for name in sys.argv[1:]:
        case = CASES[name](tokenizer)
        prompts = [encode(tokenizer, chat) for chat in case.chats]
        work = Work(prompts, GROUP_SIZE, case.max_new_tokens, tokenizer.end_ids)
        (loop := TidemillLoop(work, model, EngineConfig(), TrainerConfig())).step()
        sampling, training = Counter[str](), Counter[str]()
        for _ in range(STEPS):
            completions = profiled(loop.sample, sampling)
            profiled(partial(loop.train, completions, loop.random.normal(size=len(completions)).tolist()), training)
        for stage, seconds in (("sampling", sampling), ("training", training)):
            results[f"{name}, {stage}"] = {kind: each / STEPS for kind, each in seconds.most_common()}
    send_result(results)


if __name__ == "__main__":
    main()
