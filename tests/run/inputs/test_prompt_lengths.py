import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import project, tiny
from tidemill import TidemillError
from tidemill.chat.options import ChatOptions
from tidemill.data.config import DataConfig
from tidemill.data.task_file import read_tasks
from tidemill.model.text import Tokenizer
from tidemill.run.inputs import prompt_lengths

TEXTS = st.builds(str.__mul__, st.sampled_from(["x", "hello", "é", "𝄞"]), st.integers(1, 30))
CHATS = st.builds(
    lambda first, last: [{"role": "system", "content": first}, {"role": "user", "content": last}], TEXTS, TEXTS
)


def long_prompts(folder, tokenizer, prompts, limit):
    """And how many prompts the tokenizer was asked about in each call."""

    async def measure(chats, limit):
        calls.append(len(chats))
        return prompt_lengths.measure(tokenizer, chats, limit)

    project.write_lines(folder / "tasks.jsonl", [{"prompt": prompt} for prompt in prompts])
    file, calls = read_tasks(folder / "tasks.jsonl", DataConfig()), []
    return asyncio.run(prompt_lengths._long_prompts(file, lambda row: {}, measure, limit)), calls


@pytest.fixture(scope="module")
def tokenizer(model_folder):
    return Tokenizer(model_folder)


@settings(max_examples=60)
@given(st.lists(TEXTS | CHATS, min_size=1, max_size=12), st.integers(10, 120), st.sampled_from([1, 100, 2**20]))
def test_the_short_cuts_find_what_tokenising_every_prompt_does(tmp_path_factory, tokenizer, prompts, limit, batch):
    chats = [[{"role": "user", "content": each}] if isinstance(each, str) else each for each in prompts]
    lengths = [len(tokenizer.chat.prompt(chat, ChatOptions()).tokens) for chat in chats]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prompt_lengths, "_BATCH_BYTES", batch)
        found, _ = long_prompts(tmp_path_factory.getbasetemp(), tokenizer, prompts, limit)
    assert found == {row: length for row, length in enumerate(lengths) if length > limit}


def test_only_prompts_that_may_be_too_long_go_to_the_tokenizer_and_they_go_together(tmp_path, tokenizer):
    found, calls = long_prompts(tmp_path, tokenizer, ["short", "x" * 200] * 500, 100)
    assert (len(found), calls) == (500, [1, 500])


def test_a_prompt_that_the_template_refuses_is_named_by_its_line(tmp_path):
    template = "{% if 'x' in messages[0].content %}{{ raise_exception('No x.') }}{% endif %}" + tiny.CHAT_TEMPLATE
    tokenizer = Tokenizer(tiny.save(tmp_path, chat_template=template))
    with pytest.raises(TidemillError, match=r"line 3: the model's chat template refuses this prompt: No x\."):
        long_prompts(tmp_path, tokenizer, ["a", "y" * 200, "x" * 200], 100)
