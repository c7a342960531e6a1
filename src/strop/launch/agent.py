"""The node agent, which starts roles on one machine and reports on them, and a role's own link to its agent.

On the launcher's machine the agent is an object in the launcher. Elsewhere it is a process that answers over RPC.
"""

import asyncio
import fcntl
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from queue import Queue
from subprocess import PIPE, STDOUT
from typing import Any, NamedTuple

from strop.core.errors import StropError, error_to_json
from strop.core.system import physical_cores
from strop.ipc.addresses import address_towards, free_ports
from strop.ipc.process import Child, remove_at_death
from strop.ipc.rpc import Connection, over_socket, over_stdio

LINK_VARIABLE = "STROP_AGENT_FD"
MAX_HELD_LINES = 1000  # then a role waits until the launcher has fetched them
MAX_LINE_BYTES = 2**16  # a longer line is shown in parts
BEAT_SECONDS = 0.25
SHARED_MEMORY = Path("/dev/shm")


class NodeInfo(NamedTuple):
    """`scratch` are folders for weights on their way from the trainer to servers on the same node, fastest first."""

    version: str
    host: str
    ports: list[int]
    cores: int
    gpus: list[str]
    scratch: list[str]
    sees_file: bool


class Status(NamedTuple):
    """A role's state, and its output since the last status. The first one with an exit code has its last lines."""

    lines: list[str]
    code: int | None = None
    stopped: bool = False
    heartbeat: dict[str, Any] | None = None
    error: dict[str, str] | None = None


class Agent:
    def __init__(self) -> None:
        self._roles: list[_RoleProcess] = []
        self._stack = ExitStack()

    def describe(self, towards: str, ports: int, file: str | None) -> NodeInfo:
        """This node, with its address on the network that leads to the host `towards`, and whether it sees `file`."""
        parents = [SHARED_MEMORY] * os.access(SHARED_MEMORY, os.W_OK) + [Path(tempfile.gettempdir())]
        scratch = [str(self._stack.enter_context(scratch_folder(parent))) for parent in parents]
        host, sees = address_towards(towards), file is None or os.access(file, os.F_OK)
        return NodeInfo(
            version("strop"), host, free_ports(ports, host), physical_cores(), visible_gpus(), scratch, sees
        )

    def poll(self, orders: list[tuple[str, Any]]) -> list[Status]:
        """Start, terminate or kill roles, and return the status of every role in the order of their starts."""
        for order, subject in orders:
            if order == "start":
                self._roles.append(_RoleProcess(**subject))
                self._stack.callback(self._roles[-1].kill)
            else:
                getattr(self._roles[subject], order)()
        return [role.status() for role in self._roles]

    def close(self) -> None:
        self._stack.close()


class _RoleProcess:
    """A `shielded` role never gets SIGTERM, which a scheduler sends to every process at once. SIGINT ends it."""

    def __init__(self, command: list[str], env: dict[str, str], cwd: str, shielded: bool) -> None:
        self._ending = signal.SIGINT if shielded else signal.SIGTERM
        self._heartbeat: dict[str, Any] | None = None
        self._error: dict[str, str] | None = None
        self._lines: Queue[str] = Queue(MAX_HELD_LINES)
        self._drained = False
        ours, theirs = socket.socketpair()
        env = {**env, LINK_VARIABLE: str(theirs.fileno()), "PYTHONIOENCODING": "utf-8:backslashreplace"}
        env |= {"TTY_COMPATIBLE": "0", "FORCE_COLOR": ""}  # only the launcher draws on the terminal
        folder = cwd if Path(cwd).is_dir() else None  # Ray may have put a copy of it at another path
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] * shielded)  # its descendants inherit it
        try:
            self._child = Child(command, env, cwd=folder, stdout=PIPE, stderr=STDOUT, pass_fds=[theirs.fileno()])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        over_socket(ours, service=self)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def beat(self, **heartbeat: Any) -> None:
        self._heartbeat = heartbeat

    def failed(self, **error: str) -> None:
        self._error = error

    def terminate(self) -> None:
        self._child.send_signal(self._ending)

    def kill(self) -> None:
        self._child.kill()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(1)

    def status(self) -> Status:
        code, lines = self._child.poll(), []
        if code is not None and not self._drained:
            self._child.kill()  # its children hold the pipe open
            self._drained, deadline = True, time.monotonic() + 1
            while self._reader.is_alive() and time.monotonic() < deadline:
                lines += self._take_lines()
                self._reader.join(0.01)
        return Status(lines + self._take_lines(), code, self._child.is_stopped(), self._heartbeat, self._error)

    def _take_lines(self) -> list[str]:
        return [self._lines.get() for _ in range(self._lines.qsize())]

    def _read(self) -> None:
        assert self._child.stdout
        with self._child.stdout as output:
            for line in iter(partial(output.readline, MAX_LINE_BYTES), b""):
                self._lines.put(line.decode(errors="replace").rstrip("\r\n"))


