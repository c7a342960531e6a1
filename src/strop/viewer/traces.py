"""Convert a saved trace for display: to a table row, to a full conversation with its tokens, or to a CSV row."""

import csv
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import ROUND_HALF_UP, Decimal
from functools import lru_cache
from itertools import groupby
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from strop.core.errors import UsageError
from strop.core.images import is_image_part, is_link, source_of, without_base64
from strop.core.message import IMAGE_NAME, Message, as_messages, image_parts
from strop.core.records import MALFORMED, checked_trace, stored_digest
from strop.core.trace import Node, Trace, path_to
from strop.viewer.folder import RunFolder, complete_lines, parse_object

PREVIEW_CHARACTERS = 240
_COLUMNS = (
    *("step", "split", "env", "group", "task", "reward", "advantage", "rewards", "error", "truncated"),
    *("tokens", "turns", "prompt", "reply", "answer"),
)
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
MAX_JOINED = 8  # tokens that may be joined to make one character


class TraceLocation(NamedTuple):
    """Byte offsets in a trace file: of the trace's line, and of the first line with the same task."""

    file: str
    start: int
    task_start: int


def table_row(record: Mapping[str, Any], trace: Trace) -> dict[str, Any]:
    """A row of the rollout table."""
    parents = {node.parent for node in trace.nodes}
    text = "\n".join([record["task_id"], *(_with_calls(node.message) for node in trace.nodes)])
    return {
        "step": int(record["step"]),
        "split": valid_utf8(record["split"]),
        "env": valid_utf8(record["env"]),
        "group": int(record["group"]),
        "task": valid_utf8(record["task_id"]),
        "checksum": zlib.crc32(text.encode(errors="replace")),
        "reward": _number(trace.reward),
        "advantage": _number(record.get("advantage")),
        "error": valid_utf8(trace.error.kind) if trace.error else None,
        "truncated": bool(trace.truncated),
        "tokens": trace.sampled_tokens,
        "turns": sum(bool(node.sampled_mask.any()) for node in trace.nodes),
        "branches": sum(index not in parents for index in range(len(trace.nodes))),
        "prompt": _preview(question(trace)),
        "reply": _preview(last_reply(trace)),
        "failure": _preview(trace.error.message) if trace.error else None,
    }


def rounded_reward(reward: float | None) -> float | None:
    """Round a reward as the page shows it. This must agree with `score` in format.js."""
    if reward is None:
        return None
    exact, size = Decimal(reward), abs(reward)
    exponent = -3 if 0.001 <= size < 100 else 0 if 100 <= size < 1e12 else exact.adjusted() - 1
    return float(exact.quantize(Decimal(10) ** exponent, ROUND_HALF_UP))


def question(trace: Trace) -> str:
    """The prompt's last user message. An environment with its own rollout may have no prompt in its task."""
    messages = [*reversed(as_messages(trace.task.prompt)), *trace.messages]
    return next((message.content for message in messages if message.role == "user" and message.content), "")


def full_prompt(trace: Trace) -> str:
    """The messages before the model's first reply, each prefixed with its role unless there is only a user message."""
    first = next((node for node in trace.nodes if node.sampled_mask.any()), None)
    messages = [trace.nodes[index].message for index in path_to(trace, first.parent)] if first else []
    messages = messages or as_messages(trace.task.prompt)
    if [message.role for message in messages] == ["user"]:
        return messages[0].content
    return "\n\n".join(f"{message.role}: {_with_calls(message)}" for message in messages)


def last_reply(trace: Trace) -> str:
    return next((_with_calls(message) for message in reversed(trace.messages) if message.role == "assistant"), "")


def search_text(trace: Trace) -> str:
    """The text that the text filter searches, which includes everything that a table row shows."""
    messages = [node.message for node in trace.nodes] or as_messages(trace.task.prompt)
    texts = [f"{reasoning(message)} {_with_calls(message)}" for message in messages]
    if not any(question(trace) in text for text in texts):
        texts.insert(0, question(trace))
    return normalize_search(" ".join([*texts, trace.error.message if trace.error else ""]))


def normalize_search(text: str) -> str:
    """Normalize letter case and white space for searching."""
    return valid_utf8(" ".join(text.split())).casefold()


def reasoning(message: Message) -> str:
    """Reasoning that an endpoint returned separately from the content."""
    return display_text(message.get("reasoning_content"))


def tool_calls(message: Message) -> list[dict[str, str]]:
    functions = (call.get("function", call) for call in message.tool_calls)
    return [{key: display_text(function.get(key)) for key in ("name", "arguments")} for function in functions]


