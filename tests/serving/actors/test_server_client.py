"""The client of vLLM and SGLang, against a stand-in that makes faults on demand."""

import asyncio
import sys
import threading
from contextlib import asynccontextmanager

import pytest
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.servers.exactness import PROMPT, assert_exact, update
from tests.serving.fake_server import Fake, Refused, serving
from tests.waiting import until_async
from tidemill import TidemillError
from tidemill.engine.servers import BACKENDS
from tidemill.model.text import Tokenizer
from tidemill.serving.actors.server_client import ServerClient
from tidemill.serving.probe import Probe
from tidemill.serving.retries import ServerUnavailable


@pytest.fixture
def fake(model_folder):
    return Fake(model_folder)


@pytest.fixture(scope="module")
def other_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("other"), initializer_range=0.1)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("tidemill.serving.retries._FIRST_WAIT_S", 0.001)


@asynccontextmanager
async def client_of(fake, folder, context=None):
    with serving(fake) as url:
        client = ServerClient("sglang", f"{url}/v1/", None, Tokenizer(folder, context))
        await client.connect()
        await update(client, folder, 0)
        yield client
        await client.close()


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


async def test_an_answer_that_is_interrupted_too_late_to_be_a_prompt_goes_on_from_where_it_can(fake, model_folder):
    fake.context = 20
    async with client_of(fake, model_folder, context=20) as client:
        fake.stalls_at, client._vocabulary.end_ids = 13, frozenset()
        answering = asyncio.create_task(client.complete(request := tiny.request(PROMPT, max_new_tokens=100)))
        await until_async(lambda: fake.stalled)
        await update(client, model_folder, 1)
        await answering
    assert (fake.budgets, request.versions, request.finish_reason) == ([16, 6], [0] * 10 + [1] * 6, "length")
    assert_exact(request, [model_folder] * 2)


async def test_aborted_replies_are_waited_for_as_long_as_they_keep_coming(fake, model_folder, monkeypatch):
    """Each comes only once the client has begun a new wait, so one wait for them all would lose all but the first."""
    turns, answer, wait = threading.Semaphore(0), fake.answer, asyncio.wait

    def answer_in_turn(path, body, *more):
        reply = answer(path, body, *more)
        if reply.get("meta_info", {}).get("finish_reason") == {"type": "abort"}:
            turns.acquire()
        return reply

    def wait_and_release(tasks, **options):
        if sys._getframe(1).f_code.co_name == "_drain":
            turns.release()
        return wait(tasks, **options)

    async with client_of(fake, model_folder) as client:
        fake.stalls_at, fake.answer, requests = 5, answer_in_turn, [tiny.request(PROMPT, seed=n) for n in range(3)]
        answering = asyncio.gather(*map(client.complete, requests))
        await until_async(lambda: fake.stalled == 3)
        monkeypatch.setattr(asyncio, "wait", wait_and_release)
        await update(client, model_folder, 1)
        await answering
    assert [request.versions for request in requests] == [[0] * 5 + [1] * 3] * 3


async def test_requests_that_race_with_updates_all_finish_with_the_right_versions(
    fake, model_folder, other_folder, monkeypatch
):
    monkeypatch.setattr(BACKENDS["sglang"], "aborted_s", 0.2)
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


async def test_cancelling_hangs_up(fake, model_folder):
    async with client_of(fake, model_folder) as client:
        fake.stalls_at = 1
        answering = asyncio.create_task(client.complete(tiny.request(PROMPT)))
        await until_async(lambda: fake.stalled)
        answering.cancel()
        await until_async(lambda: not fake.running)
        assert fake.budgets == [8]


async def test_a_server_that_wont_do_says_why(fake, model_folder):
    async with client_of(fake, model_folder) as client:
        fake.answer = lambda *_: {"choices": "none"}
        with pytest.raises(TidemillError, match="in another form"):
            await client.complete(tiny.request(PROMPT))
        fake.answer = lambda *_: {"success": False}
        with pytest.raises(TidemillError, match="has refused"):
            await update(client, model_folder, 1)
    with serving(fake) as url:
        client = ServerClient("sglang", url, None, None)
    with pytest.raises(ServerUnavailable):
        await client.check()


async def test_a_server_is_gone_only_once_it_has_missed_five_checks_in_a_row(fake, model_folder):
    def answer(*arguments):
        if next(misses, None) is not None:
            raise Refused(503, "Busy")
        return working(*arguments)

    async with client_of(fake, model_folder) as client:
        working, fake.answer = fake.answer, answer
        for _ in range(2):
            misses = iter(range(4))
            await client.check()
        misses = iter(range(5))
        with pytest.raises(ServerUnavailable):
            await client.check()


async def test_a_server_that_has_frozen_misses_its_checks(fake, model_folder, monkeypatch):
    async with client_of(fake, model_folder) as client:
        monkeypatch.setattr("tidemill.serving.actors.server_client._PATIENCE_S", 0.01)
        thawed = threading.Event()
        fake.answer = lambda *_: thawed.wait()
        with pytest.raises(ServerUnavailable, match="Timeout"):
            await client.check()
        thawed.set()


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
