"""Tidemill's side of `decode.py`. Its argument is the job's file, and its result the time and the completions."""

import json
import sys
import time
from pathlib import Path

import torch
from parts.harness import require, send_result

from tidemill.engine.config import EngineConfig
from tidemill.engine.embedded import Engine
from tidemill.engine.request import Request, Sampling
from tidemill.model.config import ModelConfig
from tidemill.model.language_model import load_model
from tidemill.model.text import Tokenizer


def complete(engine: Engine, prompts: list[list[int]], new_tokens: int, seed: int) -> list[Request]:
    requests = [
        Request(prompt, Sampling(max_new_tokens=new_tokens, seed=seed * len(prompts) + row))
        for row, prompt in enumerate(prompts)
    ]
    for request in requests:
        engine.add(request)
    while engine.busy:
        engine.step()
    return requests


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    folder, prompts, steps = Path(job["model"]), job["prompts"], job["steps"]
    torch.set_num_threads(job["threads"])
    model = load_model(folder, ModelConfig(name=job["model"], device="cpu", dtype="float32"))
    engine = Engine(model, Tokenizer(folder), EngineConfig())
    complete(engine, [prompt[:1] for prompt in prompts], job["warm_up_steps"], job["seed"])
    engine.release_cache()
    complete(engine, prompts, 1, job["seed"])  # which leaves the prompts in the cache

    before, started = engine.computed_tokens, time.perf_counter()
    requests = complete(engine, prompts, 1 + steps, job["seed"])  # the first token needs no pass
    seconds, computed = time.perf_counter() - started, engine.computed_tokens - before
    require(steps <= computed / len(prompts) <= steps + 1, f"the engine computed {computed} tokens")
    completions, logprobs = [each.completion for each in requests], [each.logprobs for each in requests]
    send_result({"seconds": seconds, "completions": completions, "logprobs": logprobs})


if __name__ == "__main__":
    main()