@cache
def link_to_agent() -> Connection | None:
    """A role's connection to the agent that started it, or None if the user started it."""
    if (descriptor := os.environ.pop(LINK_VARIABLE, None)) is None:
        return None
    os.set_inheritable(int(descriptor), False)
    return over_socket(socket.socket(fileno=int(descriptor)))


def report_error(error: StropError) -> bool:
    """Pass the error that ends this role to its launcher. Returns whether there is one to show it."""
    with suppress(StropError, TimeoutError):
        if link := link_to_agent():
            link.call("failed", **error_to_json(error)).result(5)
            return True
    return False


@asynccontextmanager
async def heartbeat(state: Callable[[], dict[str, Any]], patience_seconds: float) -> AsyncIterator[None]:
    """Show the launcher that this role is alive, and send it `state()`. The orchestrator has no /health to poll.

    A thread sends the beats, because a save may block the event loop. They stop if it blocks for `patience_seconds`.
    """
    if not (link := link_to_agent()):
        yield
        return
    loop, ended = asyncio.get_running_loop(), threading.Event()
    unanswered: list[None] = []

    def beat() -> None:
        while True:
            if len(unanswered) * BEAT_SECONDS < patience_seconds:
                unanswered.append(None)
                loop.call_soon_threadsafe(unanswered.clear)
                link.call("beat", time=time.monotonic(), last=False, **state())
            if ended.wait(BEAT_SECONDS):
                return

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        with suppress(StropError, TimeoutError):
            link.call("beat", time=time.monotonic(), last=True, **state()).result(5)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`, which is removed afterwards.

    It is locked while in use. One that has weights and no lock was left by a run whose processes all died at once.
    """
    for other in parent.glob("strop-weights-" + "[0-9a-f]" * 16):
        with suppress(OSError):
            if any(other.iterdir()):  # an empty one may be about to be locked
                with _locked(other):
                    shutil.rmtree(other)
    folder = parent / f"strop-weights-{secrets.token_hex(8)}"
    remove_at_death(folder)
    folder.mkdir(mode=0o700)
    try:
        with _locked(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def visible_gpus() -> list[str]:
    """This node's GPUs, as CUDA_VISIBLE_DEVICES names them. Asking torch would take seconds."""
    listing = _nvidia_smi("-L")
    present = [str(index) for index, _ in enumerate(line for line in listing.splitlines() if line.startswith("GPU "))]
    named = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(present)).replace(" ", "").split(",")
    return [name for name in named if present and name not in ("", "-1")]


def gpu_bytes() -> int | None:
    """The memory of the smallest of this node's visible GPUs, if it is known."""
    options = f"--id={','.join(visible_gpus())}", "--query-gpu=memory.total", "--format=csv,noheader,nounits"
    return min((int(line) * 2**20 for line in _nvidia_smi(*options).splitlines() if line.isdecimal()), default=None)


def _nvidia_smi(*options: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *options], capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler sends it to everyone, and the trainer has yet to save
    with closing(Agent()) as agent:
        over_stdio(service=agent).serve()
