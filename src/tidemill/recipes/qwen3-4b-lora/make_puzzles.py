"""Writes train.jsonl and eval.jsonl beside itself: solvable Countdown puzzles, no two with the same numbers."""

import json
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

SEED = 0
COUNTS = {"eval": 128, "train": 4000}
SIZES = (4, 5, 6)  # how many numbers a puzzle has: more are harder
PROMPT = (
    "Make {target} from the numbers {numbers}. Use each number exactly once, with +, -, *, / and parentheses. "
    "End your reply with the expression alone in answer tags, like <answer>(1 + 2) * 3</answer>."
)


def puzzles(seed: int) -> Iterator[dict[str, Any]]:
    rng, seen = random.Random(seed), set()
    while True:
        numbers = sorted(rng.randint(1, 75) for _ in range(rng.choice(SIZES)))
        target, solution = combine(numbers, rng)
        while target > 999 and rng.random() < 0.99:  # or few of the puzzles with many numbers would be kept
            target, solution = combine(numbers, rng)
        if 10 <= target <= 999 and tuple(numbers) not in seen:
            seen.add(tuple(numbers))
            prompt = PROMPT.format(target=target, numbers=", ".join(map(str, numbers)))
            yield {"prompt": prompt, "numbers": numbers, "target": target, "solution": solution}


def combine(numbers: list[int], rng: random.Random) -> tuple[int, str]:
    """The value and the text of a random expression of all the numbers, whose every step is a positive integer."""
    terms = [(number, str(number)) for number in numbers]
    while len(terms) > 1:
        rng.shuffle(terms)
        (small, right), (large, left) = sorted([terms.pop(), terms.pop()])
        results = {
            "+": large + small,
            "-": large - small,
            "*": large * small,
            "/": 0 if large % small else large // small,
        }
        sign = rng.choice([sign for sign, result in results.items() if result])
        terms.append((results[sign], f"({left} {sign} {right})"))
    return terms[0][0], terms[0][1][1:-1]


if __name__ == "__main__":
    stream = puzzles(SEED)
    for split, count in COUNTS.items():
        lines = [json.dumps(puzzle) + "\n" for puzzle in islice(stream, count)]
        Path(__file__).with_name(f"{split}.jsonl").write_text("".join(lines))
