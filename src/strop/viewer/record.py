"""What the page needs to know of a saved trace."""

import json
from collections.abc import Mapping
from typing import Any

from strop.core.message import Message
from strop.core.trace import Trace

PREVIEW_CHARACTERS = 240


def summary(record: Mapping[str, Any], trace: Trace) -> dict[str, Any]:
    """A row of the rollout table."""
    parents = {node.parent for node in trace.nodes}
    return {
        "step": int(record["step"]),
        "split": storable(record["split"]),
        "env": storable(record["env"]),
        "group": int(record["group"]),
        "task": storable(record["task_id"]),
        "reward": _number(trace.reward),
        "advantage": _number(record.get("advantage")),
        "error": storable(trace.error.kind) if trace.error else None,
        "truncated": bool(trace.truncated),
        "tokens": trace.sampled_tokens,
        "turns": sum(bool(node.sampled_mask.any()) for node in trace.nodes),
        "branches": sum(index not in parents for index in range(len(trace.nodes))),
        "prompt": _preview(question(trace)),
        "reply": _preview(trace.reply or (trace.error.message if trace.error else "")),
    }


def was_trained(record: Mapping[str, Any]) -> bool:
    """Whether the trace's sampled tokens had a gradient."""
    return bool(record.get("trained", record["split"] == "train" and record.get("advantage")))


def question(trace: Trace) -> str:
    """An environment that plays its own rollout may have no prompt in its task."""
    messages = [*reversed(trace.task.messages), *trace.messages]
    return next((message.content for message in messages if message.role == "user" and message.content), "")


def searchable(trace: Trace) -> str:
    """All that the text filter looks through."""
    messages = [node.message for node in trace.nodes] or trace.task.messages
    texts = [message.content for message in messages]
    texts += [text for message in messages for call in tool_calls(message) for text in call.values()]
    return storable("\n".join([*texts, trace.error.message if trace.error else ""])).casefold()


def tool_calls(message: Message) -> list[dict[str, str]]:
    functions = (call.get("function", call) for call in message.tool_calls)
    return [{key: as_text(function.get(key)) for key in ("name", "arguments")} for function in functions]


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def storable(text: str) -> str:
    """SQLite and UTF-8 cannot hold half of a surrogate pair."""
    return text.encode(errors="replace").decode()


def _preview(text: str) -> str:
    shown = " ".join(text[: 4 * PREVIEW_CHARACTERS].split())
    return storable(shown if len(shown) <= PREVIEW_CHARACTERS else shown[:PREVIEW_CHARACTERS] + "…")


def _number(value: Any) -> float | None:
    return None if value is None else float(value)
