"""The work of `step.py`'s cases, the same for every side."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tidemill.chat.options import ChatOptions
from tidemill.model.text import Tokenizer

GROUP_SIZE = 8
_WORDS = ["river", "mill", "stone", "boat", "rope", "wind", "salt", "grain", "wheel", "gate", "moon", "shore"]
_CONTINUOUS_BATCHING = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"num_blocks": 256, "block_size": 32, "max_batch_tokens": 512},
}

Chat = list[dict[str, str]]


@dataclass(frozen=True)
class Case:
    chats: list[Chat]
    max_new_tokens: int
    """In each turn."""
    peer_batch_size: int
    peer_settings: dict[str, Any] = field(default_factory=dict)
    """With the batch size, the fastest found for TRL: docs/performance.md lists what was tried."""
    is_endless: bool = False
    """Whether it runs on the model's copy that never ends an answer. Such cases are slow, and their counts exact."""
    tool_results: tuple[str, ...] = ()
    """One after each turn but the last."""
    dtype: str = "float32"

    @property
    def timed_steps(self) -> int:
        return 1 if self.is_endless else 2


def encode(tokenizer: Tokenizer, chat: Chat) -> list[int]:
    return tokenizer.chat.prompt(chat, ChatOptions()).tokens


def between_turns(tokenizer: Tokenizer, result: str) -> list[int]:
    """What the template puts between two replies: the end of one, the tool's result and the start of the next."""
    asked, reply = [{"role": "user", "content": "Well?"}], "Yes"
    whole = encode(tokenizer, [*asked, {"role": "assistant", "content": reply}, {"role": "user", "content": result}])
    return whole[len(encode(tokenizer, asked)) + len(tokenizer.encode_text(reply)) :]


def token_counts(tokenizer: Tokenizer, case: Case) -> dict[str, int]:
    """A step's totals, if no answer ends early. What lies between turns counts as prompt, and carries no loss."""
    between = sum(len(between_turns(tokenizer, result)) for result in case.tool_results)
    return {
        "prompt_tokens": GROUP_SIZE * sum(len(encode(tokenizer, chat)) + between for chat in case.chats),
        "response_tokens": GROUP_SIZE * len(case.chats) * (1 + len(case.tool_results)) * case.max_new_tokens,
    }


def short_case(tokenizer: Tokenizer) -> Case:
    """The quickstart's shape: about 106 prompt tokens, of which 94 are common."""
    system = "Reply with exactly one call of a tool: weather, hotel or flight, and then a city name."
    shared = [{"role": "system", "content": system}]
    examples = {"Is it foggy in Paris?": "weather(Paris)", "A hotel in London.": "hotel(London)"}
    for request, call in (examples | {"A flight to Milan.": "flight(Milan)"}).items():
        shared += [{"role": "user", "content": request}, {"role": "assistant", "content": call}]
    requests = [
        "I need a room in Rome.",
        "Will it snow in Vienna?",
        "Fly me to Denver.",
        "Where can I sleep in Tokyo?",
    ]
    return Case([[*shared, {"role": "user", "content": each}] for each in requests], 10, 16, _CONTINUOUS_BATCHING)


def long_case(tokenizer: Tokenizer) -> Case:
    """256 prompt tokens, with nothing in common but the chat template's first three."""
    chats = []
    for number in range(2):
        choose, text = random.Random(number).choice, _WORDS[number]
        ask = {"role": "user", "content": "Write a long story with these words."}
        while len(encode(tokenizer, chat := [{"role": "system", "content": text}, ask])) < 256:
            text += f" {choose(_WORDS)}"
        chats.append(chat)
    return Case(chats, 32, 4, _CONTINUOUS_BATCHING)


def reasoning_case(tokenizer: Tokenizer) -> Case:
    """Prompts of about 44 tokens, and answers of exactly 256."""
    questions = [
        "Explain step by step why the sum of two odd numbers is even.",
        "Work out step by step how many minutes there are in a week.",
    ]
    return Case(_asking(questions), 256, 4, is_endless=True)


def agent_case(tokenizer: Tokenizer) -> Case:
    """Six turns of exactly 24 tokens. Between two turns lie 64: a tool's result, with the template's own tokens."""
    results = []
    for number in range(5):
        choose, text = random.Random(number).choice, "Found:"
        while len(between_turns(tokenizer, text)) < 64:
            text += f" {choose(_WORDS)}"
        results.append(text)
    tasks = [
        "Search the archive to find out who built the mill by the river.",
        "Look through the records for the year in which the gate was closed.",
    ]
    return Case(_asking(tasks), 24, 2, is_endless=True, tool_results=tuple(results))


def bf16_case(tokenizer: Tokenizer) -> Case:
    return replace(reasoning_case(tokenizer), dtype="bfloat16")


def _asking(questions: list[str]) -> list[Chat]:
    return [[{"role": "user", "content": question}] for question in questions]


CASES: dict[str, Callable[[Tokenizer], Case]] = {
    "short": short_case,
    "long": long_case,
    "reasoning": reasoning_case,
    "agent": agent_case,
    "bf16": bf16_case,
}
