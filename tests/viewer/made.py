"""Run directories made without training, and a viewer that serves them."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

from strop.core.message import Message, with_data_urls
from strop.core.records import trace_line
from strop.core.sampler import Completion, VersionSpan
from strop.core.task import Task
from strop.core.trace import Failure, Trace, node_of
from strop.storage.images import ImageStore
from tests.tiny_vision import asking


def line(reply="Hello", step=1, prompt="Hi", reward=0.5, error=None, ids=(7, 8), truncated=False, **place):
    sampled = Completion(list(ids), [-1.0 - index for index in range(len(ids))], [VersionSpan(0, 0, len(ids))])
    nodes = [
        node_of(None, Message(role="user", content=prompt), [5, 6]),
        node_of(0, Message(role="assistant", content=reply), sampled=sampled),
    ]
    failure = error and Failure(error, "It went wrong.")
    trace = Trace(Task(prompt), nodes, reward=None if error else reward, error=failure, truncated=truncated)
    return trace_line(trace, **{"step": step, "split": "train", "env": "sums", "group": 0, "advantage": 0.0} | place)


def make_run(path, files=None, rows=(), command="rl"):
    (path / "traces").mkdir(parents=True)
    (path / "run.json").write_text(json.dumps({"format": 1, "command": command}))
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, lines in (files or {}).items():
        (path / "traces" / f"{name}.jsonl").write_text("".join(lines))
    return path


def append(file, text):
    with file.open("a") as opened:
        opened.write(text)


@contextmanager
def viewing(cache, *folders, port=0):
    """The address of a real `strop view`."""
    command = [sys.executable, "-m", "strop", "view", *map(str, folders), "--port", str(port)]
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def run_with_images(path, images):
    """One rollout, with an image in its prompt, in a tool's result and in a later turn."""
    first, second, third = images
    call = {"id": "1", "function": {"name": "zoom", "arguments": "{}"}}
    messages = [
        asking("Before", first, "After"),
        Message(role="assistant", content="", tool_calls=[call]),
        asking("Closer:", second, role="tool"),
        Message(role="assistant", content="Red"),
        asking(third, "And now?"),
        Message(role="assistant", content="Blue"),
    ]
    nodes = [node_of(index - 1 if index else None, with_data_urls(each)) for index, each in enumerate(messages)]
    trace = Trace(Task(messages[:1]), nodes, reward=1.0)
    text = trace_line(trace, store=ImageStore(make_run(path)).add, step=1, split="train", env="look", group=0)
    (path / "traces/train-1.jsonl").write_text(text)
    return path
