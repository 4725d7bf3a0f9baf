"""Writes train.jsonl and eval.jsonl beside this file, with problems of reasoning-gym's. No problem is in two files.

`python make_problems.py validation` writes validation.jsonl, to tune on in place of the held-out problems.
"""

import json
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

try:
    import reasoning_gym
except ModuleNotFoundError:
    sys.exit("it needs an extra, from pip install '.[reasoning-gym]'")

# With four words or numbers, the untrained model is too seldom right to learn from.
DATASETS: dict[str, dict[str, Any]] = {
    "word_sequence_reversal": {"min_words": 2, "max_words": 3},
    "number_filtering": {"min_numbers": 2, "max_numbers": 3, "min_value": 0, "max_value": 99, "max_decimals": 0},
}
# How many of each data set, drawn in this order. So more training problems leave the others as they are.
SIZES = {"examples": 3, "eval": 128, "validation": 128, "train": 1000}

Row = dict[str, Any]


def distinct_problems(name: str) -> Iterator[Row]:
    """One stream for all splits. A data set's seed only shifts its problems, so two seeds would share most of them."""
    seen = set()
    for problem in reasoning_gym.create_dataset(name, seed=0, size=10 * sum(SIZES.values()), **DATASETS[name]):
        if problem["question"] not in seen:
            seen.add(problem["question"])
            yield problem


def splits(name: str) -> dict[str, list[Row]]:
    problems = distinct_problems(name)
    drawn = {split: list(islice(problems, size)) for split, size in SIZES.items()}
    examples = [
        {"role": role, "content": example[key].strip()}
        for example in drawn.pop("examples")
        for role, key in [("user", "question"), ("assistant", "answer")]
    ]
    for problem in (each for its in drawn.values() for each in its):
        problem["prompt"] = [*examples, {"role": "user", "content": problem.pop("question").strip()}]
    return drawn


if __name__ == "__main__":
    datasets = [splits(name) for name in DATASETS]
    for split in sys.argv[1:] or ["train", "eval"]:
        lines = [json.dumps(row) + "\n" for dataset in datasets for row in dataset[split]]
        Path(__file__).with_name(f"{split}.jsonl").write_text("".join(lines))
