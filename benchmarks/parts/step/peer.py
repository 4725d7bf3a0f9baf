"""TRL's side of `step.py`. Its argument is the job as JSON, and its result each step's figures."""

import json
import random
import sys
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from parts.harness import Figures, send_result
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[Figures] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.steps.append({})
        self._started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.steps[-1]["seconds"] = time.perf_counter() - self._started

    def on_log(self, *args: Any, logs: Figures, **kwargs: Any) -> None:
        if "grad_norm" in logs:
            self.steps[-1] |= {"grad_norm": logs["grad_norm"], "skipped_groups": logs["frac_reward_zero_std"]}


def main() -> None:
    job, stopwatch = json.loads(sys.argv[1]), Stopwatch()
    settings, tokenizer = job["settings"], AutoTokenizer.from_pretrained(job["model"])
    completions = len(job["chats"]) * settings["num_generations"]

    def reward(prompts: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert len(completion_ids) == completions
        encoded = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        stopwatch.steps[-1] |= {
            "prompt_tokens": sum(map(len, encoded)),
            "response_tokens": sum(map(len, completion_ids)),
        }
        return [random.random() for _ in completion_ids]

    with tempfile.TemporaryDirectory() as folder:
        defaults = {
            "use_cpu": True,
            "bf16": False,
            "gradient_checkpointing": False,
            "gradient_accumulation_steps": completions // settings["per_device_train_batch_size"],
            "optim": "adamw_torch_fused",
            "learning_rate": 0.0,
            "loss_type": "grpo",
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        GRPOTrainer(
            model=AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32),
            processing_class=tokenizer,
            reward_funcs=reward,
            args=GRPOConfig(output_dir=folder, **defaults | settings),
            train_dataset=Dataset.from_list([{"prompt": chat} for chat in job["chats"]]),
            callbacks=[stopwatch],
        ).train()
    send_result(stopwatch.steps)


if __name__ == "__main__":
    main()
