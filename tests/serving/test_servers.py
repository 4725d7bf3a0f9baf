"""The client of vLLM and SGLang, against stand-ins, and against a real server if one is named."""

import asyncio
import os
from contextlib import asynccontextmanager
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.serving.fake_server import KINDS, Refused, serving
from tests.waiting import until_async
from tidemill import TidemillError
from tidemill.model.source import find_model
from tidemill.model.text import Tokenizer
from tidemill.serving.actors.server_client import ServerClient
from tidemill.serving.probe import Probe
from tidemill.serving.retries import ServerUnavailable

PROMPT = [1, 40, 41, 42]


@pytest.fixture(params=KINDS)
def fake(request, model_folder):
    made = KINDS[request.param](model_folder, "key", "key")
    made.kind = request.param
    return made


@pytest.fixture(scope="module")
def other_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("other"), initializer_range=0.1)


@asynccontextmanager
async def client_of(fake, folder, key="key", context=None):
    with serving(fake) as url:
        client = ServerClient(fake.kind, f"{url}/v1/", key, Tokenizer(folder, context))
        await client.connect()
        await update(client, folder, 0)
        yield client
        await client.close()


async def update(client, folder, version):
    probe = await client.load(folder, version, PROMPT, is_adapter=False)
    client.open()
    return probe


@cache
def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_exact(request, folders, tolerance=1e-4):
    """Each token has the log-probability that the weights of its version give it."""
    models = map(plain_model, folders)
    plain = [tiny.plain_logprobs(model, request.tokens, request.sampling.temperature) for model in models]
    expected = [plain[version][request.prompt_length - 1 + place] for place, version in enumerate(request.versions)]
    assert (torch.tensor(request.logprobs) - torch.stack(expected)).abs().mean() < tolerance


async def test_an_answer_that_is_interrupted_at_60_of_100_goes_on_for_40(fake, model_folder, other_folder):
    async with client_of(fake, model_folder) as client:
        fake.stalls_at, request = 60, tiny.request(PROMPT, max_new_tokens=100, temperature=0.6)
        answering = asyncio.create_task(client.complete(request))
        await until_async(lambda: fake.stalled)
        probe = await update(client, other_folder, 1)
        await answering
    assert (fake.budgets, request.versions, request.finish_reason) == ([100, 40], [0] * 60 + [1] * 40, "length")
    assert_exact(request, [model_folder, other_folder])
    expected = tiny.plain_logprobs(AutoModelForCausalLM.from_pretrained(other_folder), PROMPT)
    assert probe == pytest.approx(expected.tolist(), abs=1e-5)


async def test_tokens_that_an_abort_returns_without_log_probabilities_are_sampled_again(fake, model_folder):
    async with client_of(fake, model_folder) as client:
        fake.stalls_at, fake.aborts_without_logprobs = 3, True
        answering = asyncio.create_task(client.complete(request := tiny.request(PROMPT)))
        await until_async(lambda: fake.stalled)
        fake.stalls_at = None
        await update(client, model_folder, 1)
        await answering
    assert (fake.budgets, request.versions) == ([8, 8], [1] * 8)


async def test_requests_that_race_with_updates_all_finish_with_the_right_versions(
    fake, model_folder, other_folder, monkeypatch
):
    monkeypatch.setattr("tidemill.serving.actors.server_client._ABORTED_S", 0.2)
    folders, requests = [model_folder, other_folder] * 3, [tiny.request(PROMPT, seed=n) for n in range(15)]
    async with client_of(fake, model_folder) as client:
        answering = []
        for version in range(1, 6):
            answering += [asyncio.create_task(client.complete(each)) for each in requests[version - 1 :: 5]]
            await asyncio.sleep(0)
            await update(client, folders[version], version)
        await asyncio.gather(*answering)
    for request in requests:
        assert_exact(request, folders)


async def test_a_stop_string_ends_the_answer_though_an_update_splits_it(fake, model_folder):
    async with client_of(fake, model_folder) as client:
        await client.complete(whole := tiny.request(PROMPT, temperature=0, max_new_tokens=30))
        text = [client._vocabulary.decode([token]) for token in whole.completion]
        at = next(place for place in range(1, 30) if (text[place - 1] + text[place]).isascii())
        fake.stalls_at, stop = at, ("w", "x", "y", "z", text[at - 1] + text[at])
        request = tiny.request(
            PROMPT, temperature=0, max_new_tokens=30, stop=[2 * each for each in stop[:4]] + [stop[4]]
        )
        answering = asyncio.create_task(client.complete(request))
        await until_async(lambda: fake.stalled)
        fake.stalls_at = None
        await update(client, model_folder, 1)
        await answering
    assert (request.completion, request.finish_reason) == (whole.completion[: at + 1], "stop")


