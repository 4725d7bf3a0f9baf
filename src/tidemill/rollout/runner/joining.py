"""Turns that extend one another become one sequence, so that a run costs its tokens, and not their square.

Each turn stays a row. The last of a sequence has all its tokens, with only the sampled ones in the mask, and the others
have none. A turn that continues another keeps just the new part of its prompt.
"""

from collections.abc import Sequence
from typing import Any

Row = dict[str, Any]

# The fields with an entry for each token, and what each has between turns.
_GAP = {"logprobs": 0.0, "versions": -1, "action_mask": False, "turns": -1}


def join(rows: Sequence[Row]) -> None:
    """Changes the rows."""
    by_run: dict[int, list[list[Row]]] = {}
    for row in sorted(rows, key=lambda row: row["turn"]):
        chains = by_run.setdefault(row["run"], [])
        if (chain := next((each for each in reversed(chains) if _extends(row, each[-1])), None)) is None:
            chains.append([row])
        else:
            chain.append(row)
    for chains in by_run.values():
        for chain in chains:
            if len(chain) > 1:
                _merge(chain)


def _extends(row: Row, earlier: Row) -> bool:
    length = len(earlier["tokens"])
    fits = length <= row["prompt_tokens"] and row["temperature"] == earlier["temperature"]
    return fits and row["tokens"][:length].equal(earlier["tokens"])


def _merge(chain: list[Row]) -> None:
    start, tokens = chain[0]["prompt_tokens"], chain[-1]["tokens"]
    whole = {name: chain[0][name].new_full([len(tokens) - start], gap) for name, gap in _GAP.items()}
    length, text = 0, ""
    for row in chain:
        first, last, read = row["prompt_tokens"], len(row["tokens"]), row["prompt"] + row["response"]
        for name in _GAP:
            whole[name][first - start : last - start], row[name] = row[name], row[name].new_empty(0)
        row |= {"tokens": tokens.new_empty(0), "prompt_tokens": first - length, "continues": length > 0}
        row["prompt"], length, text = row["prompt"].removeprefix(text), last, read
    chain[-1] |= whole | {"tokens": tokens}
