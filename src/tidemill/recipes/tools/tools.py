"""The model's tool. It sees the function's type hints and docstring."""

import random

CITIES = ["Berlin", "Boston", "Dublin", "Lima", "London", "Madrid", "Oslo", "Paris", "Rome", "Tokyo"]


def track(order: int) -> str:
    """Returns the city that an order is in."""
    return random.Random(order).choice(CITIES)  # stands in for a database
