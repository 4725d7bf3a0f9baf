"""Fuzzes every decoder of the store, with little memory to spare: `python -m tests.store.protocol.fuzzing`.

It runs a real controller and unit in this process, since the cap must hold for them and Ray can't start under one.
"""

import asyncio
import resource
import select
import threading
import time

import msgspec
import numpy as np
import psutil
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tensordict import NonTensorStack, TensorDict

from tests.store.protocol.raw_client import RawClient
from tidemill import store
from tidemill.store.codec.columns import Cells, from_cells
from tidemill.store.controller.actor import Controller
from tidemill.store.protocol import wire
from tidemill.store.protocol.address import Address
from tidemill.store.transferqueue import ZMQMessage, ZMQRequestType
from tidemill.store.unit.actor import Unit

SPARE_BYTES = 384 * 2**20
QUICKLY_S = 5
TOKEN = "token"

fuzz = settings(
    max_examples=1500, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

BOMBS = [
    *(marker + b"\xff\xff\xff\xff" + b"\x01" * 9 for marker in (b"\xdd", b"\xdf", b"\xdb", b"\xc6", b"\xc9")),
    b"\xdd\x7f\xff\xff\xff",
    b"\x91" * 1_000_000,
    b"\x81\xa1a" * 1_000_000,
    b"\xdd\x00\x0f\x00\x00" * 500 + b"\x01" * 2**20,  # each claims no more than there is, and all together far more
]
TYPES = {"a": wire.FieldType("values"), "b": wire.FieldType("ragged", "int32", (-1,), 4)}
TABLE = wire.pack_table([[1, 1], [4, 8]])
QUERY = wire.RowQuery(("a",), 1)
# Each is a good call, for the fuzzer to spoil.
CALLS = [
    (wire.Put(0, 1, TYPES, 2), [TABLE, bytes(14)]),
    (wire.Put(0, 1, TYPES, 2, None, ["g", 1], [1, 2]), [TABLE]),
    (wire.Put(0, 1, TYPES, 2, [2, 3]), [TABLE, bytes(14)]),
    (wire.Lease(0, 1, "t", QUERY), []),
    (wire.Lease(0, 1, "u", wire.RowQuery(("b",), 1, 0, 5, 1, 2, 1, "b")), []),
    (wire.Offer(0, 1, "t", QUERY), []),
    (wire.Claim(1, "t", [2]), []),
    (wire.Settle(1, "t", [2], [1], False), []),
    (wire.Commit(1), []),
    (wire.Clear(1, [3]), []),
    (wire.Open(10**9, [10**9, 10**9 + 1], TYPES), [TABLE]),
    (wire.Write(10**9, 0), [b"x"]),
    (wire.Publish(10**9), []),
    (wire.Discard(10**9), []),
    (wire.Read([2, 3], ("a", "b"), 0), []),
    (wire.Fetch([0], [8]), []),
    (wire.Verify([0]), []),
]
NUMBERS = st.sampled_from([-(2**63), -1, 0, 1, 2, 3, 2**20, 2**31, 2**40, 2**63 - 1, 2**64 - 1])
SCALARS = NUMBERS | st.none() | st.booleans() | st.sampled_from(["", "a", "dense", "int64", "x" * 999, [], {}])


@st.composite
def spoiled_value(draw, value):
    """One part of it is replaced by something else."""
    if not isinstance(value, list | dict) or not value or not draw(st.integers(0, 7)):
        return draw(SCALARS | st.sampled_from(BOMBS).map(msgspec.Raw))
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value = value.copy()
    value[key] = draw(spoiled_value(value[key]))
    return value


def spoiled(encoded):
    @st.composite
    def cut(draw):
        start = draw(st.integers(0, len(encoded)))
        return encoded[:start] + draw(st.binary(max_size=6)) + encoded[start + draw(st.integers(0, 6)) :]

    return cut() | spoiled_value(msgspec.msgpack.decode(encoded)).map(wire.encode)


@st.composite
def messages(draw):
    call, payload = draw(st.sampled_from(CALLS))
    header = wire.encode(call)
    frames = st.binary(max_size=40) | st.lists(NUMBERS, min_size=4, max_size=4).map(
        lambda sizes: b"".join((size % 2**64).to_bytes(8, "little") for size in sizes)
    )
    good_header, good_payload = draw(st.sampled_from([(0, 1), (0, 1), (1, 0), (1, 1)]))
    return [
        header if good_header else draw(spoiled(header)),
        *(payload if good_payload else draw(st.lists(frames, max_size=2))),
    ]


def serve():
    async def start():
        unit, controller = Unit(TOKEN, 0, 2**20), Controller(TOKEN, 0, 1, 2**20, 3600)
        address = Address(TOKEN, (await controller.listen("127.0.0.1"),), (await unit.listen("127.0.0.1"),))
        await controller.join(list(address.units), None)
        return address

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda _, context: unhandled.append(context))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return asyncio.run_coroutine_threadsafe(start(), loop).result()


