"""Text far beyond the context is refused after little work, and no text that fits is refused."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

from tests import tiny
from tests.chat import families
from tests.workflows.local import Direct, Parrot, outcome, play
from tidemill import ModelWrapper
from tidemill.chat import context, excerpts
from tidemill.chat.codec import ChatCodec
from tidemill.chat.context import ContextExceeded, ContextGuard
from tidemill.chat.messages import ToolCall, assistant_message
from tidemill.chat.options import ChatOptions
from tidemill.core.errors import InputError, TaskDropped
from tidemill.workflows.tools.toolbox import Toolbox

HUGE = "some log line 42\n" * 500_000
ASKED = {"role": "user", "content": "Go."}
LONG_TOKEN = "<" + "=" * 40 + ">"


@pytest.fixture
def small(monkeypatch):
    """Chunks and excerpts of a few characters."""
    monkeypatch.setattr(context, "_CHUNK", 16)
    monkeypatch.setattr(context, "_MARGIN", 2)
    monkeypatch.setattr(excerpts, "_FIRST_CHARACTERS", 64)
    monkeypatch.setattr(excerpts, "_CHARACTERS_PER_MESSAGE", 16)


def test_no_text_that_fits_is_refused_whatever_the_tokenizer_joins_or_drops(small):
    words = tiny.tokenizer()
    words.backend_tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Replace("\0", "")])
    words.add_tokens([LONG_TOKEN, AddedToken("<r>", rstrip=True), AddedToken("<l>", lstrip=True)])
    pieces = st.sampled_from([LONG_TOKEN, "<r>", "<l>", " ", "\n", "\0", "hello", "e\u0301", "x"])

    @settings(max_examples=50)
    @given(st.lists(st.tuples(pieces, st.sampled_from([1, 3, 700])), min_size=1, max_size=4))
    def check(runs):
        text = "".join(piece * count for piece, count in runs)
        ContextGuard(words, max(1, len(words.encode(text)))).check(text)

    check()
    for text in (LONG_TOKEN * 100, "<r>" + " " * 9000, "\n" * 9000 + "<l>", "\0" * 9000):
        ContextGuard(words, 100).check(text)
    for text in (LONG_TOKEN * 400, "<l>" + " " * 9000, "\0" * 9000 + "x" * 2000):
        with pytest.raises(ContextExceeded):
            ContextGuard(words, 100).check(text)


@pytest.mark.parametrize("name", families.QUICK)
def test_on_a_real_template_an_excerpt_is_never_longer_than_the_prompt_and_shows_a_long_result(small, name):
    codec, thought = families.codec(name), "Hm. " * 300
    renderer = codec.renderer(ChatOptions(tools=Toolbox([families.tide]).schemas))
    call = assistant_message("", thought, [ToolCall("tide", families.ARGUMENTS)])
    result, answer = {"role": "tool", "content": "06:10"}, assistant_message("Early.", thought)
    chat = [ASKED, *[call, result, answer, ASKED] * 2, call, result | {"content": "~" * 300}]
    parts = [renderer.prompt(each).text for each in excerpts.excerpts(chat)]
    assert "~" * 64 in parts[0] and max(map(len, parts)) <= len(renderer.prompt(chat).text)
    assert not any("Hm." in each for each in parts)


def test_reasoning_that_the_template_drops_may_have_any_length():
    codec = ChatCodec(families.tokenizer("qwen3"), [], context_length=200)
    chat = [ASKED, {"role": "assistant", "content": f"<think>\n{HUGE[: 2**20]}\n</think>\n\nYes."}, ASKED]
    for excerpt in excerpts.excerpts(chat):
        codec.check_excerpt(excerpt, ChatOptions())
    assert "log" not in codec.prompt(chat, ChatOptions()).text


class Watched(Direct):
    def __init__(self, model):
        super().__init__(model)
        self.sent = 0

    async def get_async(self, method, calls, prefix=b""):
        self.sent += len(repr(calls))
        return await super().get_async(method, calls, prefix)


@pytest.fixture
def model(model_folder, monkeypatch):
    """It may be given no more than one chunk to tokenise at a time."""
    words = (model := Parrot(model_folder, "Yes."))._tokenizer._tokenizer

    def encode(text, encode=words.encode, **options):
        assert len(text) <= context._CHUNK
        return encode(text, **options)

    monkeypatch.setattr(words, "encode", encode)
    return model


@pytest.mark.parametrize(
    "ask",
    [
        lambda model: model.chat_async([ASKED | {"content": HUGE}]),
        lambda model: model.chat_async([{"role": "system", "content": [{"type": "text", "text": HUGE}]}, ASKED]),
        lambda model: model.chat_async([ASKED, *[{"role": "system", "content": "."}] * 100_000]),
        lambda model: model.generate_async(["Short.", HUGE]),
        lambda model: model._demonstration([ASKED | {"content": HUGE}], {"role": "assistant", "content": "Yes."}),
    ],
    ids=["chat", "parts", "many messages", "generate", "demonstration"],
)
async def test_a_huge_prompt_is_dropped_though_the_model_gets_only_a_little_of_it(model, ask):
    with pytest.raises(TaskDropped, match="far more tokens than the context of 128"):
        await ask(ModelWrapper(requests := Watched(model)))
    assert requests.sent < 2**20


async def test_the_model_itself_refuses_what_no_excerpt_has_shown(model):
    with pytest.raises(TaskDropped):
        await model.chat([ASKED, {"role": "assistant", "content": HUGE[: 2**19]}, ASKED])
    with pytest.raises(TaskDropped):
        await model.demonstration([ASKED], {"role": "assistant", "content": f"Yes.</s>{HUGE[: 2**19]}"})


async def test_too_many_tokens_to_score_are_not_sent(model):
    with pytest.raises(InputError, match="logprobs takes from 2 to 128 tokens, not 10000000"):
        await ModelWrapper(requests := Watched(model)).logprobs_async(range(10**7))
    assert requests.sent < 100


async def test_a_model_that_cannot_tell_gets_the_whole_prompt():
    class Own:
        async def generate(self, prompt):
            received.append(prompt)
            return []

    received = []
    await ModelWrapper(Direct(Own())).generate_async(HUGE)
    assert received == [HUGE]


@pytest.mark.parametrize("is_done", [False, True])
@pytest.mark.parametrize("observation", [HUGE, [ASKED | {"content": HUGE[:5000]}] * 5000], ids=["text", "messages"])
async def test_a_huge_observation_ends_its_episode_and_only_its_start_is_kept(model, observation, is_done):
    class Logs:
        def reset(self, row):
            return "Go."

        def step(self, action):
            return observation, 0.5, is_done

    turns = await play(model, environment=Logs)
    assert outcome(turns) == (1, 0.5, "done" if is_done else "context")
    kept = [each["content"] for each in turns[0].info["final_observation"]]
    assert sum(map(len, kept)) == 1_000_000 and all(map(HUGE.startswith, kept))
