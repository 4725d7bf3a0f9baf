import asyncio
import itertools

import pytest
import torch
import zmq
from tensordict import NonTensorStack, TensorDict

from tidemill import store
from tidemill.store import wire

_steps = itertools.count()


@pytest.fixture(scope="module")
def server():
    with store.serve(units=2, capacity_bytes=2**20) as running:  # on a private Ray of its own
        yield running


@pytest.fixture
def client(server):
    with store.connect(server.address) as connected:
        yield connected


@pytest.fixture
def step():
    return next(_steps)


def test_rows_travel_from_producer_to_consumer_and_gain_fields(client, step):
    tokens = torch.nested.nested_tensor([torch.arange(2), torch.arange(2) + 5], layout=torch.jagged)
    rows = TensorDict({"tokens": tokens, "done": torch.tensor([True, False]), "text": NonTensorStack("a", "b")}, [2])
    client.put(rows, global_step=step)

    meta = client.get_meta(data_fields=["tokens", "done", "text"], batch_size=2, global_step=step, task_name="score")
    back = client.get_data(meta)
    assert back["tokens"].is_nested  # though the lengths happen to be equal
    assert [row.tolist() for row in back["tokens"].unbind()] == [[0, 1], [5, 6]]
    assert (back["done"].tolist(), list(back["text"])) == ([True, False], ["a", "b"])

    client.put(TensorDict({"score": torch.tensor([0.5, 1.5])}, [2]), metadata=meta)
    client.ack(meta)
    scored = client.get_meta(["score", "text"], 2, step, "train")
    assert client.get_data(scored)["score"].tolist() == [0.5, 1.5]


def test_rows_of_several_units_come_in_the_order_of_the_meta(client, step):
    parts = [client.put({"n": [n, n + 1], "bulk": torch.zeros(2, 1000)}, global_step=step) for n in (0, 2)]
    meta = store.BatchMeta.concat(parts).select([3, 0, 2, 1])
    assert set(meta.units) == {0, 1}
    client.put({"twice": [6, 0, 4, 2]}, metadata=meta)
    assert client.get_columns(meta.select(fields=["n", "twice"])) == {"n": [3, 0, 2, 1], "twice": [6, 0, 4, 2]}


async def test_a_waiting_consumer_holds_up_nobody_and_wakes_on_the_put(client, step):
    waiting = asyncio.create_task(client.get_meta_async(["n"], 50, step, "train"))
    await asyncio.gather(*(client.put_async({"n": [n]}, global_step=step) for n in range(49)))
    assert not waiting.done()
    await client.put_async({"n": [49]}, global_step=step)
    assert sorted((await client.get_data_async(await waiting))["n"]) == list(range(50))
    await client.ack_async(waiting.result())
    await client.clear_async(global_step=step)


def test_a_timeout_says_what_is_ready_and_what_is_lacking(client, step):
    client.put({"reward": [1, 2]}, global_step=step)
    with pytest.raises(TimeoutError, match=r'0 of 2 rows.*2 lack "rewards".*fields are "reward"'):
        client.get_meta(["rewards"], 2, step, "train", timeout=0.05)


def test_a_refused_put_leaves_nothing(client, step):
    meta = client.put({"n": torch.arange(4)}, global_step=step)
    with pytest.raises(store.StoreError, match="6 rows, but the metadata names 4"):
        client.put({"more": torch.arange(6)}, metadata=meta)
    with pytest.raises(store.StoreError, match='"n" holds dense int64'):
        client.put({"n": torch.tensor([0.5])}, global_step=step)
    with pytest.raises(store.StoreError, match="no room"):
        client.put({"big": torch.zeros(1, 2**20)}, global_step=step)
    with pytest.raises(TimeoutError, match=r'4 of 5 rows.*fields are "n"\.'):
        client.get_meta(["n"], 5, step, "train", timeout=0)


def test_cleared_rows_are_an_error_and_what_was_read_stays(client, step):
    meta = client.put({"n": torch.arange(3)}, global_step=step)
    first, second = client.get_data(meta), client.get_data(meta)
    second["n"].zero_()
    client.clear(meta)
    client.put({"n": torch.arange(3) + 7}, global_step=step)
    assert first["n"].tolist() == [0, 1, 2]
    with pytest.raises(store.StaleRowsError):
        client.get_data(meta)
    with pytest.raises(store.StaleRowsError):
        client.put({"more": [1, 2, 3]}, metadata=meta)


def test_a_wrong_token_is_refused_by_controller_and_units(server, client, step):
    meta = client.put({"n": [1]}, global_step=step)
    with store.connect(server.address.replace("://", "://x")) as stranger:
        with pytest.raises(store.StoreError, match="token"):
            stranger.clear(meta)
        with pytest.raises(store.StoreError, match="token"):
            stranger.get_data(meta)


def test_a_malformed_message_gets_an_error_and_the_store_lives_on(server, client, step):
    token, endpoints = wire.parse_address(server.address)
    write = wire.encode(wire.Write([0], {"n": wire.FieldType("values")}))
    messages = [[b""], [token], [token, b"1", b"\xc1"], [token, b"1", write], [token, b"1", write, b"\xff" * 8, b""]]
    for endpoint, message in itertools.product(endpoints, messages):
        with zmq.Context.instance().socket(zmq.DEALER) as socket:
            socket.connect(endpoint)
            socket.send_multipart(message)
            assert socket.poll(30_000)
            assert wire.decode_reply(socket.recv_multipart()[1]).error == "refused"
    assert client.get_columns(client.put({"n": [1]}, global_step=step)) == {"n": [1]}
