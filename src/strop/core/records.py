"""A trace as one line of JSON, and back."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np

from strop.core.errors import InvalidImage, UsageError
from strop.core.images import Image, image_from_url, is_pil, load_image, source_of, url_part
from strop.core.message import Message, Prompt, as_messages, replace_images
from strop.core.sampler import VersionSpan
from strop.core.task import Task, jsonable, to_json
from strop.core.trace import Failure, Node, Trace

RUN_FORMAT = 1  # of a run directory
TRAINER_FILE = re.compile(r"trainer(-\d{5}-of-\d{5})?\.safetensors")  # in a checkpoint
TRACE_FORMAT = 3
DIGEST = re.compile(r"[0-9a-f]{32}")  # of an image
LARGE_TASK_CHARACTERS = 4096  # of a task's answer and info, as JSON
# The errors that reading a line can raise when it is valid JSON but not a trace.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RecursionError)


def trace_line(
    trace: Trace, large_tasks: set[str] | None = None, store: Callable[[Image], None] | None = None, **place: Any
) -> str:
    """One line of a trace file. `place` says where the trace belongs: its step, environment and group.

    `large_tasks` collects the ids of the file's large tasks. A large task is stored in full only in its first line.
    The line holds only the digests of images, and `store` is called with each of those images.
    """
    images: dict[str, Image] = {}

    def digest_part(image: Image) -> dict[str, str]:
        images[image.digest] = image
        return {"type": "image", "digest": image.digest}

    def stored_part(part: Mapping[str, Any]) -> Mapping[str, Any]:
        try:
            return digest_part(image_from_url(source_of(part)))
        except InvalidImage:  # a link, or something else that only an endpoint could read
            return part

    task, task_id = trace.task, trace.task.id
    prompt = task.prompt if isinstance(task.prompt, str) else [replace_images(m, stored_part) for m in task.messages]
    stored = {"prompt": prompt, "answer": task.answer, "info": task.info, "source": task.source}
    if repeated := task_id in (large_tasks or ()):
        del stored["answer"], stored["info"]
    elif large_tasks is not None and len(to_json([task.answer, task.info])) > LARGE_TASK_CHARACTERS:
        large_tasks.add(task_id)
    record = {**place, "task_id": task_id, "task": stored, **rollout_record(trace)}
    for node in record["nodes"]:
        node["message"] = replace_images(node["message"], stored_part)
    text = to_json(record, default=lambda value: digest_part(load_image(value)) if is_pil(value) else jsonable(value))
    if store:
        for image in images.values():
            store(image)
    return f'{{"format": {3 if images else 2 if repeated else 1}, {text[1:]}\n'


def stored_digest(value: object) -> str | None:
    """The digest, if this part of a parsed line stands for an image."""
    match value:
        case {"type": "image", "digest": str(digest)} if DIGEST.fullmatch(digest):
            return digest
    return None


def replace_digests(record: Mapping[str, Any], read: Callable[[str], Image]) -> Mapping[str, Any]:
    """A parsed line with `read(digest)` for each image: as a data URL in a message, and as a PIL image elsewhere."""
    read = cache(read)

    def in_message(message: Any) -> Any:
        return replace_images(message, lambda part: url_part(read(found)) if (found := stored_digest(part)) else part)

    def elsewhere(value: Any) -> Any:
        if isinstance(value, dict):
            digest = stored_digest(value)
            return read(digest).pixels() if digest else {key: elsewhere(item) for key, item in value.items()}
        return list(map(elsewhere, value)) if isinstance(value, list) else value

    try:
        task = dict(record["task"])
        if isinstance(task["prompt"], list):
            task["prompt"] = list(map(in_message, task["prompt"]))
        nodes = [node | {"message": in_message(node["message"])} for node in record["nodes"]]
        return {**record, "task": elsewhere(task), "info": elsewhere(record["info"]), "nodes": nodes}
    except MALFORMED:  # `checked_trace` reports what is not a trace
        return record


def rollout_record(trace: Trace) -> dict[str, Any]:
    """Everything in a trace but its task."""
    return {
        "reward": trace.reward,
        "rewards": trace.rewards,
        "turn_rewards": trace.turn_rewards,
        "error": asdict(trace.error) if trace.error else None,
        "truncated": trace.truncated,
        "max_tokens": trace.max_tokens,
        "info": trace.info,
        "nodes": [{key: value for key, value in vars(node).items() if key[0] != "_"} for node in trace.nodes],
    }


def with_full_tasks(records: Iterable[Any]) -> Iterator[Any]:
    """The parsed lines of one trace file, with each large task filled in from its first line."""
    tasks: dict[str, Any] = {}
    for record in records:
        match record:
            case {"task_id": str(task_id), "task": {"info": _} as task}:
                tasks[task_id] = task
            case {"task_id": str(task_id), "task": dict(task)}:
                record["task"] = tasks.get(task_id, {}) | task
        yield record


def trace_from(record: Mapping[str, Any]) -> Trace:
    """The trace in a parsed line of a trace file."""
    if record["format"] > TRACE_FORMAT:
        raise UsageError(f"This trace has format {record['format']}, from a newer strop. Upgrade strop to read it.")
    nodes = [
        Node(
            node["parent"],
            Message(node["message"]),
            np.array(node["token_ids"], dtype=np.int32),
            np.array(node["sampled_mask"], dtype=np.bool_),
            np.array(node["logprobs"], dtype=np.float32),
            tuple(VersionSpan(*span) for span in node["versions"]),
        )
        for node in record["nodes"]
    ]
    return Trace(
        _saved_task(**record["task"]),
        nodes,
        max_tokens=record["max_tokens"],
        truncated=record["truncated"],
        reward=record["reward"],
        rewards=record["rewards"],
        error=Failure(**record["error"]) if record["error"] else None,
        info=record["info"],
        turn_rewards={int(index): value for index, value in record.get("turn_rewards", {}).items()},
    )


def _saved_task(prompt: Prompt, **others: Any) -> Task:
    """Unlike `Task(...)`, this reads no image. Release 0.1.0 stored any image part that an endpoint accepted."""
    as_messages(prompt)
    object.__setattr__(task := Task("", **others), "prompt", prompt)
    return task


class DamagedTrace(ValueError):
    """A line is not a valid trace. The message is meant to follow the file name and line number."""


def checked_trace(record: Mapping[str, Any]) -> Trace:
    """The trace in a parsed line. Its nodes must form a tree, because a cycle would make `path_to` loop for ever."""
    try:
        trace = trace_from(record)
        damaged = [
            index
            for index, node in enumerate(trace.nodes)
            if not (node.parent is None or node.parent in range(index))
            or not len(node.token_ids) == len(node.sampled_mask) == len(node.logprobs)
        ]
    except MALFORMED:
        raise DamagedTrace("this is not a trace that strop saved.") from None
    if damaged:
        raise DamagedTrace(f"node {damaged[0]} of the trace is damaged.")
    return trace