def display_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def valid_utf8(text: str) -> str:
    """Replace lone surrogates, which SQLite and UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def _with_calls(message: Message) -> str:
    calls = [f"{call['name']} {call['arguments']}" for call in tool_calls(message)]
    return "\n".join(filter(None, [message.content, *calls]))


def _preview(text: str) -> str:
    """The start of the text on one line. The page draws the ellipsis, so that it is not copied into a search."""
    return valid_utf8(" ".join(text.split(maxsplit=PREVIEW_CHARACTERS))[:PREVIEW_CHARACTERS])


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def conversation(folder: RunFolder, location: TraceLocation) -> dict[str, Any] | None:
    """The full trace, for its page. Returns None if the file has changed since it was indexed."""
    if not (found := _read(folder, location)):
        return None
    record, trace, row = found
    tokenizer, notes = tokenizer_of(folder), trace.info if isinstance(trace.info, dict) else {}
    judged = {name: each for name, each in notes.items() if isinstance(each, dict) and each.keys() == {"reasons"}}
    nodes = [
        _message(node.message)
        | {
            "parent": node.parent,
            "pieces": pieces(node, tokenizer) if np.isfinite(node.logprobs).all() else [],
            "sampled": int(node.sampled_mask.sum()),
            "versions": sorted({display_text(span.version) for span in node.versions}),
            "reward": trace.turn_rewards.get(index),
        }
        for index, node in enumerate(trace.nodes)
    ]
    return row | {
        "failure": trace.error.message if trace.error else None,
        "rewards": trace.rewards,
        # Whether the sampled tokens had a gradient.
        "trained": bool(record.get("trained", record["split"] == "train" and record.get("advantage"))),
        "spelt": tokenizer is not None,
        "asked": [_message(message) for message in as_messages(trace.task.prompt)],
        "answer": display_text(trace.task.answer),
        "source": trace.task.source,
        "reasons": {name: display_text(each["reasons"]) for name, each in judged.items()},
        "info": {"task": trace.task.info, "trace": {key: each for key, each in notes.items() if key not in judged}},
        "nodes": nodes,
    }


def as_csv(folder: RunFolder, locations: Iterable[TraceLocation]) -> Iterator[bytes]:
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    buffer.write("\ufeff")  # a byte-order mark, so that Excel reads UTF-8
    writer.writerow(_COLUMNS)
    for _, trace, row in filter(None, (_read(folder, location) for location in locations)):
        row |= {"prompt": full_prompt(trace), "reply": last_reply(trace), "answer": display_text(trace.task.answer)}
        row["rewards"] = display_text(trace.rewards)
        row["error"] = trace.error and f"{trace.error.kind}: {trace.error.message}"
        writer.writerow(_escape_formula(row[name]) for name in _COLUMNS)
        if buffer.tell() > 2**16:
            yield buffer.getvalue().encode(errors="replace")
            buffer.truncate(buffer.seek(0))
    yield buffer.getvalue().encode(errors="replace")


def _read(folder: RunFolder, location: TraceLocation) -> tuple[dict[str, Any], Trace, dict[str, Any]] | None:
    with suppress(OSError, UsageError, *MALFORMED), folder.open(location.file) as file:
        record = _record_at(file, location.start)
        if "answer" not in record["task"]:  # only the first line of a large task holds all of it
            record["task"] = _record_at(file, location.task_start)["task"] | record["task"]
        trace = checked_trace(record)
        return record, trace, table_row(record, trace)
    return None


def _record_at(file: BinaryIO, start: int) -> dict[str, Any]:
    file.seek(start)
    return parse_object(next(complete_lines(file), b""))


def _message(message: Message) -> dict[str, Any]:
    return {
        "role": display_text(message.get("role")),
        "name": display_text(message.get("name")),
        "reasoning": reasoning(message),
        "content": message.content,
        "parts": list(map(_part, message["content"])) if image_parts([message]) else None,
        "calls": tool_calls(message),
    }


def _part(part: Mapping[str, Any]) -> dict[str, str]:
    """A text, or the digest of a stored image. Any other image is only named, so that the page fetches nothing."""
    if digest := stored_digest(part):
        return {"digest": digest}
    if is_image_part(part):
        return {"text": f"[image: {without_base64(source_of(part)):.500}]" if is_link(part) else IMAGE_NAME}
    return {"text": part.get("text", "")}


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def tokenizer_of(folder: RunFolder) -> Tokenizer | None:
    names = ("tokenizer/tokenizer.json", "model/tokenizer.json")
    return next((_load(folder, name, stamp) for name in names if (stamp := folder.stamp(name))), None)


@lru_cache(maxsize=4)
def _load(folder: RunFolder, name: str, stamp: str) -> Tokenizer | None:
    with suppress(Exception):  # `tokenizers` raises a plain Exception
        return Tokenizer.from_buffer(folder.read(name))
    return None


def pieces(node: Node, tokenizer: Tokenizer | None) -> list[dict[str, Any]]:
    """Decode a node into pieces of text: one for each stretch of input, and one for each sampled token."""
    ids, logprobs = node.token_ids.tolist(), node.logprobs.tolist()
    if any(token < 0 for token in ids):  # placeholders: an endpoint reports only token counts
        return []
    found: list[dict[str, Any]] = []
    for sampled, run in groupby(range(len(ids)), node.sampled_mask.__getitem__):
        indices = list(run)
        first, last = indices[0], indices[-1] + 1
        if not sampled:
            found.append({"text": _decode(tokenizer, ids[first:last]), "count": last - first})
            continue
        for start, end, text in _characters(tokenizer, ids, first, last):
            found.append({"text": text, "ids": ids[start:end], "logprobs": logprobs[start:end]})
    return found


def _characters(tokenizer: Tokenizer | None, ids: list[int], start: int, last: int) -> Iterator[tuple[int, int, str]]:
    """Decode tokens one by one, joining those that share a character. The previous token preserves leading spaces."""
    context = ids[max(0, start - 1) : start]
    for end in range(start + 1, last + 1):
        before, text = _decode(tokenizer, context), _decode(tokenizer, context + ids[start:end])
        if text.endswith("\ufffd") and end < last and end - start < MAX_JOINED:
            continue
        yield start, end, text[len(before) :] if text.startswith(before) else _decode(tokenizer, ids[start:end])
        context, start = ids[start:end], end


def _decode(tokenizer: Tokenizer | None, ids: Sequence[int]) -> str:
    if tokenizer is None:
        return "".join(f"{token} " for token in ids)
    return tokenizer.decode(ids, skip_special_tokens=False)
