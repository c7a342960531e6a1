"""Validate messages in the layouts that data sets use, and convert them to OpenAI's, for both RL tasks and SFT."""

import itertools
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from strop.core.errors import nearest
from strop.core.images import is_link
from strop.core.message import Message, image_parts
from strop.core.task import normalize_name
from strop.data.columns import decoded, has_value, listed
from strop.data.images import image_part, placed, sources_in
from strop.data.tasks import InvalidRow, composed

ROLES = ("system", "user", "assistant", "tool")
ROLE_OF = {
    **{role: role for role in ROLES},
    "developer": "system",
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "chatbot", "ai", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
OPENAI_ROLES = (*ROLES, "developer", "function", "ipython")
ROLE_KEYS = ("role", "from", "speaker", "author", "sender")
CONTENT_KEYS = ("content", "value", "text", "parts", "message")
EXCHANGE_KEYS = (("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("human", "bot"))
IMAGE_KEYS = ("image", "images", "image_url")
MEDIA_KEYS = ("video", "videos", "audio", "audios")

_PART_KEYS = {"type", "text", "image", "image_url", "url", "path", "index"}
_NOT_TEXT = re.compile("image|audio|video|file|tool")
_BROKEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")
_SPEAKER = re.compile(r"(?:\A|\n\n(?:### )?|### )(Human|Assistant):")


def messages_in(value: Any, *, pairs: bool = False, as_written: bool = False) -> list[Message] | None:
    """Parse the messages in a cell. Returns None if the cell holds plain text or a number.

    With `pairs`, a list saved as text is parsed even if it names no role, like a history of [question, answer] pairs.
    With `as_written`, messages in OpenAI's layout keep their keys and roles, because the task id depends on them.
    """
    if isinstance(value, str):
        if not value.lstrip().startswith("["):
            return transcript_in(value) if value.rstrip().endswith("Assistant:") else None
        items = listed(value)
        if isinstance(items, str) and _BROKEN_MESSAGES.match(value):
            raise InvalidRow(f"{value!r:.60} starts like a list of messages, but is not valid JSON.")
        if not isinstance(items, list) or not (pairs or any(_role(item) in ROLE_OF for item in items)):
            return None
        value = items
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if not isinstance(value, list):
        return None
    items = [turn for item in value for turn in _turns(item)]
    as_written = as_written and all(map(_is_openai, items))
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        try:
            messages.append(_with_text(_without_nulls(item)) if as_written else _message(item))
        except InvalidRow as problem:
            raise InvalidRow(f"message {number} {problem}") from None
    if not as_written:
        _link_tool_results(messages)
    return messages


def transcript_in(value: Any) -> list[Message] | None:
    """Parse text like "Human: ... Assistant: ...", as in Anthropic's HH data. Returns None for any other value."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("Human:", "### Human:")):
        return None
    _, *pieces = _SPEAKER.split(text)
    turns = [{"role": role, "content": said.strip()} for role, said in zip(pieces[::2], pieces[1::2], strict=True)]
    if len(turns) < 2:
        return None
    return messages_in(turns if turns[-1]["content"] else turns[:-1])


def has_content(message: Message) -> bool:
    return bool(message.content.strip() or image_parts([message]))


def tools_of(value: Any) -> list[dict[str, Any]]:
    """Convert tool schemas or bare function schemas to OpenAI's layout."""
    return [
        tool if "function" in tool else {"type": "function", "function": tool}
        for tool in _named_objects(value, 'the column "tools" is not a list of tools\' schemas, each with a name')
    ]


def _turns(item: Any) -> list[Any]:
    """Expand an exchange such as ["Hi", "Hello"] or {"user": "Hi", "assistant": "Hello"} into two messages."""
    if isinstance(item, dict) and "role" not in item:
        item = next(([item[one], item[other]] for one, other in EXCHANGE_KEYS if one in item and other in item), item)
    if isinstance(item, list | tuple) and len(item) == 2:
        if isinstance(item[0], str) and item[0] in ("system", "user", "human", "assistant"):
            return [{"role": item[0], "content": item[1]}]
        return [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
    return [item]


def _role(item: Any) -> str | None:
    keys = {normalize_name(str(key)): value for key, value in item.items()} if isinstance(item, dict) else {}
    role = next((keys[key] for key in ROLE_KEYS if keys.get(key) is not None), None)
    return None if role is None else normalize_name(unicodedata.normalize("NFKC", str(role)))


def _is_openai(item: Any) -> bool:
    """Whether a message needs no conversion. An unknown role, such as Granite's "document", goes to the template."""
    if not isinstance(item, dict) or not isinstance(item.get("role"), str):
        return False
    is_filled = item.get("content") is not None or bool(item.get("tool_calls"))
    return is_filled and (item["role"] in OPENAI_ROLES or _role(item) not in ROLE_OF)


def _without_nulls(item: dict[str, Any]) -> Message:
    """Parquet gives each message the keys of all the others, as nulls."""
    return Message({key: value for key, value in item.items() if value is not None})


def _message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise InvalidRow(f"is {item!r:.60}, not an object with a role and a content.")
    if (written := _role(item)) is None:
        raise InvalidRow("has no role.")
    message = _without_nulls({normalize_name(str(key)): value for key, value in item.items()})
    for names in (ROLE_KEYS, CONTENT_KEYS):
        if name := next((name for name in names if name in message), None):
            message[names[0]] = message.pop(name)
    if written not in ROLE_OF:
        raise InvalidRow(
            f"has the unknown role {json.dumps(written[:60], ensure_ascii=False)}. {nearest(written, ROLES)}"
        )
    message["role"] = ROLE_OF[written]

    calls = message.pop("content", None) if written == "function_call" else None
    if calls := calls or message.pop("tool_calls", None) or message.pop("function_call", None):
        message["tool_calls"] = [*map(_call, _named_objects(calls, "has a tool call without a name, or broken JSON"))]
    if not has_content(_with_text(message)) and message.role == "user":
        raise InvalidRow("is from the user, and has no content.")
    return message


def _with_text(message: Message) -> Message:
    """Flatten the message's content in place: to one string, or to text and image parts if it has images.

    Reasoning parts move to `reasoning_content`.
    """
    if key := next((key for key in MEDIA_KEYS if message.get(key) and has_value(message[key])), None):
        raise InvalidRow(f'has "{key}", and only text and images can be used.')
    content = message.get("content", "")
    if _has_images(message.role, items := content if isinstance(content, list) else [content]):
        message["content"] = list(_text_and_images(items))
    else:
        message["content"] = _flattened(message, content)
    for key in IMAGE_KEYS:
        if key in message and (sources := sources_in(message[key])):
            if any(part["image"] is not None for part in image_parts([message])):
                raise InvalidRow(f'has images both in its content and in "{key}". Keep them in one place.')
            message["content"] = placed([message], sources)[0]["content"]
            del message[key]
    if message.role == "assistant" and image_parts([message]):
        raise InvalidRow("is from the assistant, and has an image. A model can reply only with text.")
    return message


def _has_images(role: str, parts: list[Any]) -> bool:
    """A tool's result may also be data about images, such as the results of a search."""
    if not any(map(image_part, parts)):
        return False
    return role != "tool" or all(
        isinstance(part, dict) and part.keys() <= _PART_KEYS and "type" in part and not is_link(part) for part in parts
    )


def _text_and_images(parts: list[Any]) -> Iterator[dict[str, Any]]:
    for are_images, run in itertools.groupby(parts, lambda part: bool(image_part(part))):
        if are_images:
            yield from filter(None, map(image_part, run))
        elif text := "".join(_part(part)[1] for part in run):
            yield {"type": "text", "text": composed(text)}


def _flattened(message: Message, content: Any) -> str:
    if message.role == "tool" and isinstance(content, list | dict):
        is_parts = bool(content) and all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        )
        content = message.content if is_parts else json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list | dict):
        parts = [_part(part) for part in (content if isinstance(content, list) else [content])]
        content = "".join(text for is_reasoning, text in parts if not is_reasoning)
        if reasoning_text := "".join(text for is_reasoning, text in parts if is_reasoning):
            message["reasoning_content"] = composed(reasoning_text)
    elif not isinstance(content, str | int | float) or content != content:  # pandas writes NaN for missing
        raise InvalidRow(f"holds {content!r:.60}, and only text and images can be used.")
    return composed(json.dumps(content) if isinstance(content, bool) else str(content))


def _part(part: Any) -> tuple[bool, str]:
    """Whether a part of a message's content is reasoning, and its text."""
    if isinstance(part, str):
        return False, part
    if isinstance(part, dict) and not _NOT_TEXT.search(kind := str(part.get("type") or "")):
        # Without a type, an object with a "value" is more likely data than a part.
        for key in ("text", "content", "value", kind) if kind or len(part) == 1 else ("text",):
            if isinstance(text := part.get(key), str):
                return kind in ("thinking", "reasoning") or part.get("thought") is True, text
    raise InvalidRow(f"has the part {part!r:.60}, and only text and images can be used.")


def _named_objects(value: Any, problem: str) -> list[dict[str, Any]]:
    """Parse one or more tools or tool calls, possibly saved as text, and check that each has a name."""
    value = decoded(value) if isinstance(value, str) else value
    items = [decoded(item) if isinstance(item, str) else item for item in (value if type(value) is list else [value])]
    for item in items:
        function = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InvalidRow(f"{problem}: {item!r:.60}.")
    return items


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = function.get("arguments") or function.get("parameters") or {}
    return {"id": call.get("id"), "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _link_tool_results(messages: list[Message]) -> None:
    """Give each tool call an id, and each result its call's id and name, as some chat templates require."""
    unanswered: list[dict[str, Any]] = []
    numbers = itertools.count(1)
    for message in messages:
        if message.role == "assistant":
            unanswered = list(message.tool_calls)
            for call in unanswered:
                call["id"] = call["id"] or f"call{next(numbers):05d}"  # Mistral requires nine characters
        elif message.role == "tool" and unanswered:
            call = next((call for call in unanswered if call["id"] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])
