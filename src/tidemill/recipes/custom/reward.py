"""The reward of this task: give the order number, and nothing else."""


def score(response: str, answer: str) -> dict[str, float]:
    """Score one response. Name any column of the task file as an argument, and it arrives here.

    Return a number, or named parts: they are summed, and each is logged in metrics.jsonl.
    Partial credit, as here, gives a learning signal before any completion is entirely right.
    """
    found = answer in response
    return {
        "found": 0.5 * found,
        "brief": 0.5 * found * len(answer) / max(len(response.strip()), 1),
    }