async def test_cancelling_hangs_up_and_an_answer_ends_with_the_context(fake, model_folder):
    async with client_of(fake, model_folder, context=10) as client:
        fake.stalls_at = 1
        answering = asyncio.create_task(client.complete(tiny.request(PROMPT)))
        await until_async(lambda: fake.stalled)
        answering.cancel()
        await until_async(lambda: not fake.running)
        fake.stalls_at = None
        await client.complete(request := tiny.request(PROMPT, max_new_tokens=500))
        assert (len(request.tokens), request.finish_reason) == (10, "length")
        assert (await client.score(request.tokens))[3:] == pytest.approx(request.logprobs, abs=1e-5)


async def test_a_server_that_wont_do_says_why(fake, model_folder):
    with pytest.raises(TidemillError, match=r"401.*TIDEMILL_SERVER_KEY"):
        async with client_of(fake, model_folder, key="wrong"):
            pass
    async with client_of(fake, model_folder) as client:
        fake.route = lambda *_: {"choices": "none"}
        with pytest.raises(TidemillError, match="in another form"):
            await client.complete(tiny.request(PROMPT))
        fake.route = lambda *_: {"success": False}
        with pytest.raises(TidemillError, match="has refused"):
            await update(client, model_folder, 1)
    fake.context = 64
    with pytest.raises(TidemillError, match=r"context of 64 tokens\. Set model\.context_length"):
        async with client_of(fake, model_folder):
            pass
    with serving(fake) as url:
        client = ServerClient(fake.kind, url, "key", None)
    with pytest.raises(ServerUnavailable):
        await client.check()


async def test_a_server_error_is_a_death_only_if_the_server_is_down(fake, model_folder):
    def failing(status, health, times=99):
        left = iter(range(times))

        def answer(path, *more):
            if path == "/health" or (path != "/v1/models" and next(left, None) is not None):
                raise Refused(health if path == "/health" else status, "Oops")
            return working(path, *more)

        fake.answer = answer

    working = fake.answer
    async with client_of(fake, model_folder) as client:
        failing(502, 200, times=1)
        await client.complete(request := tiny.request(PROMPT))
        assert request.finish_reason
        for status, health, is_gone in [(503, 200, True), (500, 503, True), (500, 200, False)]:
            failing(status, health)
            with pytest.raises(TidemillError) as raised:
                await client.complete(tiny.request(PROMPT))
            assert isinstance(raised.value, ServerUnavailable) == is_gone


def test_the_probe_notices_other_weights_and_ones_that_never_move():
    assert "by 0.5 a token" in Probe().fault([-1.0, -2.0], [-1.0, -3.0], "bfloat16")
    assert Probe().fault([float("nan")], [-1.0], "float32")
    stale, following, idle = Probe(), Probe(), Probe()
    trainer = [-1 - 0.01 * step for step in range(4)]
    assert [bool(stale.fault([-1.02], [each], "bfloat16")) for each in trainer] == [False, False, False, True]
    assert not any(following.fault([each + 0.05], [each], "bfloat16") for each in trainer)
    assert not any(idle.fault([-1.02], [-1.0], "bfloat16") for _ in trainer)


@pytest.mark.server
async def test_a_real_server_samples_exactly_and_takes_new_weights(tmp_path):
    """It changes the server's weights, and then puts them back. See docs/how-to/use-vllm-or-sglang.md."""
    kind, url, name = (os.environ.get(f"TIDEMILL_TEST_{each}") for each in ("KIND", "URL", "MODEL"))
    if not (kind and url and name):
        pytest.skip("needs TIDEMILL_TEST_KIND, TIDEMILL_TEST_URL and TIDEMILL_TEST_MODEL")
    folder = find_model(name, weights=True)
    changed, tokenizer = AutoModelForCausalLM.from_pretrained(folder), Tokenizer(folder, 128)
    with torch.no_grad():
        changed.get_output_embeddings().weight.mul_(0.5)
    changed.save_pretrained(tmp_path)
    tokenizer.save(tmp_path)
    prompt, client = (
        tokenizer.encode_text("One, two,"),
        ServerClient(kind, url, os.getenv("TIDEMILL_SERVER_KEY"), tokenizer),
    )
    await client.connect()
    requests = [tiny.request(prompt, max_new_tokens=100, temperature=0.8, seed=seed) for seed in range(16)]
    try:
        await update(client, folder, 0)
        answering = [asyncio.create_task(client.complete(each)) for each in requests[:8]]
        await asyncio.wait(answering, return_when=asyncio.FIRST_COMPLETED)
        await update(client, tmp_path, 1)
        await asyncio.gather(*answering, *map(client.complete, requests[8:]))
    finally:
        await update(client, folder, 2)
    assert {version for request in requests for version in request.versions} == {0, 1}
    for request in requests:
        assert_exact(request, [folder, tmp_path], tolerance=0.1)
