"""The reward of the final reply. Its parts are summed, so a wordy right answer earns partial credit."""


def score(response: str, answer: str) -> dict[str, float]:
    return {"correct": 0.5 * (answer in response), "concise": 0.5 * (response.strip() == answer)}
