import pickle
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
import torch
import zmq
from hypothesis import given
from tensordict import NonTensorStack, TensorDict

from tests.store.tensordicts import assert_same, tensordicts
from tidemill import store
from tidemill.store.transferqueue import (
    BatchMeta,
    FieldMeta,
    SampleMeta,
    TransferQueueClient,
    ZMQMessage,
    ZMQRequestType,
    ZMQServerInfo,
)

ROWS = TensorDict(
    {
        "tokens": torch.nested.nested_tensor([torch.arange(n) for n in (3, 1, 2)]),
        "reward": torch.tensor([0.5, 1.0, 0.0]),
        "text": NonTensorStack("a", "b", "c"),
    },
    [3],
)


def samples(fields, count):
    """On two units in turn, and none marked as ready."""
    metas = {name: FieldMeta(name=name, dtype=None, shape=None, production_status=0) for name in fields}
    return BatchMeta(samples=[SampleMeta(0, row, f"unit{row % 2}", 10 + row // 2, metas) for row in range(count)])


def controller(request):
    if request.request_type == ZMQRequestType.GET_META:
        return {"metadata": samples(request.body["data_fields"], request.body["batch_size"])}
    return {"metadata": samples([], 3)} if request.request_type == ZMQRequestType.GET_CLEAR_META else {"message": "ok"}


def unit(cells):
    def answer(request):
        places = request.body["local_indexes"]
        if request.request_type == ZMQRequestType.GET_DATA:
            columns = {name: [cells[place][name] for place in places] for name in request.body["fields"]}
            kinds = {"tokens": torch.nested.nested_tensor, "reward": torch.stack, "text": NonTensorStack.from_list}
            return {"data": TensorDict({name: kinds[name](rows) for name, rows in columns.items()})}
        for row, place in enumerate(places):
            if request.request_type == ZMQRequestType.CLEAR_DATA:
                del cells[place]
            else:
                cells[place] = {name: request.body["field_data"][name][row] for name in list(ROWS.keys())}
        return {"message": "ok"}

    return answer


@contextmanager
def own_server(name, port_name, answer):
    socket, stopping = zmq.Context.instance().socket(zmq.ROUTER), threading.Event()
    port = socket.bind_to_random_port("tcp://127.0.0.1")

    def serve():
        while not stopping.is_set():
            if socket.poll(20):
                peer, frame = socket.recv_multipart()
                request = ZMQMessage.deserialize(frame)
                if (body := answer(request)) is not None:
                    kind = ZMQRequestType[f"{request.request_type.name}_RESPONSE"]
                    socket.send_multipart([peer, ZMQMessage.create(kind, name, body, request.sender_id).serialize()])

    (thread := threading.Thread(target=serve)).start()
    try:
        yield {name: ZMQServerInfo.create(role="any", id=name, ip="127.0.0.1", ports={port_name: port})}
    finally:
        stopping.set()
        thread.join()
        socket.close(0)


def test_a_program_with_its_own_servers_puts_gets_and_clears():
    cells = [{}, {}]
    with (
        own_server("controller", "request_handle_socket", controller) as controllers,
        own_server("unit0", "put_get_socket", unit(cells[0])) as first,
        own_server("unit1", "put_get_socket", unit(cells[1])) as second,
    ):
        client = TransferQueueClient("me", controllers, first | second)
        assert (client.client_id, client._controllers, list(client._storages)) == (
            "me",
            controllers,
            ["unit0", "unit1"],
        )
        with pytest.raises(AssertionError):
            client.put(ROWS)
        client.put(ROWS, global_step=0)
        assert [list(each) for each in cells] == [[10, 11], [10]]

        meta = client.get_meta(data_fields=["tokens", "reward", "text"], batch_size=3, global_step=0)
        assert (meta.size, meta.global_indexes, meta.fields) == (3, [0, 1, 2], ["tokens", "reward", "text"])
        assert {name: group.local_indexes for name, group in meta.storage_meta_groups.items()} == {
            "unit0": [10, 11],
            "unit1": [10],
        }
        assert_same(client.get_data(meta), ROWS)
        client.clear(global_step=0)
        assert cells == [{}, {}]


def test_a_server_that_does_not_answer_is_a_typed_error():
    with (
        own_server("controller", "request_handle_socket", lambda _: None) as controllers,
        pytest.raises(store.UnavailableError, match='"controller" did not answer GET_META'),
    ):
        TransferQueueClient("me", controllers, {}, timeout=0.1).get_meta(["a"], 1, 0)


def test_on_the_real_store_rows_are_acknowledged_once_read(server, client, step):
    infos = pickle.loads(pickle.dumps((server.controller_infos, server.storage_infos)))
    assert server.address not in repr(infos)
    theirs = TransferQueueClient("me", *infos)
    theirs.put(ROWS, global_step=step)
    meta = theirs.get_meta(list(ROWS.keys()), 3, step)
    assert client.stats().leased_rows == 3 and set(meta.storage_meta_groups) <= set(server.storage_infos)
    for _ in range(2):
        assert_same(theirs.get_data(meta), ROWS)
    assert client.stats().leased_rows == 0

    theirs.put(TensorDict({"score": torch.ones(3)}, [3]), metadata=meta)
    assert theirs.get_meta(["score"], 3, step, task_name="train").global_indexes == meta.global_indexes
    theirs.clear(step)
    assert client.stats().rows == 0


@pytest.mark.slow
def test_a_program_exits_without_closing_its_client(server, step):
    program = f"""
import asyncio, pickle, sys
from tidemill.store import connect
from tidemill.store import transferqueue
client = transferqueue.TransferQueueClient("me", *pickle.load(sys.stdin.buffer))
client.put({{"n": [1]}}, global_step={step})
asyncio.run((native := connect({server.address!r})).stats_async())
"""
    infos = pickle.dumps((server.controller_infos, server.storage_infos))
    finished = subprocess.run([sys.executable, "-c", program], input=infos, capture_output=True, timeout=120)
    assert (finished.returncode, finished.stderr) == (0, b"")


def there_and_back(body):
    message = ZMQMessage.deserialize(ZMQMessage.create(ZMQRequestType.GET_DATA, "a", body, "b").serialize())
    assert (message.request_type, message.sender_id, message.receiver_id) == (ZMQRequestType.GET_DATA, "a", "b")
    return message.body


@given(tensordicts())
def test_a_body_carries_any_tensordict(sent):
    assert_same(there_and_back({"data": sent})["data"], sent)


def test_a_body_carries_metadata_and_a_tensordict_with_no_batch_size():
    fields = {"a": FieldMeta("a", torch.bfloat16, torch.Size([2, 3]), 1), "b": FieldMeta("b", None, (4,), 0)}
    body = {"metadata": BatchMeta([SampleMeta(1, 2, "unit", 3, fields)]), "plain": ["list", ("tuple", 1), {"x": None}]}
    assert there_and_back(body) == body
    loose = there_and_back({"data": TensorDict({"one": torch.tensor(1), "two": torch.ones(2), "text": "a"})})["data"]
    assert (loose.batch_size, loose["one"].item(), loose["two"].tolist(), loose["text"]) == ((), 1, [1, 1], "a")
    with pytest.raises(store.StoreError, match="object"):
        there_and_back({"x": object()})
