"""A trace as one JSON object, and back."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from strop.core.errors import UsageError
from strop.core.message import Message
from strop.core.sampler import VersionSpan
from strop.core.task import Task, jsonable
from strop.core.trace import Failure, Node, Trace

RUN_FORMAT = 1  # of a run directory
TRACE_FORMAT = 1


def trace_line(trace: Trace, **place: Any) -> str:
    """One line of a trace file. `place` says where the trace belongs: its step, environment and group."""
    task = trace.task
    record = {
        "format": TRACE_FORMAT,
        **place,
        "task_id": task.id,
        "reward": trace.reward,
        "rewards": trace.rewards,
        "turn_rewards": trace.turn_rewards,
        "error": asdict(trace.error) if trace.error else None,
        "truncated": trace.truncated,
        "max_tokens": trace.max_tokens,
        "task": {"prompt": task.prompt, "answer": task.answer, "info": task.info, "source": task.source},
        "info": trace.info,
        "nodes": [vars(node) for node in trace.nodes],
    }
    return json.dumps(record, default=jsonable) + "\n"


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
        Task(**record["task"]),
        nodes,
        max_tokens=record["max_tokens"],
        truncated=record["truncated"],
        reward=record["reward"],
        rewards=record["rewards"],
        error=Failure(**record["error"]) if record["error"] else None,
        info=record["info"],
        turn_rewards={int(index): value for index, value in record.get("turn_rewards", {}).items()},
    )
