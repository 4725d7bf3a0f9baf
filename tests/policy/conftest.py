import pytest

from tests.policy import plain


@pytest.fixture(scope="module")
def unchanged(model_folder):
    """A policy whose weights no test changes, and that none leaves a gradient in. Its micro-batches are small."""
    return plain.policy(model_folder, train={"micro_batch_tokens": 40})


@pytest.fixture(scope="module")
def start(model_folder):
    """The same model, as transformers loads it."""
    return plain.module(model_folder)
