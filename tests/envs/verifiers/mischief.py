"""What the faulty environments do when the model tells them to. This runs in verifiers' interpreter."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path


def only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1", "localhost", b"localhost"):
        os._exit(77)
    if event == "socket.connect" and isinstance(arguments[1], tuple) and arguments[1][0] not in ("127.0.0.1", "::1"):
        os._exit(77)


sys.addaudithook(only_loopback)


async def obey(order):
    print('{"id": 1, "result": "noise"}')
    verb, _, path = order.partition(" ")
    if verb == "crash":
        raise KeyError("no such move")
    if verb == "die":
        os._exit(3)
    if verb == "block":
        Path(path).write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '60']).pid}")
        re.match(r"(a+)+$", "a" * 34 + "b")  # holds the interpreter's lock for many minutes
    if verb == "hang":
        try:
            await asyncio.sleep(3600)
        finally:
            if path:
                Path(path).touch()


def length(reply):
    return {"unscorable": lambda: 1 / 0, "nan": lambda: float("nan")}.get(reply, lambda: len(reply))()
