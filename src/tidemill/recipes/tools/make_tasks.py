"""Writes 120 training tasks beside this file, and 32 held-out ones with other orders and phrasings."""

import json
from pathlib import Path

from tools import track  # type: ignore[import-not-found]

TRAIN = ["Where is order {}?", "I am still waiting for order {}.", "Has {} shipped?", "Find order {}, please."]
EVAL = ["Any news of order {}?", "My order {} is late.", "Which city has {} reached?", "Tell me about order {}."]

if __name__ == "__main__":
    for split, phrasings, orders in [("train", TRAIN, range(100, 700, 5)), ("eval", EVAL, range(701, 989, 9))]:
        rows = [{"prompt": phrasings[i % 4].format(order), "answer": track(order)} for i, order in enumerate(orders)]
        Path(__file__).with_name(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
