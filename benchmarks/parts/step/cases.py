"""The prompts of `step.py`, the same for every side."""

import random
from dataclasses import dataclass

from tidemill.chat.options import ChatOptions
from tidemill.model.text import Tokenizer

GROUP_SIZE = 8

Chat = list[dict[str, str]]


@dataclass(frozen=True)
class Case:
    chats: list[Chat]
    max_new_tokens: int
    peer_batch_size: int


def encode(tokenizer: Tokenizer, chat: Chat) -> list[int]:
    return tokenizer.chat.prompt(chat, ChatOptions()).tokens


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
    return Case([[*shared, {"role": "user", "content": each}] for each in requests], 10, peer_batch_size=16)


def long_case(tokenizer: Tokenizer) -> Case:
    """256 prompt tokens, with nothing in common but the chat template's first three."""
    words = ["river", "mill", "stone", "boat", "rope", "wind", "salt", "grain", "wheel", "gate", "moon", "shore"]
    chats = []
    for number in range(2):
        choose, text = random.Random(number).choice, words[number]
        ask = {"role": "user", "content": "Write a long story with these words."}
        while len(encode(tokenizer, chat := [{"role": "system", "content": text}, ask])) < 256:
            text += f" {choose(words)}"
        chats.append(chat)
    return Case(chats, 32, peer_batch_size=4)


CASES = {"short": short_case, "long": long_case}
