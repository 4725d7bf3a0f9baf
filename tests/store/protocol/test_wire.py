import socket as plain_sockets
import subprocess
import sys

import pytest
import zmq

from tests.waiting import unavailable
from tidemill import store
from tidemill.store.protocol import shared_memory, unix_stream, wire
from tidemill.store.protocol.address import Address


@pytest.mark.slow
def test_the_decoders_survive_fuzzing_under_a_memory_cap():
    if sys.platform != "linux":
        unavailable("only Linux enforces the cap")
    fuzzing = subprocess.run([sys.executable, "-m", "tests.store.protocol.fuzzing"], capture_output=True, text=True)
    assert fuzzing.stdout.strip() == "survived", fuzzing.stderr[-5000:]


def replies(server, frames):
    """Of the controller and of each unit."""
    address = Address.parse(server.address)
    for endpoint in address.controllers + address.units:
        with zmq.Context.instance().socket(zmq.DEALER) as socket:
            socket.connect(f"tcp://{endpoint}")
            socket.send_multipart(frames)
            assert socket.poll(30_000)
            yield wire.decode_reply(socket.recv_multipart()[1])


def test_a_client_without_the_token_is_refused_by_every_process(server, client, step):
    meta = client.put({"n": [1]}, global_step=step)
    with (
        store.connect(server.address.replace("://", "://x")) as stranger,
        pytest.raises(store.StoreError, match="token"),
    ):
        stranger.clear(global_step=step)
    for token in (b"", b"x" * 64):
        read = [token, b"1", wire.encode(wire.Read(meta.rows, ("n",), 1000))]
        assert {reply.message for reply in replies(server, read)} == {"The store refuses this token."}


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


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the socket")
@pytest.mark.parametrize("body", [b"\xc1", wire.encode([b"wrong", b"", wire.encode(wire.Drop([0], ["n"]))]), None])
def test_a_units_socket_for_commands_takes_none_without_the_token(server, client, step, body):
    with plain_sockets.socket(plain_sockets.AF_UNIX) as connection:
        connection.settimeout(30)
        connection.connect(unix_stream.stream_name(Address.parse(server.address).token, 0))
        connection.sendall(len(body).to_bytes(4, "little") + body if body else b"\xff" * 4)
        reply = connection.recv(1000)
    assert b"refuses this token" in reply if body and b"wrong" in body else reply == b""
    assert all(unit.alive for unit in client.stats().units) and len(client.put({"n": [1]}, global_step=step)) == 1


def test_a_malformed_or_oversized_message_gets_an_error_and_the_store_lives_on(server, client, step):
    token = Address.parse(server.address).token.encode()
    for frames in ([b""], [token], [token, b"1", b"\xc1"], [token, b"1", b"\x80\x04cos\nsystem\n."]):
        assert {reply.error for reply in replies(server, frames)} == {"refused"}
    oversized = [token, b"1", wire.encode(wire.GetStats()), bytes(wire.MAX_MESSAGE_BYTES)]
    assert all("at most 67,108,864 bytes" in reply.message for reply in replies(server, oversized))
    assert client.get_columns(client.put({"n": [1]}, global_step=step)) == {"n": [1]}
