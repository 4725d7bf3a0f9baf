import socket as plain_sockets
import subprocess
import sys

import pytest

from tests.store.protocol.raw_client import RawClient
from tests.waiting import unavailable
from tidemill import store
from tidemill.store.protocol import shared_memory, wire
from tidemill.store.protocol.address import Address


@pytest.mark.slow
def test_the_decoders_survive_fuzzing_under_a_memory_cap():
    if sys.platform != "linux":
        unavailable("only Linux enforces the cap")
    fuzzing = subprocess.run([sys.executable, "-m", "tests.store.protocol.fuzzing"], capture_output=True, text=True)
    assert fuzzing.stdout.strip() == "survived", fuzzing.stderr[-5000:]


def connections(server, token=None):
    """To the controller and to each unit."""
    address = Address.parse(server.address)
    for endpoint in address.controllers + address.units:
        with RawClient(endpoint, address.token if token is None else token) as connection:
            yield connection


def test_a_client_without_the_token_is_refused_by_every_process(server, client, step):
    meta = client.put({"n": [1]}, global_step=step)
    with (
        store.connect(server.address.replace("://", "://x")) as stranger,
        pytest.raises(store.StoreError, match="token"),
    ):
        stranger.clear(global_step=step)
    for token in ("", "x" * 64):
        for connection in connections(server, token):
            for call in (wire.Read(meta.rows, ("n",), 1000), wire.Drop(meta.rows, ["n"])):
                assert connection.ask(wire.encode(call), b"payload").message == "The store refuses this token."
    assert client.get_columns(meta) == {"n": [1]}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the shared memory")
def test_a_client_without_the_token_gets_no_shared_memory(server):
    name, proof, _ = shared_memory._secrets(Address.parse(server.address).token, 0)
    for offered, expected in ((b"x" * len(proof), 0), (proof, 1)):
        with plain_sockets.socket(plain_sockets.AF_UNIX, plain_sockets.SOCK_SEQPACKET) as connection:
            connection.connect(name)
            connection.send(offered)
            descriptors = plain_sockets.recv_fds(connection, 100, 1)[1]
        assert len(descriptors) == expected
        list(map(plain_sockets.close, descriptors))


def test_a_malformed_or_oversized_message_gets_an_error_and_the_store_lives_on(server, client, step):
    for connection in connections(server):
        for frames in ([b""], [b"\xc1", b"payload", b""], [b"\x80\x04cos\nsystem\n."]):
            assert connection.ask(*frames).error == "refused"
        for size in (wire.MAX_MESSAGE_BYTES, 2**62):  # after the first, the connection is still in step
            connection.announce(size, 1, size)
            number, reply = connection.reply()
            assert number == size and "at most 67,108,864 bytes" in reply.message
            connection.sendall(bytes(1 + wire.MAX_MESSAGE_BYTES))
    assert client.get_columns(client.put({"n": [1]}, global_step=step)) == {"n": [1]}


def test_a_peer_that_stops_half_way_through_a_message_holds_up_nobody(server, client, step):
    for connection in connections(server):
        connection.announce(1, 100)
        connection.sendall(b"half")
        metas = [client.put({"n": [n]}, global_step=step) for n in range(2)]
        assert client.get_columns(store.BatchMeta.concat(metas)) == {"n": [0, 1]}
