"""llama.cpp's side of `decode.py`, through its C interface. Its argument is the job's file.

It is given the tokens that Tidemill has sampled. Only `llama_decode` is timed. Its result is that time, and the largest
difference between its log-probabilities of those tokens and Tidemill's.
"""

import json
import logging
import sys
import time
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from parts.harness import require, send_result

# Between checks, its threads and the processor's caches are left to it.
_CHECK_EVERY = 16
_PROMPT_BATCH = 512


class Decoder:
    """Each sequence has a row of its own in every decode step."""

    def __init__(self, file: str, sequences: int, length: int, threads: int, settings: dict[str, Any]) -> None:
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(file.encode(), llama.llama_model_default_params())
        require(model, f"llama.cpp can't load {file}")
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.n_batch = sequences * length, sequences, max(_PROMPT_BATCH, length)
        options.n_threads = options.n_threads_batch = threads
        options.type_k = options.type_v = llama.GGML_TYPE_F32
        for name, value in settings.items():
            getattr(options, name)  # a structure would take an unknown name too
            setattr(options, name, value)
        self._context = llama.llama_init_from_model(model, options)
        require(self._context, f"llama.cpp refuses {settings}")
        self._batch = llama.llama_batch_init(options.n_batch, 0, 1)
        self._vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def clear(self) -> None:
        llama.llama_memory_clear(llama.llama_get_memory(self._context), True)

    def read_prompt(self, sequence: int, prompt: list[int]) -> None:
        self._decode([(sequence, position, token) for position, token in enumerate(prompt)], has_logits=False)

    def step(self, position: int, tokens: list[int]) -> float:
        """Returns its seconds."""
        return self._decode([(sequence, position, token) for sequence, token in enumerate(tokens)], has_logits=True)

    def logprob(self, sequence: int, token: int) -> float:
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, sequence), (self._vocab_size,))
        shifted = logits - logits.max()
        return float(shifted[token] - np.log(np.exp(shifted).sum()))

    def _decode(self, rows: list[tuple[int, int, int]], has_logits: bool) -> float:
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (sequence, position, token) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, has_logits
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        started = time.perf_counter()
        status = llama.llama_decode(self._context, batch)
        llama.llama_synchronize(self._context)
        seconds = time.perf_counter() - started
        require(status == 0, f"llama_decode returned {status}")
        return seconds


def main() -> None:
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    job = json.loads(Path(sys.argv[1]).read_text())
    prompts, steps, completions = job["prompts"], job["steps"], job["completions"]
    decoder = Decoder(job["gguf"], len(prompts), len(prompts[0]) + steps, job["threads"], job["settings"])
    for position in range(job["warm_up_steps"]):
        decoder.step(position, [prompt[position] for prompt in prompts])
    decoder.clear()
    for sequence, prompt in enumerate(prompts):
        decoder.read_prompt(sequence, prompt)

    seconds, gaps = 0.0, []
    for step in range(1, steps + 1):
        seconds += decoder.step(len(prompts[0]) + step - 1, [completion[step - 1] for completion in completions])
        if step % _CHECK_EVERY == 0 or step == steps:
            for sequence, (completion, logprobs) in enumerate(zip(completions, job["logprobs"], strict=True)):
                gaps.append(abs(decoder.logprob(sequence, completion[step]) - logprobs[step]))
    send_result({"seconds": seconds, "logprob_gap": float(np.max(gaps))})


if __name__ == "__main__":
    main()
