"""In a process that was to be one of Ray's workers: have the fork server make that, and end when it does."""

import os
import sys

if "/ray/_private/workers/" in "".join(sys.orig_argv[1:2]):
    import json
    import socket

    with socket.socket(socket.AF_UNIX) as server:
        # Runners must not find transformers imported. Only a model's process is given this setting.
        server.connect(f"{os.environ['TESTS_FORK_SERVER']}/{'model' if 'GLIBC_TUNABLES' in os.environ else 'plain'}")
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([sys.orig_argv[1:], dict(os.environ), os.getcwd()]).encode() + b"\n")  # noqa: PTH109
        server.recv(1)
    os._exit(0)