def ask(socket, frames):
    """Whatever the call was, it has one reply once it has been cancelled."""
    number = ask.number = getattr(ask, "number", 0) + 1
    socket.request(number, *frames)
    if not select.select([socket], [], [], 0.1)[0]:
        socket.request(0, wire.encode(wire.Cancel(number)))
    while True:
        answered, reply = socket.reply()
        if answered == number:
            return reply


@fuzz
@given(messages())
def servers_answer_anything(frames):
    for socket in sockets:
        ask(socket, frames)


def refuses_or_decodes(decode):
    started = time.monotonic()
    try:
        decode()
    except store.StoreError:
        return True
    finally:
        assert time.monotonic() - started < QUICKLY_S
    return False


@fuzz
@given(
    st.builds(
        wire.FieldType,
        st.sampled_from(["dense", "ragged", "irregular", "values"]),
        st.sampled_from(["int64", "bool", "bfloat16", "qint8", "load", ""]),
        st.lists(st.sampled_from([-1, 0, 1, 2, 2**40]), max_size=3).map(tuple),
        st.sampled_from([1, 8, 2**40]),
    ),
    st.lists(st.binary(max_size=24) | NUMBERS.map(lambda n: (n % 2**64).to_bytes(8, "little")), min_size=1, max_size=3),
)
def clients_decode_any_cells(field, cells):
    values = np.frombuffer(b"".join(cells), np.uint8).copy()
    refuses_or_decodes(lambda: from_cells({"x": Cells(field, list(map(len, cells)), values)}, nested=False))


ROWS = TensorDict({"x": torch.ones(2, 2), "text": NonTensorStack("a", "b")}, [2])


@fuzz
@given(spoiled(ZMQMessage.create(ZMQRequestType.PUT_DATA, "a", {"data": ROWS, "rows": [1, 2]}).serialize()))
def verl_messages_decode_any_bytes(data):
    refuses_or_decodes(lambda: ZMQMessage.deserialize(data))


if __name__ == "__main__":
    unhandled, address = [], serve()
    client = store.connect(address.text())
    kept = client.put({"kept": torch.arange(5)}, global_step=77)
    sockets = [RawClient(endpoint, TOKEN) for endpoint in address.controllers + address.units]
    for socket in sockets:
        socket.settimeout(QUICKLY_S)
        ask(socket, [b""])
    limit = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

    for bomb in BOMBS:
        inside = wire.encode(["Clear", 1, msgspec.Raw(bomb)])
        assert all(ask(socket, [header]).error == "refused" for socket in sockets for header in (bomb, inside))
        cells = Cells(wire.FieldType("values"), [len(bomb)], np.frombuffer(bomb, np.uint8))
        assert refuses_or_decodes(lambda cells=cells: from_cells({"x": cells}, nested=True))
        assert refuses_or_decodes(lambda bomb=bomb: ZMQMessage.deserialize(bomb))
    servers_answer_anything()
    clients_decode_any_cells()
    verl_messages_decode_any_bytes()

    assert not unhandled, unhandled
    assert client.get_columns(kept)["kept"].tolist() == list(range(5))
    print("survived")
