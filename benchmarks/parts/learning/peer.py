"""TRL's side of `learning.py`. Its argument is the job as JSON, and its result when each saved step had ended."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import reasoning_gym
from datasets import Dataset
from parts.harness import read_lines, send_result
from parts.step.peer import DEFAULTS
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Side(TrainerCallback):
    """Trains on the job's rows in the job's order, and saves the weights for evaluation, with the clock stopped."""

    def __init__(self, job: dict[str, Any]) -> None:
        self.seconds: dict[int, float] = {}
        self._job, self._started, self._rows = job, job["started"], read_lines(Path(job["rows"]))
        names = {row["metadata"]["source_dataset"] for row in self._rows}
        self._scorers = {name: reasoning_gym.get_score_answer_fn(name) for name in names}
        self.trainer = GRPOTrainer(
            model=AutoModelForCausalLM.from_pretrained(job["model"], dtype="float32"),
            processing_class=AutoTokenizer.from_pretrained(job["model"]),
            reward_funcs=self.reward,
            args=GRPOConfig(output_dir=job["folder"], shuffle_dataset=False, **DEFAULTS | job["settings"]),
            train_dataset=Dataset.from_list(
                [{"prompt": self._rows[row]["prompt"], "row": row} for row in job["order"]]
            ),
            callbacks=[self],
        )

    def reward(self, completions: list[Any], row: list[int], **_: Any) -> list[float]:
        pairs = (
            (reply["content"].strip(), self._rows[index]) for (reply,), index in zip(completions, row, strict=True)
        )
        return [float(self._scorers[task["metadata"]["source_dataset"]](text, task) == 1) for text, task in pairs]

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.on_step_end()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if (step := self.trainer.state.global_step) in self._job["evaluated_steps"]:
            self.seconds[step] = time.time() - self._started
            self.trainer.save_model(f"{self._job['folder']}/{step}")
            self._started = time.time() - self.seconds[step]


def main() -> None:
    side = Side(json.loads(sys.argv[1]))
    side.trainer.train()
    send_result(side.seconds)


if __name__ == "__main__":
    main()
