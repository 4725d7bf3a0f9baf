"""TRL's side of `step.py`. Its argument is the job as JSON, and its result each step's figures.

TRL's tool loop goes on only after a well-formed call, and has no limit for one turn. So episodes go through its
`rollout_func` and `env_mask`, and each turn through the method that the tool loop calls.
"""

import json
import random
import sys
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from parts.harness import Figures, send_result
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

DEFAULTS = {
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "learning_rate": 0.0,
    "loss_type": "grpo",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
_WARM_UP_TOKENS = 4


class Side(TrainerCallback):
    """Sets TRL up for the job, and times its steps."""

    def __init__(self, job: dict[str, Any], folder: str) -> None:
        self.steps: list[Figures] = []
        self._job, self._between_turns, settings = job, job["between_turns"], job["settings"]
        self._rollouts = len(job["chats"]) * settings["num_generations"]
        self._tokenizer = AutoTokenizer.from_pretrained(job["model"])
        accumulation = {"gradient_accumulation_steps": self._rollouts // settings["per_device_train_batch_size"]}
        self.trainer = GRPOTrainer(
            model=AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["dtype"]),
            processing_class=self._tokenizer,
            reward_funcs=self.reward,
            args=GRPOConfig(output_dir=folder, **DEFAULTS | accumulation | settings),
            train_dataset=Dataset.from_list([{"prompt": chat} for chat in job["chats"]]),
            rollout_func=self.play if self._between_turns else None,
            callbacks=[self],
        )

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.steps.append({})
        tokens = _WARM_UP_TOKENS if self._is_brief else self.trainer.max_completion_length
        self.trainer.generation_config.max_new_tokens = self.trainer.generation_kwargs["max_new_tokens"] = tokens
        self._started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.steps[-1]["seconds"] = time.perf_counter() - self._started
        if self._is_brief:
            self._grow_heap()

    def on_log(self, *args: Any, logs: Figures, **kwargs: Any) -> None:
        if "grad_norm" in logs:
            trained = round(logs["completions/mean_length"] * self._rollouts)  # it leaves out what `env_mask` does
            self.steps[-1] |= {
                "prompt_tokens": self.steps[-1].pop("tokens") - trained,
                "response_tokens": trained,
                "grad_norm": logs["grad_norm"],
                "skipped_groups": logs["frac_reward_zero_std"],
            }

    def reward(self, prompts: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        assert len(prompts) == self._rollouts
        self.steps[-1]["seconds_sampling"] = time.perf_counter() - self._started
        self.steps[-1]["tokens"] = sum(map(len, [*self._encode(prompts), *completion_ids]))
        return [random.random() for _ in prompts]

    def play(self, chats: list[Any], trainer: GRPOTrainer) -> dict[str, Any]:
        prompts, cache = self._encode(chats), DynamicCache() if self._job["keeps_cache"] else None
        episodes, masks = prompts, [[] for _ in prompts]
        for following in [*([] if self._is_brief else self._between_turns), []]:
            if cache is None:
                replies = trainer._generate_single_turn(episodes, None, {}, num_generations=1)[0]
            else:
                replies = self._generate_from(cache, episodes)
            episodes = [episode + reply + following for episode, reply in zip(episodes, replies, strict=True)]
            masks = [mask + [1] * len(reply) + [0] * len(following) for mask, reply in zip(masks, replies, strict=True)]
        completions = [episode[len(prompt) :] for episode, prompt in zip(episodes, prompts, strict=True)]
        return {"prompt_ids": prompts, "completion_ids": completions, "logprobs": None, "env_mask": masks}

    @property
    def _is_brief(self) -> bool:
        return self._job["has_brief_warm_up"] and len(self.steps) == 1

    def _encode(self, chats: list[Any]) -> list[list[int]]:
        return self._tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    def _generate_from(self, cache: DynamicCache, episodes: list[list[int]]) -> list[list[int]]:
        """Not TRL's doing: it reads the whole episode again in every turn. This works only as all grow alike."""
        inputs = self._tokenizer.pad({"input_ids": episodes}, padding_side="left", return_tensors="pt")
        trainer, width = self.trainer, inputs["input_ids"].shape[1]
        tokens = trainer.model.generate(**inputs, cache=cache, generation_config=trainer.generation_config)
        return tokens[:, width:].tolist()

    def _grow_heap(self) -> None:
        """Train one micro-batch of full length, so that the timed step doesn't pay for touching new memory."""
        trainer, between = self.trainer, self._between_turns
        length = (1 + len(between)) * trainer.max_completion_length + sum(map(len, between))
        width = max(map(len, self._encode(self._job["chats"]))) + length
        ones = torch.ones(trainer.args.per_device_train_batch_size, width, dtype=torch.long)
        trainer._get_per_token_logps_and_entropies(trainer.model, ones, ones, length)[0].mean().backward()
        trainer.model.zero_grad()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        side = Side(json.loads(sys.argv[1]), folder)
        side.trainer.train()
    send_result(side.steps)


if __name__ == "__main__":
    main()
