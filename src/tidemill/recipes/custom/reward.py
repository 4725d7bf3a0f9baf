"""The reward of this task: give the order number, and nothing else."""


def score(response: str, answer: str) -> dict[str, float]:
    """Score one response. Name any column of the task file as an argument, and it arrives here.

    Return a number, or named parts: they are added up, and each gets a curve of its own in metrics.jsonl.
    Partial credit, as here, gives the model something to climb before it ever gets an answer wholly right.
    """
    found = answer in response
    return {
        "found": 0.5 * found,
        "brief": 0.5 * found * len(answer) / max(len(response.strip()), 1),
    }
